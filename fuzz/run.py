"""Fuzzes the parsers: those in C with libFuzzer, ASan and UBSan, which need clang, and the rest
with mutations.py.

A target in C is `NAME.c`, with the inputs to start from in `NAME_seeds.py`; those in Python are in
parsers.py. Findings, and the inputs that reached new code, stay in `build/fuzz/NAME`.
"""

import argparse
import importlib
import random
import subprocess
import sys
from pathlib import Path

import parsers

HERE = Path(__file__).resolve().parent
ROOT = HERE.parent
IN_C = sorted(path.stem for path in HERE.glob("*.c"))
TARGETS = [*parsers.TARGETS, *IN_C]
CHECKS = ["-fsanitize=fuzzer,address,undefined", "-fno-sanitize-recover=all"]


def fuzz(target: str, minutes: float | None) -> int:
    (folder := ROOT / "build/fuzz" / target).mkdir(parents=True, exist_ok=True)
    if target in IN_C:
        return fuzz_c(target, round(60 * (minutes or 20)), folder)
    options = [f"--seconds={60 * (minutes or 1)}", f"--seed={random.getrandbits(32)}"]
    command = [sys.executable, HERE / "mutations.py", target, *options]
    if code := subprocess.run(command, cwd=folder).returncode:
        print(f"{target} failed with {options[1]}, on {folder / target}.input")
    return code


def fuzz_c(target: str, seconds: int, folder: Path) -> int:
    (corpus := folder / "corpus").mkdir(exist_ok=True)
    module = importlib.import_module(f"{target}_seeds")
    module.write_seeds(corpus)
    kernel = ROOT / module.KERNEL
    sources = [path for path in kernel.glob("*.c") if "Python.h" not in path.read_text()]
    build = ["clang", "-std=c11", "-O2", "-g", *CHECKS, f"-I{kernel}", HERE / f"{target}.c"]
    subprocess.run([*build, *sources, "-o", folder / "fuzzer"], check=True)
    options = [f"-max_total_time={seconds}", "-timeout=10", "-print_final_stats=1", "-verbosity=0"]
    return subprocess.run(["./fuzzer", *options, corpus], cwd=folder).returncode


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=TARGETS, default=TARGETS)
    parser.add_argument("--minutes", type=float, help="for each target; by default 20 in C, else 1")
    arguments = parser.parse_args()
    sys.exit(max([abs(fuzz(target, arguments.minutes)) for target in arguments.only]))

"""Fuzzes the parsers that are written in C, with libFuzzer, ASan and UBSan. It needs clang.

A target is `NAME.c`, with the inputs to start from in `NAME_seeds.py`. Its findings, and the inputs
that reached new code, stay in `build/fuzz/NAME`.
"""

import argparse
import importlib
import subprocess
import sys
from pathlib import Path

HERE = Path(__file__).resolve().parent
ROOT = HERE.parent
TARGETS = sorted(path.stem for path in HERE.glob("*.c"))
CHECKS = ["-fsanitize=fuzzer,address,undefined", "-fno-sanitize-recover=all"]


def fuzz(target: str, seconds: int) -> int:
    folder = ROOT / "build/fuzz" / target
    (corpus := folder / "corpus").mkdir(parents=True, exist_ok=True)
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
    parser.add_argument("--minutes", type=float, default=20, help="for each target")
    arguments = parser.parse_args()
    sys.exit(max([abs(fuzz(target, round(60 * arguments.minutes))) for target in arguments.only]))

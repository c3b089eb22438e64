"""The C that parses and draws COCO's run lengths stays within its buffers, whatever it is given."""

import subprocess
from pathlib import Path

HERE = Path(__file__).resolve().parent
KERNEL = HERE.parents[1] / "src/feedline/formats/kernel"


def test_sanitizers_find_nothing(program, tmp_path):
    flags = ["-std=c11", "-g1", "-fsanitize=address,undefined", "-fno-sanitize-recover=all"]
    sources = [f"-I{KERNEL}", KERNEL / "runs.c", HERE / "runs_driver.c"]
    subprocess.run([program("gcc"), *flags, *sources, "-o", tmp_path / "driver"], check=True)
    subprocess.run([tmp_path / "driver"], check=True)

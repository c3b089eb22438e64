import re
from pathlib import Path

from support import python

PROGRAM = Path(__file__).resolve().parents[2] / "fuzz" / "mutations.py"


def test_every_parser_in_python_gives_a_result_or_feedlines_own_error(tmp_path):
    """A short run of what `make fuzz` does. The input that failed is left in the test's folder."""
    process = python(PROGRAM, "--runs", 200, cwd=tmp_path)
    output = process.communicate()[0]
    assert process.returncode == 0, output
    assert len(re.findall(r"(?m)^\w+: 200 inputs", output)) == 19

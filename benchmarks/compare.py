"""Feedline beside other loaders, on all cores: one table and one chart.

Machines drift, so each round runs everything once, in an order that turns round, and ratios are
taken within a round.
"""

import argparse
import functools
import itertools
import json
import os
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import NamedTuple

import chart
from environments import python_with, variables_for
from harness import alternating, print_table, ratio
from recipe import jpegs
from vision import write_annotations

HERE = Path(__file__).resolve().parent
SHARED = HERE.parents[1] / "shared"
FEW = 1_000  # Photographs for the work that stores them decoded, and for the vision recipes.


class Run(NamedTuple):
    peer: str | None  # Whose Python runs it, if not this one.
    command: str


class Row(NamedTuple):
    group: str
    work: str
    ours: Run
    against: str
    theirs: Run
    key: str = "rate"


def ours(command: str) -> Run:
    return Run(None, f"{{here}}/{command}")


def images(peer: str, case: str) -> Run:
    return Run(peer, f"{{tools}}/peers.py {case}")


def streams(peer: str | None, case: str) -> Run:
    return Run(peer, f"{{tools}}/peers_streams.py {case}")


def vision(loader: str, recipe: str) -> Run:
    return Run(loader, f"{{here}}/vision.py {loader} {recipe} {{few}}")


LOCAL, SERVICE = ours("recipe.py local {many}"), ours("recipe.py service {many}")
CACHED, FFCV = ours("recipe.py cached {few}"), images("ffcv", "ffcv-raw {few}")
TF_DATA, TORCH = images("tensorflow", "tf-data {many}"), images("torch", "torch {many}")
WRAPPED = ours("transport.py torch-dataset --images {many}")
TCP, SOCKET = ours("transport.py tcp"), streams(None, "tcp")
ONE_HOST, WORKERS = ours("transport.py local"), streams("torch", "torch-workers")
RECORDS = [
    ("Small TFRecords", "tfrecord", "tf.data", streams("tensorflow", "tf-records")),
    ("Text lines", "lines", "tf.data", streams("tensorflow", "tf-lines")),
    ("1 kB tar samples", "tar", "WebDataset", streams("torch", "wds-small")),
    ("Byte windows", "windows", "a torch dataset", streams("torch", "torch-windows")),
]
RECIPES = {"deit": "DeiT", "dino": "DINO's ten views", "detection": "Detection at 800 pixels"}
VISION_PEERS = {"torch": "torch", "albumentations": "Albumentations", "dali": "DALI"}
ROWS = [
    Row("recipe", "Recipe, later epochs", LOCAL, "tf.data", TF_DATA),
    Row("recipe", "Recipe, later epochs", LOCAL, "DALI", images("dali", "dali {many}")),
    Row("recipe", "Recipe, later epochs", LOCAL, "torch", TORCH),
    Row("recipe", "Recipe, first epoch", LOCAL, "tf.data", TF_DATA, "first_epoch"),
    *(
        Row(recipe, work, vision("feedline", recipe), name, vision(peer, recipe))
        for recipe, work in RECIPES.items()
        for peer, name in VISION_PEERS.items()
    ),
    Row("source", "A torch dataset in fl.source", WRAPPED, "torch", TORCH),
    Row("recipe", "Recipe, through a service", SERVICE, "Feedline, local", LOCAL),
    Row("cached", "Cached pixels", CACHED, "FFCV, raw", FFCV),
    Row("arrays", "Large arrays over TCP, GB", TCP, "a bare socket", SOCKET),
    Row("arrays", "Large arrays on one host, GB", ONE_HOST, "torch's workers", WORKERS),
    *(Row("records", work, ours(f"records.py {case}"), *peer) for work, case, *peer in RECORDS),
]
STARTS = {
    "`import feedline`": ours("transport.py import"),
    "First batch": ours("transport.py first-batch --images {many}"),
}


def write_distinct(originals: list[Path], count: int, folder: Path) -> Path:
    """Copies that differ in a comment, so that to any loader or cache they are other files."""
    for number, original in zip(range(count), itertools.cycle(originals)):
        (path := folder / f"{number % 100}/{number}.jpg").parent.mkdir(parents=True, exist_ok=True)
        data = original.read_bytes()
        path.write_bytes(data[:2] + b"\xff\xfe\0\x0a%08d" % number + data[2:])
    return folder


def run_once(run: Run, **values: object) -> dict:
    words = [word.format(here=HERE, **values) for word in run.command.split()]
    command, variables = [python_with(run.peer), *words], variables_for(run.peer)
    os.sync()
    result = subprocess.run(command, env=variables, capture_output=True, text=True)
    if result.returncode:
        sys.exit(f"{' '.join(words)} failed:\n{result.stderr[-3000:]}")
    found = json.loads(result.stdout.splitlines()[-1])
    print(f"{Path(words[0]).stem} {' '.join(words[1:-1]) or words[1]}: {found}", file=sys.stderr)
    return {"rate": found.get("images_per_s"), **found}


def number(values: list[float]) -> str:
    median = statistics.median(values)
    return f"{median:,.0f}" if median >= 100 else f"{median:.2f}"


def report(rows: list[Row], results: dict[Run, list[dict]], picture: Path) -> None:
    table, ratios = [], {}
    for row in rows:
        above = [result[row.key] for result in results[row.ours]]
        below = [result["rate"] for result in results[row.theirs]]
        table.append([row.work, number(above), row.against, number(below), ratio(above, below)])
        label = f"{row.work.removesuffix(', GB')} ÷ {row.against}"
        ratios[label] = [a / b for a, b in zip(above, below, strict=True)]
    print_table(["Work", "Feedline /s", "Against", "Its /s", "Ratio (range)"], table)
    for name, run in (("locally", LOCAL), ("with a service", SERVICE)):
        if run in results:
            share = statistics.median(result["trainer_core_share"] for result in results[run])
            print(f"On the recipe {name}, the trainer uses {share:.1%} of a core.")
    if LOCAL in results:
        print(f"A worker has {max(r['worker_mb'] for r in results[LOCAL]):.0f} MB of its own.")
    picture.parent.mkdir(parents=True, exist_ok=True)
    cores = len(os.sched_getaffinity(0))
    title = f"Feedline's rate over another's, on {cores} cores: median and range"
    picture.write_text(chart.draw(title, ratios), encoding="utf-8")
    print(f"The chart is in {picture}.")


def main() -> None:
    groups = list(dict.fromkeys(row.group for row in ROWS))
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--images", type=Path, default=SHARED / "data/imagenet/images")
    parser.add_argument("--tools", type=Path, default=SHARED / "tools", help="the peers' scripts")
    parser.add_argument("--only", nargs="+", choices=groups, default=groups)
    parser.add_argument("--files", type=int, default=5_000, help="distinct files to make")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--chart", type=Path, default=Path("build/speed.svg"))
    given = parser.parse_args()
    if not (originals := jpegs(given.images)):
        parser.error(f"{given.images} holds no JPEGs. Set DATA to a folder of them.")
    if not (given.tools / "peers.py").is_file():
        parser.error(f"{given.tools} lacks peers.py. Name its folder with --tools.")

    rows = [row for row in ROWS if row.group in given.only]
    runs = list(dict.fromkeys(run for row in rows for run in (row.ours, row.theirs)))
    with tempfile.TemporaryDirectory() as scratch:
        many = write_distinct(originals, given.files, Path(scratch, "many"))
        few = write_distinct(originals, FEW, Path(scratch, "few"))
        write_annotations(few)
        once = functools.partial(run_once, tools=given.tools, many=many, few=few)
        results = alternating(given.rounds, *(functools.partial(once, run) for run in runs))
        starts = {name: once(run)["rate"] for name, run in STARTS.items()}
    report(rows, dict(zip(runs, results, strict=True)), given.chart)
    print(" ".join(f"{name}: {seconds:.2f} s." for name, seconds in starts.items()))


if __name__ == "__main__":
    main()

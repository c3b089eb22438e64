"""Feedline beside other loaders, on all cores: one table and one chart.

Machines drift, so each round runs everything once, in an order that turns round, and ratios are
taken within a round.
"""

import argparse
import contextlib
import functools
import json
import os
import statistics
import subprocess
import sys
import time
from pathlib import Path
from typing import NamedTuple

import chart
from environments import NotInstalledError, variables_for
from forking import Forker
from harness import CORES, alternating, inputs_folder, print_table, ratio
from inputs import jpegs, photographs, write_distinct
from vision import write_annotations

HERE = Path(__file__).resolve().parent
SOME, FEW = 2_000, 500  # Photographs for the work that stores them decoded, and for vision.py.
IMPORTS = {"torch": ["torchvision.transforms.v2", "timm.data"], "tensorflow": ["tensorflow"]}
FRAMEWORKS = {
    **dict.fromkeys(["torch", "albumentations", "ffcv", "tfrecord"], "torch"),
    "tensorflow": "tensorflow",
}


class Run(NamedTuple):
    command: str
    peer: str | None = None  # None for Feedline.


class Row(NamedTuple):
    group: str
    work: str
    ours: Run
    against: str
    theirs: Run
    key: str = "rate"


def images(peer: str, folder: str = "{many}") -> Run:
    return Run(f"recipe_peers.py {peer} {folder}", peer)


def records(peer: str, case: str) -> Run:
    return Run(f"records_peers.py {case}", peer)


def vision(peer: str | None, recipe: str) -> Run:
    return Run(f"vision.py {peer or 'feedline'} {recipe} {{few}}", peer)


LOCAL, SERVICE = Run("recipe.py local {many}"), Run("recipe.py service {many}")
CACHED, DECODED = Run("recipe.py cached {some}"), Run("recipe.py decoded {some}")
WRAPPED = Run("transport.py torch-dataset --images {many}")
TCP, ONE_HOST = Run("transport.py tcp"), Run("transport.py local")
PEERS = {
    "tensorflow": "tf.data",
    "turboloader": "TurboLoader",
    "grain": "Grain",
    "spdl": "SPDL",
    "dali": "DALI",
    "torch": "torch",
}
TF_RECORDS, TF_LINES = records("tensorflow", "tfrecord"), records("tensorflow", "lines")
MAPPED = records("tfrecord", "mapped")
RECORDS = [
    ("Small TFRecords", "tfrecord", "tf.data", TF_RECORDS),
    ("Small TFRecords, as a stream", "tfrecord --stream", "tf.data", TF_RECORDS),
    ("The same, in rounds of 10,000", "tfrecord --stream 1250", "tf.data", TF_RECORDS),
    ("Small TFRecords, with a map", "tfrecord --map", "torch", MAPPED),
    ("The same, seed_globals=False", "tfrecord --map --unseeded", "torch", MAPPED),
    ("Text lines", "lines", "tf.data", TF_LINES),
    ("Text lines, as a stream", "lines --stream", "tf.data", TF_LINES),
    ("1 kB tar samples", "tar", "WebDataset", records("torch", "tar")),
    ("Byte windows", "windows", "a torch dataset", records("torch", "windows")),
]
RECIPES = {"deit": "DeiT", "dino": "DINO's ten views", "detection": "Detection at 800 pixels"}
VISION_PEERS = {"torch": "torch", "albumentations": "Albumentations", "dali": "DALI"}
ROWS = [
    *(Row("recipe", "Recipe, later epochs", LOCAL, PEERS[peer], images(peer)) for peer in PEERS),
    *(
        Row("recipe", "Recipe, first epoch", LOCAL, PEERS[peer], images(peer), "first_epoch")
        for peer in ("tensorflow", "turboloader")
    ),
    Row("service", "Recipe, through a service", SERVICE, "Feedline, local", LOCAL),
    Row("source", "A torch dataset in fl.source", WRAPPED, "torch", images("torch")),
    *(
        Row(recipe, work, vision(None, recipe), name, vision(peer, recipe))
        for recipe, work in RECIPES.items()
        for peer, name in VISION_PEERS.items()
    ),
    Row("cached", "Cached pixels", CACHED, "FFCV, raw", images("ffcv", "{some}")),
    Row("cached", "Filling that cache", CACHED, "Feedline, no cache", DECODED, "first_epoch"),
    Row("arrays", "Large arrays over TCP, GB", TCP, "a bare socket", records("socket", "tcp")),
    Row("arrays", "Large arrays on one host, GB", ONE_HOST, "torch", records("torch", "local")),
    *(Row("records", work, Run(f"records.py {case}"), *peer) for work, case, *peer in RECORDS),
]
STARTS = {
    "`import feedline`": Run("transport.py import"),
    "First batch": Run("transport.py first-batch --images {many}"),
}


class Runner(contextlib.ExitStack):
    """Gives each run's figures, or None for a peer that could not be installed or has failed."""

    def __init__(self, scratch: Path, seconds: float, **folders: Path) -> None:
        super().__init__()
        self._output, self._seconds, self._folders = scratch / "output", seconds, folders
        self._forkers: dict[str, Forker] = {}
        self.left_out: set[Run] = set()

    def __call__(self, run: Run) -> dict | None:
        if run in self.left_out:
            return None
        script, *words = (word.format(**self._folders) for word in run.command.split())
        words, start = [str(HERE / script), *words, f"--seconds={self._seconds}"], time.monotonic()
        try:
            status, output = self._status(words, run.peer), self._output.read_text()
        except NotInstalledError as error:
            status, output = 1, str(error)
        if status and not run.peer:
            sys.exit(f"{run.command} failed:\n{output[-3000:]}")
        if status:
            print(f"{run.command} failed:\n{output[-1500:]}", file=sys.stderr)
            self.left_out.add(run)
            return None
        found = json.loads([line for line in output.splitlines() if line.startswith('{"')][-1])
        print(f"{run.command} ({time.monotonic() - start:.1f} s): {found}", file=sys.stderr)
        return found

    def _status(self, words: list[str], peer: str | None) -> int:
        variables = variables_for(peer)
        if framework := FRAMEWORKS.get(peer):
            if framework not in self._forkers:
                self._forkers[framework] = self.enter_context(Forker(*IMPORTS[framework]))
            return self._forkers[framework].run(words, variables, self._output)
        with open(self._output, "w") as file:
            return subprocess.call(
                [sys.executable, *words], env=variables, stdout=file, stderr=file
            )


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
    if not ratios:
        return
    picture.parent.mkdir(parents=True, exist_ok=True)
    title = f"Feedline's rate over another's, on {CORES} cores: median and range"
    picture.write_text(chart.draw(title, ratios), encoding="utf-8")
    print(f"The chart is in {picture}.")


def main() -> None:
    groups = list(dict.fromkeys(row.group for row in ROWS))
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--images", type=photographs, default="", help="a folder of JPEGs")
    parser.add_argument("--only", nargs="+", choices=groups, default=groups)
    parser.add_argument("--files", type=int, default=5_000, help="distinct files to make")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--seconds", type=float, default=3, help="that each run is timed for")
    parser.add_argument("--chart", type=Path, default=Path("build/speed.svg"))
    given = parser.parse_args()
    if not (originals := jpegs(given.images)):
        parser.error(f"{given.images} holds no JPEGs. Set DATA to a folder of them.")

    rows = [row for row in ROWS if row.group in given.only]
    runs = list(dict.fromkeys(run for row in rows for run in (row.ours, row.theirs)))
    with inputs_folder() as scratch:
        counts = {"many": given.files, "some": min(SOME, given.files), "few": FEW}
        folders = {name: write_distinct(originals, n, scratch / name) for name, n in counts.items()}
        write_annotations(folders["few"])
        os.sync()  # Or the disk's writing would take the cores' time.
        with Runner(scratch, given.seconds, **folders) as once:
            results = alternating(given.rounds, *(functools.partial(once, run) for run in runs))
            starts = {name: once(run)["rate"] for name, run in STARTS.items() if LOCAL in runs}
    sound = [row for row in rows if row.theirs not in once.left_out]
    report(sound, dict(zip(runs, results, strict=True)), given.chart)
    for name, seconds in starts.items():
        print(f"{name}: {seconds:.2f} s.")
    for row in rows:
        if row not in sound:
            print(f"Left out: {row.work}, against {row.against}, which failed as shown above.")


if __name__ == "__main__":
    main()

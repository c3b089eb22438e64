"""Feedline beside other loaders on the ImageNet training recipe, in alternating runs.

Machines drift, so each round runs every loader once, and ratios are taken within a round.
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
from pathlib import Path

import platformdirs
from rich.console import Console
from rich.table import Table

from recipe import VARIANTS

HERE = Path(__file__).resolve().parent
SHARED = HERE.parents[1] / "shared"

TORCH = ["torch==2.14.1", "torchvision==0.29.1", "webdataset"]
# Each peer's environment and packages. They conflict, and none belongs in Feedline's own.
PEERS = {
    "torch": ("torch", TORCH),
    "webdataset": ("torch", TORCH),
    "dali": ("dali", ["nvidia-dali-cuda120"]),
    "tf-data": ("tensorflow", ["tensorflow-cpu"]),
    "grain": ("grain", ["grain", "pillow"]),
    "spdl": ("spdl", ["spdl", "pillow"]),
}

console = Console(highlight=False, width=max(100, Console().width))


def peer_python(peer: str, environments: Path) -> Path:
    name, packages = PEERS[peer]
    folder = environments / name
    if not (folder / ".installed").exists():
        console.print(f"Installing {' '.join(packages)} in {folder}")
        subprocess.run([sys.executable, "-m", "venv", folder], check=True)
        subprocess.run([folder / "bin/pip", "install", "--quiet", *packages], check=True)
        (folder / ".installed").touch()
    return folder / "bin/python"


def run_once(command: list[object]) -> dict:
    result = subprocess.run(list(map(str, command)), capture_output=True, text=True)
    if result.returncode:
        sys.exit(f"{command[2]} failed:\n{result.stderr[-3000:]}")
    return json.loads(result.stdout.splitlines()[-1])


def report(runs: dict[str, list[dict]]) -> Table:
    table = Table("Loader", box=None)
    for title in ("Images/s", "Feedline ÷ it", "Range", "Antialias", "Worker MB", "Trainer CPU"):
        table.add_column(title, justify="right")
    for name, results in runs.items():
        rates = [result["images_per_s"] for result in results]
        ours = [result["images_per_s"] for result in runs["feedline"]]
        ratios = [a / b for a, b in zip(ours, rates, strict=True)]
        row = [name, f"{statistics.median(rates):,.0f}", f"{statistics.median(ratios):.2f}"]
        row += [f"{min(ratios):.2f}-{max(ratios):.2f}", "yes" if results[0]["antialias"] else "no"]
        if name in VARIANTS:
            row.append(f"{max(result['worker_private_mb'] for result in results):.0f}")
            row.append(f"{statistics.median(r['trainer_core_share'] for r in results):.1%}")
        table.add_row(*row)
    return table


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--images", type=Path, default=SHARED / "data/imagenet/images")
    parser.add_argument("--peers-script", type=Path, default=SHARED / "tools/peers.py")
    parser.add_argument("--peers", nargs="*", choices=PEERS, default=["torch", "dali", "tf-data"])
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--seconds", type=float, default=6)
    parser.add_argument(
        "--environments", type=Path, default=platformdirs.user_cache_path("feedline-peers")
    )
    arguments = parser.parse_args()
    if not arguments.images.is_dir():
        parser.error(f"{arguments.images} is not a folder. Set DATA to class folders of JPEGs.")
    if arguments.peers and not arguments.peers_script.is_file():
        parser.error(f"{arguments.peers_script} is missing. Give --peers no names to run alone.")

    commands = {variant: [sys.executable, HERE / "recipe.py", variant] for variant in VARIANTS}
    for peer in arguments.peers:
        commands[peer] = [peer_python(peer, arguments.environments), arguments.peers_script, peer]
    runs: dict[str, list[dict]] = {name: [] for name in commands}
    for number in range(arguments.rounds):
        for name in reversed(commands) if number % 2 else commands:
            options = [arguments.images, "--seconds", arguments.seconds]
            runs[name].append(run_once([*commands[name], *options]))
        rates = ", ".join(f"{name} {results[-1]['images_per_s']}" for name, results in runs.items())
        console.print(f"Round {number + 1}: {rates}", soft_wrap=True)
    console.print(f"\nMedians of {arguments.rounds} rounds on {len(os.sched_getaffinity(0))} cores")
    console.print(report(runs))


if __name__ == "__main__":
    main()

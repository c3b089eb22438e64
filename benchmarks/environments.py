"""Runs other loaders, each in an environment of its own, since they conflict."""

import subprocess
import sys
from pathlib import Path

import platformdirs

ENVIRONMENTS = platformdirs.user_cache_path("feedline-peers")
TORCH = ["torch==2.14.1", "torchvision==0.29.1", "webdataset"]
# Each peer's environment and packages. FFCV builds against OpenCV's and TurboJPEG's headers.
PEERS = {
    "torch": ("torch", TORCH),
    "ffcv": ("torch", [*TORCH, "ffcv", "numba", "opencv-python-headless"]),
    "lhotse": ("torch", [*TORCH, "lhotse"]),
    "dali": ("dali", ["nvidia-dali-cuda120"]),
    "tensorflow": ("tensorflow", ["tensorflow-cpu"]),
}


def python_with(peer: str) -> Path:
    name, packages = PEERS[peer]
    folder = ENVIRONMENTS / name
    if not (mark := folder / f".has-{peer}").exists():
        print(f"Installing {' '.join(packages)} in {folder}", file=sys.stderr)
        subprocess.run([sys.executable, "-m", "venv", folder], check=True)
        if subprocess.run([folder / "bin/pip", "install", "--quiet", *packages]).returncode:
            sys.exit(f"{peer} could not be installed. Leave out its rows with --only.")
        mark.touch()
    return folder / "bin/python"

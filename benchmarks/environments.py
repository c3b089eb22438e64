"""Runs other loaders, each in an environment of its own, since they conflict.

torch and its like are the project's own, from the extra `dev`.
"""

import os
import subprocess
import sys
from pathlib import Path

import platformdirs

ENVIRONMENTS = platformdirs.user_cache_path("feedline-peers")
TORCH = ["torch==2.14.1", "torchvision==0.29.1", "webdataset"]
# Each peer's environment and packages. FFCV builds against OpenCV's and TurboJPEG's headers.
PEERS = {
    "ffcv": ("torch", [*TORCH, "ffcv", "numba", "opencv-python-headless"]),
    "lhotse": ("torch", [*TORCH, "lhotse"]),
    "dali": ("dali", ["nvidia-dali-cuda120"]),
    "tensorflow": ("tensorflow", ["tensorflow-cpu"]),
}
# These need this environment's torch, so they lie in a folder that is added to it.
ADDED = {
    "albumentations": [
        *("albumentations==2.0.8", "albucore==0.0.24", "opencv-python-headless"),
        *("simsimd", "stringzilla"),
    ]
}


def variables_for(peer: str | None) -> dict[str, str]:
    if peer not in ADDED:
        return dict(os.environ)
    if not (mark := ENVIRONMENTS / peer / ".complete").exists():
        install = [sys.executable, "-m", "pip", "install", "--quiet", "--no-deps", "--upgrade"]
        subprocess.run([*install, "--target", mark.parent, *ADDED[peer]], check=True)
        mark.touch()
    return os.environ | {"PYTHONPATH": str(mark.parent)}


def python_with(peer: str | None) -> Path:
    if peer not in PEERS:
        return Path(sys.executable)
    name, packages = PEERS[peer]
    folder = ENVIRONMENTS / name
    if not (mark := folder / f".has-{peer}").exists():
        print(f"Installing {' '.join(packages)} in {folder}", file=sys.stderr)
        subprocess.run([sys.executable, "-m", "venv", folder], check=True)
        if subprocess.run([folder / "bin/pip", "install", "--quiet", *packages]).returncode:
            sys.exit(f"{peer} could not be installed. Leave out its rows with --only.")
        mark.touch()
    return folder / "bin/python"

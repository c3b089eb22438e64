"""Installs other loaders. Each lies in a folder that is added to this environment when it runs.

So all of them share the torch, TensorFlow and NumPy of the extra `dev`. The lists name what that
extra lacks, since pip would otherwise fetch a second torch.
"""

import os
import subprocess
import sys

import platformdirs

ENVIRONMENTS = platformdirs.user_cache_path("feedline-peers")
OPENCV = "opencv-python-headless"
ADDED = {
    "albumentations": f"albumentations==2.0.8 albucore==0.0.24 {OPENCV} simsimd stringzilla",
    "dali": "nvidia-dali-cuda120 nvidia-nvimgcodec-cu12 dm-tree makefun nvtx",
    # It is built against the headers of OpenCV and TurboJPEG.
    "ffcv": f"ffcv==1.0.2 numba llvmlite {OPENCV} assertpy fastargs pytorch-pfn-extras "
    "terminaltables",
    "grain": f"grain==0.2.19 array-record etils importlib-resources portpicker zipp {OPENCV}",
    # Without torchaudio, it resamples with SciPy, which is slower.
    "lhotse": "lhotse==1.33.0 audioread cytoolz intervaltree tabulate toolz torchaudio",
    "spdl": "spdl-core==0.8.0 spdl-io==0.8.0",  # It loads the system's FFmpeg.
    "tfrecord": "tfrecord crc32c",
    "turboloader": "turboloader==2.39.0",
    "video": "decord==0.6.0 torchcodec==1.0.0",  # torchcodec loads the system's FFmpeg.
}


class NotInstalledError(Exception):
    pass


def variables_for(peer: str | None) -> dict[str, str]:
    """The environment in which this Python can import it."""
    if peer not in ADDED:
        return dict(os.environ)
    if not (mark := ENVIRONMENTS / peer / ".complete").exists():
        print(f"Installing {peer} in {mark.parent}", file=sys.stderr)
        install = [sys.executable, "-m", "pip", "install", "--quiet", "--no-deps", "--upgrade"]
        command = [*install, "--target", mark.parent, *ADDED[peer].split()]
        if (result := subprocess.run(command, capture_output=True, text=True)).returncode:
            raise NotInstalledError(f"pip could not install {peer}:\n{result.stderr[-1500:]}")
        mark.touch()
    return os.environ | {"PYTHONPATH": str(mark.parent)}

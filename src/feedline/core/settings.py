"""What Feedline takes from the environment."""

import os
from pathlib import Path

import platformdirs

VERSION = "0.1.0"


def cache_folder() -> Path:
    chosen = os.environ.get("FEEDLINE_CACHE")
    return Path(chosen).expanduser() if chosen else platformdirs.user_cache_path("feedline")


def token_file() -> Path:
    return platformdirs.user_config_path("feedline") / "token"

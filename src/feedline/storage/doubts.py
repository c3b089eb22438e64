"""Warnings that would otherwise come for each file."""

import functools
import logging

log = logging.getLogger("feedline")


@functools.lru_cache(maxsize=1024)
def warn_once(message: str) -> None:
    log.warning("%s", message)

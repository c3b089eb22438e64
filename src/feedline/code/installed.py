"""Tells the user's own code from installed packages and the standard library."""

import functools
import os
import sys
import sysconfig


def is_own_place(path: str) -> bool:
    is_installed = not {"site-packages", "dist-packages"}.isdisjoint(path.split(os.sep))
    return not is_installed and not f"{path}{os.sep}".startswith((_standard_folder(), "<frozen "))


def search_path() -> list[str]:
    """`sys.path`, with its folders made absolute."""
    folder, entries = working_folder(), []
    for entry in map(os.fsdecode, sys.path):
        if entry.endswith(".__path_hook__"):  # No folder, but the name of an editable install.
            entries.append(entry)
        elif os.path.isabs(path := os.path.join(folder, entry)):
            entries.append(os.path.normpath(path))
    return entries


def working_folder() -> str:
    try:
        return os.getcwd()
    except FileNotFoundError:  # It has been deleted.
        return ""


@functools.cache
def _standard_folder() -> str:
    return os.path.join(sysconfig.get_path("stdlib"), "")

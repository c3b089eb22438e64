"""Tells the user's own code from installed packages and the standard library."""

import functools
import os
import sys

_STANDARD = os.path.join(os.path.dirname(functools.__file__), "")


@functools.cache  # Each loader asks about every module.
def is_own_place(path: str) -> bool:
    is_installed = not {"site-packages", "dist-packages"}.isdisjoint(path.split(os.sep))
    return not is_installed and not f"{path}{os.sep}".startswith((_STANDARD, "<frozen "))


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

"""Tells the user's own code from installed packages and the standard library."""

import functools
import os
import sysconfig


def is_own_place(path: str) -> bool:
    is_installed = not {"site-packages", "dist-packages"}.isdisjoint(path.split(os.sep))
    return not is_installed and not f"{path}{os.sep}".startswith((_standard_folder(), "<frozen "))


@functools.cache
def _standard_folder() -> str:
    return os.path.join(sysconfig.get_path("stdlib"), "")

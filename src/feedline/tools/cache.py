"""What the disk cache holds."""

import contextlib

from feedline.core.settings import size_text
from feedline.core.text import counted
from feedline.storage.cache import cache, small_tables
from feedline.storage.cache.space import Space
from feedline.tools.terminal import say, say_columns

_TITLES = {
    "indexes": "Indexes",
    "copies": "Unpacked and downloaded files",
    "records": "Small indexes; results of cache() and filter()",
    "partial": "Being written",
}


def show_cache() -> None:
    usage = cache.usage()
    limit = f"of {size_text(usage.limit)}" if usage.limit else "and off: FEEDLINE_CACHE_SIZE is 0"
    say(f"{usage.folder}: {size_text(usage.total)} {limit}", bold=True)
    rows = [
        (_TITLES.get(kind, kind), size_text(size), counted(entries, "entry", "entries"))
        for kind, (size, entries) in usage.kinds.items()
        if entries
    ]
    say_columns(rows, "  ")
    say("FEEDLINE_CACHE sets the folder, and FEEDLINE_CACHE_SIZE its limit.")


def is_usable() -> bool:
    """A cache that is on but takes nothing says why in the log."""
    space = Space.current()
    with contextlib.closing(cache.Draft(space, "indexes", "a trial")) as draft:
        return bool(space.limit) and draft.write(b"\0")


def advice() -> str:
    """For a cache that has not kept something."""
    return cache.how_to_make_room(Space.current())


def clear_cache() -> None:
    before = cache.usage()
    small_tables.close()  # This process may have used it.
    cache.clear()
    left = cache.usage().total
    say(f"Removed {size_text(max(0, before.total - left))} from {before.folder}")
    if left:
        say(f"{size_text(left)} stays, which is in use or cannot be removed.")

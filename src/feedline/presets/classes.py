"""The label of each class folder, which must mean the same in every split."""

import os
from collections.abc import Iterator, Sequence

from feedline.core.errors import FeedlineError
from feedline.presets import layouts
from feedline.presets.finding import Wanted
from feedline.presets.layouts import base_name
from feedline.presets.origin import split_at_end, split_in
from feedline.storage import doubts
from feedline.storage.names import shown


def labels(root: str, folders: Sequence[str], wanted: Wanted, num_classes: int) -> list[int]:
    """They depend on this split's folders alone, as a saved state's fingerprint does."""
    names = _names(folders)
    numbers, is_guess = _numbered(names, wanted.origin.classes, num_classes)
    counts = (
        f"{shown(root)} has {len(names):,} class folders, but {wanted.title} has "
        f"{num_classes:,} classes."
    )
    if max(numbers) >= num_classes:
        raise FeedlineError(f"{counts} Pass the right folder, or make a Recipe for this data.")
    ours = set(zip(names, numbers, strict=True))
    for other, their_names in _other_splits(root):
        their_numbers, _ = _numbered(their_names, wanted.origin.classes, num_classes)
        is_to_blame = not set(their_names) < set(names)
        if is_to_blame and _are_numbers(names) == _are_numbers(their_names):
            _refuse_clash(root, ours, other, set(zip(their_names, their_numbers, strict=True)))
    if is_guess and len(names) < num_classes:
        doubts.warn_once(
            f"{counts} Labels run from {numbers[0]} for {names[0]!r}, so they may fit neither a "
            "model of all classes nor a split with other folders. Add the others, even if empty."
        )
    return numbers


def _names(folders: Sequence[str]) -> list[str]:
    return [base_name(path).lower() for path in folders]


def _are_numbers(names: Sequence[str]) -> bool:
    return all(name.isdecimal() for name in names)


def _numbered(names: list[str], known: Sequence[str], num_classes: int) -> tuple[list[int], bool]:
    """From the names if they tell, and whether a class that is missing could have shifted them."""
    if set(names) <= set(known):
        return list(map(known.index, names)), False
    if not _are_numbers(names):
        return list(range(len(names))), True
    numbers = list(map(int, names))
    if max(numbers) < num_classes:
        return numbers, 0 not in numbers  # They might count from 1, and lack the last.
    return list(map(sorted(numbers).index, numbers)), True


def _other_splits(root: str) -> Iterator[tuple[str, list[str]]]:
    """Those that lie beside this one, as `val` does beside `train`, with their classes."""
    if not split_at_end(name := base_name(root)):
        return
    try:
        for other in layouts.children(os.path.dirname(root.rstrip("/")))[1]:
            other_name = base_name(other)
            is_split = split_at_end(other_name) and split_in(other_name)[0] == split_in(name)[0]
            if is_split and other_name != name:
                folders = layouts.children(other)[1]
                if layouts.are_classes(folders, is_in_split=True):
                    yield other, _names(folders)
    except FeedlineError:  # The user may be allowed to list only the folder that was named.
        return


def _refuse_clash(
    root: str, ours: set[tuple[str, int]], other: str, theirs: set[tuple[str, int]]
) -> None:
    name_of, label_of = {label: name for name, label in theirs}, dict(theirs)
    for name, label in sorted(ours - theirs):
        if name in label_of or label in name_of:
            there = (name, label_of[name]) if name in label_of else (name_of[label], label)
            raise FeedlineError(
                f"The splits have different class folders, so {name!r} would be label {label} in "
                f"{shown(root)}, and {there[0]!r} label {there[1]} in {shown(other)}. Give both "
                "the same folders, even if empty, or pass fl.image_folder(...) as the path."
            )

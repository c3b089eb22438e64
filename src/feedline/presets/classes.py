"""The label of each class folder, which must mean the same in every split."""

import contextlib
from collections.abc import Iterator, Sequence

from feedline.core.errors import FeedlineError
from feedline.presets import layouts
from feedline.presets.finding import Wanted
from feedline.presets.layouts import base_name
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
    is_sure = not is_guess or len(names) == num_classes
    for other, their_names in _other_splits(root):
        their_numbers, _ = _numbered(their_names, wanted.origin.classes, num_classes)
        theirs = set(zip(their_names, their_numbers, strict=True))
        is_to_blame = not set(their_names) < set(names)
        if is_to_blame and _are_numbers(names) == _are_numbers(their_names):
            _refuse_clash(root, ours, other, theirs)
        is_sure |= ours <= theirs and len(theirs) == num_classes
    if not is_sure:
        raise FeedlineError(
            f"{counts} Their names do not say which are missing, and so which label {names[0]!r} "
            "and the others have. Make a Recipe with that many classes, or pass "
            "fl.image_folder(root, classes=[...]) as the path."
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
    """Those that lie beside this one, with their classes."""
    for other in layouts.splits_beside(root):
        with contextlib.suppress(FeedlineError):  # The user may not be allowed to list it.
            folders = layouts.children(other)[1]
            if layouts.are_classes(folders, is_in_split=True):
                yield other, _names(folders)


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
                "the same folders, or pass fl.image_folder(root, classes=[...]) as the path."
            )

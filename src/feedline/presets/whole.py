"""Splits that are small enough to read whole. A host's workers map one copy, in the cache."""

import hashlib
import os
from collections.abc import Callable, Sequence
from typing import BinaryIO

import numpy as np

from feedline.core.buffers import Array
from feedline.core.errors import FeedlineError
from feedline.formats import cifar, idx, npy
from feedline.presets.layouts import base_name
from feedline.sources.contents import open_in_order
from feedline.storage import compression
from feedline.storage.cache import tables
from feedline.storage.cache.tables import Table
from feedline.storage.files import read_files, shown, stat
from feedline.storage.identity import identity

Pieces = list[tuple[Array, Array]]  # Of images and their labels.


class IncompleteError(FeedlineError):
    """One of a split's files is missing."""


def needed(layout: str, paths: Sequence[str], split: str) -> list[str]:
    """The files to read, in order. torchvision keeps each both plain and compressed."""
    by_name = {base_name(path).lower(): path for path in sorted(paths, key=len)}
    if layout == "idx":
        choices = {
            f"file of {kind}": [
                name for name in by_name if name.rpartition("idx")[0][-7:-1] == kind
            ]
            for kind in ("images", "labels")
        }
    elif layout == "cifar":
        choices = {name: [name + cifar.BINARY_SUFFIX, name] for name in cifar.batch_names(split)}
    else:
        return [paths[0]]
    chosen = []
    for what, names in choices.items():
        if not (name := next((name for name in names if name in by_name), None)):
            raise IncompleteError(
                f"{shown(paths[0])} is only a part of the split {split!r}, which has no {what}. "
                f"Put all of its files in {shown(os.path.dirname(paths[0]))}, and pass that folder."
            )
        chosen.append(by_name[name])
    return chosen


def load(layout: str, paths: Sequence[str], split: str) -> Table:
    """Flat `images`, their `shape`, `labels`, and a `digest` that is the same in every layout."""
    versions = [identity(stat(path)) for path in paths]
    return tables.load_or_build(
        f"{layout} {split} arrays of {versions}",
        lambda: _table(READERS[layout](paths, split), shown(paths[0])),
    )


def _table(pieces: Pieces, name: str) -> Table:
    images, labels = (np.concatenate(arrays) for arrays in zip(*pieces, strict=True))
    labels = labels[:, 0] if labels.shape[1:] == (1,) else labels  # As Keras has CIFAR's.
    is_images = images.dtype == np.uint8 and images.ndim in (3, 4)
    if not (is_images and labels.dtype.kind in "iu" and labels.shape == images.shape[:1]):
        raise FeedlineError(
            f"{name} gives images of {images.dtype} {images.shape} and labels of {labels.dtype} "
            f"{labels.shape}. Use files with uint8 images, and one integer for each."
        )
    table = {
        "images": images.reshape(-1),
        "shape": np.array([*images.shape, 1][:4], "<i8"),
        "labels": labels.astype("<i8"),
    }
    digest = hashlib.sha256()
    for array in table.values():
        digest.update(array.data)
    return {**table, "digest": np.frombuffer(digest.digest()[:16], np.uint8)}


def _open(path: str) -> BinaryIO:
    # By content, since browsers unpack a download and leave its name.
    return open_in_order(path, lambda head: compression.detect(head, ("gzip", "zstd", "xz")))


def _idx(paths: Sequence[str], split: str) -> Pieces:
    with _open(paths[0]) as images, _open(paths[1]) as labels:
        first = idx.read_array(images, shown(paths[0]))
        return [(first, idx.read_array(labels, shown(paths[1])))]


def _batches(paths: Sequence[str], split: str) -> Pieces:
    return list(map(cifar.read_batch, read_files(paths), map(shown, paths)))


def _archive(paths: Sequence[str], split: str) -> Pieces:
    with _open(paths[0]) as file:
        return cifar.read_archive(file, split, shown(paths[0]))


def _npz(paths: Sequence[str], split: str) -> Pieces:
    arrays = npy.read_archive(read_files(paths)[0], name := shown(paths[0]))
    images, labels = arrays.get(f"x_{split}"), arrays.get(f"y_{split}")
    if isinstance(images, np.ndarray) and isinstance(labels, np.ndarray):
        return [(images, labels)]
    raise FeedlineError(
        f"{name} is not as Keras saves it: it has {sorted(arrays)}, and not x_{split} and "
        f"y_{split}. Copy or download it again."
    )


READERS: dict[str, Callable[[Sequence[str], str], Pieces]] = {
    "idx": _idx,
    "cifar": _batches,
    "archive": _archive,
    "npz": _npz,
}

"""What is known of a data set's files, and what their names say."""

import re
from dataclasses import dataclass
from typing import NamedTuple

from feedline.storage.listing.splits import SPLITS

_WORD = "|".join(SPLITS)
# Two words together, as in `train_val`, name a mixture, which is no split that can be asked for.
_SPLIT = re.compile(rf"(?<![a-z])(?:train[-_+]?(?:val|validation|test)|{_WORD})(?![a-z])")
_ENDS_IN_SPLIT = re.compile(rf"{_SPLIT.pattern}$")
_VERSION = re.compile(r"\d+\.\d+\.\d+")
# What people call a folder, besides the name of the data set and of a split.
_PLAIN_WORDS = re.compile(
    r"raw|data(sets?)?|sets?|im(age|g)s?|png|jpe?g|shards?|tf_?records?|tfds|tensorflow|wds"
    r"|webdataset|batches|bin(ary)?|py(thon)?|target|cls|loc"
)


class Download(NamedTuple):
    name: str
    splits: tuple[str, ...]
    size: int
    sha256: str


@dataclass(frozen=True)
class Origin:
    names: str  # A pattern for what its files and folders are called, in lower case.
    whole_layouts: tuple[str, ...] = ("idx", "npz")  # Those of `whole.py` that it may have.
    classes: tuple[str, ...] = ()  # By label.
    first_classic_label: int = 0  # In TFRecords with the feature `image/class/label`.
    test_is_validation: bool = False  # Its test images have no labels.
    mirrors: tuple[str, ...] = ()
    downloads: tuple[Download, ...] = ()

    def could_be(self, name: str) -> bool:
        """Whether nothing in a name speaks of other data, as `fashion_mnist` or `cifar-100` do."""
        rest = re.sub(rf"(?<![a-z])(?:{self.names})(?![a-z0-9])", " ", name.lower())
        return is_plain(rest)


def is_plain(name: str) -> bool:
    """Whether a name says nothing of what the data is, as `images` and `train_shards` do not."""
    words = re.findall(r"[a-z0-9]+", _VERSION.sub(" ", name.lower()))
    return all(word in SPLITS or _PLAIN_WORDS.fullmatch(word) for word in words)


def split_in(name: str) -> tuple[str, str | None]:
    """What a name has before the word for its split, and that split."""
    if not (found := list(_SPLIT.finditer(name.lower()))):
        return name, None
    return name[: found[-1].start()], SPLITS.get(found[-1][0], found[-1][0])


def split_at_end(name: str) -> str | None:
    """For a folder that the user named, which may well be called `test_runs`."""
    return split_in(name)[1] if _ENDS_IN_SPLIT.search(name.lower()) else None


def version_in(name: str) -> tuple[int, ...]:
    return tuple(map(int, name.split("."))) if _VERSION.fullmatch(name) else ()

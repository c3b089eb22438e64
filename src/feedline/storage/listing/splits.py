"""Whether names speak of different splits of a data set, and do not merely hold such words."""

import itertools
import re
from collections.abc import Sequence

TRAIN, VALIDATION, TEST = "train", "validation", "test"
SPLITS = {
    **dict.fromkeys(("train", "training"), TRAIN),
    **dict.fromkeys(("validation", "valid", "val", "dev", "eval"), VALIDATION),
    **dict.fromkeys(("test", "testing", "t10k"), TEST),
}

# The group `rest` is what the name says after the word, up to its numbers or a file's suffix.
_WORD = re.compile(
    rf"(?<![a-z])({'|'.join(SPLITS)})(?=(?:set|data)?(?![a-z]))"
    r"(?=(?P<rest>[^/0-9]*(?=[^/]*/)|[^.0-9]*))"
)
_HELD_OUT = re.compile(
    rf"((?:.*/)?)({'|'.join(word for word in SPLITS if SPLITS[word] != TRAIN)})"
    r"(\.\w+?)(?:\.(?:gz|zst|zstd|bz2|xz|lz4))?"
)
_UNLABELLED = ("unlabeled", "unlabelled", "unsup", "unsupervised")
_CAPITAL = re.compile(r"(?<=[a-z])(?=[A-Z])")  # Which starts a word, as in `trainA`.
_ONLY_A_SPLIT = re.compile(r"[-_. ]*(?:(?:data|set|split|images|shards?|part)[-_. ]*)?")


def mixed(names: Sequence[str]) -> dict[str, list[str]]:
    """The names of each split if there are several, and otherwise nothing.

    `a-train.tar` beside `a-test.tar` settles it. Names that differ in more than that word count
    only if most have one, since any large folder holds a `bullet_train` and a `test_tube`.
    """
    alike: dict[tuple[str, str], dict[str, list[str]]] = {}
    named: dict[str, list[str]] = {}
    leading: dict[tuple[str, bool], dict[str, list[str]]] = {}  # By what comes before the word.
    for name in names:
        text, split = _words(name), None
        for word in _WORD.finditer(text):
            around = text[: word.start()], word["rest"].strip("-_. ")
            alike.setdefault(around, {}).setdefault(SPLITS[word[1]], []).append(name)
            is_file = "/" not in text[word.end() :]
            if is_file or not word.start():
                start = around[0], word["rest"].startswith(".")  # As a site's name is, `dev.to/`.
                leading.setdefault(start, {}).setdefault(SPLITS[word[1]], []).append(name)
            # A folder `test-corpus` or a file `unit_test_gen` is called after its data.
            is_first = is_file and not around[0].rpartition("/")[2]
            if is_first or _ONLY_A_SPLIT.fullmatch(word["rest"]):
                split = SPLITS[word[1]]
        if split:
            named.setdefault(split, []).append(name)
    for each in leading.values():
        if len(each) > 1 and sum(map(len, each.values())) == len(names):
            return each  # As with `train-clean-100/` beside `test-other/`.
    is_most = len(named) > 1 and 2 * sum(map(len, named.values())) > len(names)
    found = next((each for each in alike.values() if len(each) > 1), named if is_most else {})
    return found or _held_out(names, [name for each in named.values() for name in each])


def _held_out(names: Sequence[str], named: Sequence[str]) -> dict[str, list[str]]:
    """A `val.jsonl`, and the files of its kind beside or below it whose names have no split."""
    matches = list(filter(None, (_HELD_OUT.fullmatch(name.lower()) for name in named)))
    kinds = {(match[1], match[3]): match for match in matches}
    for name in names if kinds else ():
        folder, _, base = name.lower().rpartition("/")
        above = itertools.accumulate((f"{part}/" for part in folder.split("/")), initial="")
        for start, suffix in itertools.product(above, base.split(".")[1:]):
            match = kinds.get((start, f".{suffix}"))
            if match and not _WORD.search(_words(name[len(start) :])):
                held = [each for each in named if _HELD_OUT.fullmatch(each.lower())]
                return {TRAIN: [name], SPLITS[match[2]]: held}
    return {}


def are_splits(folder_names: Sequence[str]) -> bool:
    """Whether there is nothing else, as with `train` alone, or beside `unlabeled`."""
    rest = [name for name in folder_names if not is_split(name)]
    return len(rest) < len(folder_names) and all(name.lower() in _UNLABELLED for name in rest)


def is_split(folder_name: str) -> bool:
    word = _WORD.match(text := _words(folder_name))
    return bool(word and _ONLY_A_SPLIT.fullmatch(text[word.end() :]))


def _words(name: str) -> str:
    return _CAPITAL.sub("_", name).lower()

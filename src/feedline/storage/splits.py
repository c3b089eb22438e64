"""Whether names speak of different splits of a data set, and do not merely hold such words."""

import re
from collections.abc import Sequence

TRAIN, VALIDATION, TEST = "train", "validation", "test"
SPLITS = {
    **dict.fromkeys(("train", "training"), TRAIN),
    **dict.fromkeys(("validation", "valid", "val", "dev", "eval"), VALIDATION),
    **dict.fromkeys(("test", "testing", "t10k"), TEST),
}

# The group `rest` is what the name says after the word, up to its numbers or its suffix.
_WORD = re.compile(
    rf"(?<![a-z])({'|'.join(SPLITS)})(?=(?:set|data)?(?![a-z]))(?=(?P<rest>[^/.0-9]*))"
)
_CAPITAL = re.compile(r"(?<=[a-z])(?=[A-Z])")  # Which starts a word, as in `trainA`.
_ONLY_A_SPLIT = re.compile(r"[-_ ]*(?:(?:data|set|split|images|shards)[-_ ]*)?")


def mixed(names: Sequence[str]) -> dict[str, list[str]]:
    """The names of each split if there are several, and otherwise nothing.

    `a-train.tar` beside `a-test.tar` settles it. Names that differ in more than that word count
    only if most have one, since any large folder holds a `bullet_train` and a `test_tube`.
    """
    alike: dict[tuple[str, str], dict[str, list[str]]] = {}
    named: dict[str, list[str]] = {}
    leading: dict[str, list[str]] = {}
    for name in names:
        text, split = _words(name), None
        for word in _WORD.finditer(text):
            around = text[: word.start()], word["rest"].strip("-_ ")
            alike.setdefault(around, {}).setdefault(SPLITS[word[1]], []).append(name)
            if not word.start():
                leading.setdefault(SPLITS[word[1]], []).append(name)
            # A folder such as `test-corpus` is called after its data.
            if _ONLY_A_SPLIT.fullmatch(word["rest"]) or "/" not in text[word.end() :]:
                split = SPLITS[word[1]]
        if split:
            named.setdefault(split, []).append(name)
    if len(leading) > 1 and sum(map(len, leading.values())) == len(names):
        return leading  # As with `train-clean-100/` beside `test-other/`.
    is_most = len(named) > 1 and 2 * sum(map(len, named.values())) > len(names)
    return next((each for each in alike.values() if len(each) > 1), named if is_most else {})


def is_split(folder_name: str) -> bool:
    word = _WORD.match(text := _words(folder_name))
    return bool(word and _ONLY_A_SPLIT.fullmatch(text[word.end() :]))


def _words(name: str) -> str:
    return _CAPITAL.sub("_", name).lower()

"""How many of a folder's JPEGs are refused after each kind of damage, and of harmless padding."""

import random
import sys

import feedline as fl

END = b"\xff\xd9"
rng = random.Random(0)


def in_middle(data: bytes, removed: int, inserted: bytes) -> bytes:
    middle = len(data) // 2
    return data[:middle] + inserted + data[middle + removed :]


def before_end(data: bytes, removed: int, inserted: bytes) -> bytes:
    return data[: max(len(data) // 2, data.rindex(END) - removed)] + inserted + END


def stray(count: int) -> bytes:
    return bytes(rng.randrange(1, 255) for _ in range(count))


CHANGES = {
    "None": lambda d: d,
    "4 kB zeroed in the middle": lambda d: in_middle(d, 4096, bytes(4096)),
    "The last 4 kB of data zeroed": lambda d: before_end(d, 4096, bytes(4096)),
    "The second half removed, the end marker kept": lambda d: before_end(d, len(d), b""),
    "300 bytes removed from the middle": lambda d: in_middle(d, 300, b""),
    "One bit flipped in the middle": lambda d: in_middle(d, 1, bytes([d[len(d) // 2] ^ 16])),
    "Intact, with 4 kB of zeros before the end marker": lambda d: before_end(d, 0, bytes(4096)),
    "Intact, with 8 other bytes there": lambda d: before_end(d, 0, stray(8)),
    "Intact, with 16 other bytes there": lambda d: before_end(d, 0, stray(16)),
}


def is_refused(data: bytes) -> bool:
    try:
        fl.Loader(fl.source([(data,)]).decode_image(0), workers=0).batch_at(0)
    except fl.FeedlineError:
        return True
    return False


photographs = [sample["image"] for sample in fl.Loader(fl.image_folder(sys.argv[1]), workers=0)]
for name, change in CHANGES.items():
    print(f"{name}: {sum(is_refused(change(data)) for data in photographs)} of {len(photographs)}")

"""The counts that TensorFlow Datasets keeps beside its shards."""

import codecs
import re

import msgspec

from feedline.formats.base import Count

INFO_NAME = "dataset_info.json"
METADATA_SUFFIXES = (".json", ".labels.txt", "LICENSE")
SHARD_NAME = re.compile(r"(?P<title>.+)\.tfrecord-(?P<number>\d{5,})-of-(?P<total>\d{5,})")

Counts = dict[str, list[int]]  # For each NAME-SPLIT, the records in each shard.


class _Split(msgspec.Struct, rename="camel"):
    name: str
    shard_lengths: list[Count] = []


class _Info(msgspec.Struct):
    name: str
    splits: list[_Split]


def read_counts(text: bytes) -> Counts:
    """Nothing, if this is another tool's file of that name: Hugging Face's datasets have one."""
    try:  # Not strictly, since protobuf's JSON has 64-bit numbers as strings.
        info = msgspec.json.decode(text.removeprefix(codecs.BOM_UTF8), type=_Info, strict=False)
    except (ValueError, RecursionError):
        return {}
    return {f"{info.name}-{split.name}": split.shard_lengths for split in info.splits}


def count_of(name: str, counts: Counts) -> int | None:
    if match := SHARD_NAME.fullmatch(name):
        lengths, number = counts.get(match["title"], []), int(match["number"])
        if number < len(lengths) == int(match["total"]):
            return lengths[number]
    return None

"""The counts that TensorFlow Datasets keeps beside its shards."""

import json
import re

INFO_NAME = "dataset_info.json"
METADATA_SUFFIXES = (".json", ".labels.txt", "LICENSE")
SHARD_NAME = re.compile(r"(?P<title>.+)\.tfrecord-(?P<number>\d{5,})-of-(?P<total>\d{5,})")

Counts = dict[str, list[int]]  # For each NAME-SPLIT, the records in each shard.


def read_counts(text: bytes) -> Counts:
    """Nothing, if this is another tool's file of that name: Hugging Face's datasets have one."""
    try:
        info = json.loads(text)
        return {
            f"{info['name']}-{split['name']}": [int(n) for n in split.get("shardLengths", ())]
            for split in info["splits"]
        }
    except (ValueError, TypeError, KeyError, AttributeError):
        return {}


def count_of(name: str, counts: Counts) -> int | None:
    if match := SHARD_NAME.fullmatch(name):
        lengths, number = counts.get(match["title"], []), int(match["number"])
        if number < len(lengths) == int(match["total"]):
            return lengths[number]
    return None

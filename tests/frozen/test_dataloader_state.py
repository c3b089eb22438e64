"""A DataLoader's state of version 1 goes on with the same batches. As a script, this saves one."""

import gzip
import json
import random
from pathlib import Path

import feedline as fl

FILE = Path(__file__).with_name("dataloader_state.v1.json.gz")


def made():
    return fl.DataLoader(range(12), 3, True, collate_fn=lambda rows: [*rows, random.random()])


def test_a_saved_state_goes_on():
    state, rest = json.loads(gzip.decompress(FILE.read_bytes()))
    (loader := made()).load_state_dict(state)
    assert [*loader, *loader] == rest and len(rest) == 7


if __name__ == "__main__":
    next(batches := iter(loader := made()))
    saved = [loader.state_dict(), [*batches, *loader]]
    FILE.write_bytes(gzip.compress(json.dumps(saved).encode(), mtime=0))

"""What `cache(name=)` and `filter(name=)` kept in format 4.

Its digest names the release that made it, and so is held fixed here.

A failure means that the stored bytes have another meaning. If that is meant, raise the version in
stored.py, and freeze anew with `PYTHONPATH=tests python tests/frozen/test_cached_samples.py`.
"""

import decimal
import os
import tempfile
import zipfile
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
from PIL import Image

import feedline as fl
from feedline.execution import caches
from feedline.pipeline import digests
from feedline.storage.cache.records import RecordStore
from support import frozen, run

ARCHIVE = Path(__file__).with_name("cached_samples.zip")

calls = []


def everything(n):
    calls.append(n)
    pixels = (np.arange(110 * 100 * 3) // 300 + n).astype(np.uint8).reshape(110, 100, 3)
    return {
        "simple": (None, True, n, -(2**70), 0.5, 1j, "é\udcff", b"\0", bytearray(b"a")),
        "lists": [[n, 1], ["a"], []],
        "named": decimal.DecimalTuple(n, (1, 2), {7: "deep"}),
        "scalar": np.float16(n),
        "small": np.arange(6, dtype=">i4").reshape(2, 3) + n,
        "columns": np.asfortranarray(pixels[..., 0].astype(np.float32)),
        "picture": Image.new("L", (3, 2), n),
        "image": pixels,
    }


def twins(n):
    calls.append(n)
    return [{"id": n, "child": child} for child in range(n % 3)]


def is_odd(n):
    calls.append(n)
    return n % 2


def noted(n):
    calls.append(n)
    return {"id": n, "text": str(n)}


def kinds(sample):
    return {**sample, "kinds": [type(v).__name__ for v in (*sample["simple"], *sample.values())]}


NAME, FIVE = {"name": "frozen"}, fl.source(range(5))
CASES = {
    "samples": lambda kept: (
        kept(FIVE.take(2).map(everything)).decode_image("image", fl.image.CenterCrop(8)).map(kinds)
    ),
    "children": lambda kept: kept(FIVE.flat_map(twins)),
    "steps": lambda kept: kept(FIVE.map(noted).batch(2, remainder="pad")),
    "verdicts": lambda kept: FIVE.filter(is_odd, **({} if kept(FIVE) is FIVE else NAME)),
}


@mock.patch.object(digests, "digest_of", lambda *_, **__: "frozen")
def run_cached(case):
    return run(CASES[case](cached))


def cached(data):
    return data.cache(**NAME)


@pytest.mark.skipif(np.__version__ < "2", reason="NumPy 1 cannot read all of NumPy 2's pickles")
@pytest.mark.parametrize("case", CASES)
def test_a_frozen_cache_is_found_and_nothing_is_computed(case, tmp_path, monkeypatch):
    monkeypatch.setenv("FEEDLINE_CACHE", str(tmp_path))
    expected = run(CASES[case](lambda data: data))
    assert calls
    with zipfile.ZipFile(ARCHIVE) as archive:
        # Its folder is named after the host and the user too, so an empty store shows where.
        (store := RecordStore(archive.read(f"{case}/key").decode())).close()
        folder = Path(store._folder)
        for name in archive.namelist():
            if name.startswith(f"{case}/store/"):
                (path := folder / Path(name).name).write_bytes(archive.read(name))
                path.chmod(0o600)
    calls.clear()
    assert frozen(run_cached(case)) == frozen(expected)
    assert not calls


def freeze(case, archive):
    spy = mock.patch.object(caches, "RecordStore", wraps=RecordStore)
    with tempfile.TemporaryDirectory() as os.environ["FEEDLINE_CACHE"], spy as opened:
        run_cached(case)
        (key,) = (c.args[0] for c in opened.call_args_list if c.args[0].startswith("name"))
        archive.writestr(f"{case}/key", key)
        for path in Path(RecordStore(key)._folder).iterdir():
            archive.writestr(f"{case}/store/{path.name}", path.read_bytes())


if __name__ == "__main__":
    with zipfile.ZipFile(ARCHIVE, "w", zipfile.ZIP_DEFLATED) as new:
        for each in CASES:
            freeze(each, new)

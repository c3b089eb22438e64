"""A seek table of version 1, under the name and the key that it was stored with."""

import contextlib
from pathlib import Path

import numpy as np
import pytest
import simplejpeg

import feedline as fl
from feedline.image.jpeg import Jpeg
from feedline.image.seek_tables import SeekTables
from feedline.storage.cache.records import RollingStore
from support import run

HERE = Path(__file__).parent
KEY = bytes.fromhex("a491fd7b29eac1aae929634f419900e7")


def test_it_still_finds_every_part_of_its_picture(tmp_path, monkeypatch):
    monkeypatch.setenv("FEEDLINE_CACHE", str(tmp_path))
    with contextlib.closing(RollingStore("seek tables 1", share=1)) as store:
        store.put([(KEY, (HERE / "seek_table.v1").read_bytes())])
    of = SeekTables.of
    monkeypatch.setattr(
        SeekTables, "of", lambda *given: of(*given[:2], lambda _: pytest.fail("It was made again"))
    )
    monkeypatch.setattr(Jpeg, "_whole", lambda *_: pytest.fail("It was of no use"))

    data, crop = (HERE / "seek_table.jpg").read_bytes(), fl.image.RandomCrop(20)
    ours, theirs = (
        run(fl.source([{"image": image}] * 300).decode_image("image", crop).batch(300))[0]["image"]
        for image in (data, simplejpeg.decode_jpeg(data))
    )
    assert np.array_equal(ours, theirs)

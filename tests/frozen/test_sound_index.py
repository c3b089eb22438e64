"""Version 1 of an MP3's index. Run this file to write its sample."""

from pathlib import Path

import numpy as np

from feedline.audio import opening
from feedline.audio.frame_indexes import FrameIndexes
from feedline.storage.handles import as_handle

SOUND = Path(__file__).with_name("sound_index.mp3")
INDEX = SOUND.with_suffix(".v1")


def read(indexes):
    handle = as_handle(SOUND.read_bytes())
    with opening.open_recording(handle, indexes, is_whole=False) as recording:
        return handle.cache_key(), recording.read(20_000, recording.length)


def test_a_stored_index_is_what_is_made_and_gives_the_same_samples(monkeypatch):
    monkeypatch.setattr(opening, "_SHORT", 1)
    key, first = read(indexes := FrameIndexes())
    assert indexes.store.get([key]) == [INDEX.read_bytes()]
    monkeypatch.delattr("feedline.audio.bare.Indexed._index")
    np.testing.assert_array_equal(read(indexes)[1], first)
    assert len(first) == 4000
    indexes.close()


if __name__ == "__main__":
    from sounds import muxed, signal

    SOUND.write_bytes(muxed(signal(3, 8000), "mp3", "libmp3lame", 8000, options={"b": "8000"}))
    opening._SHORT = 1
    key, _ = read(indexes := FrameIndexes())
    INDEX.write_bytes(indexes.store.get([key])[0])

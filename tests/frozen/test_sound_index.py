"""Version 1 of the indexes of MP3, Matroska and FLAC. Run this file to write a missing sample."""

from pathlib import Path

import av
import numpy as np
import pytest

from feedline.audio import flac, opening
from feedline.audio.frame_indexes import FrameIndexes
from feedline.storage.handles import as_handle

HERE = Path(__file__).parent
KINDS = {  # Each one's file, index and container, and what makes the index.
    "frames": ("sound_index.mp3", "sound_index.v1", "mp3", "bare.Indexed._index"),
    "clock": ("sound_clock.mka", "sound_clock.v1", "matroska", "timestamps.Timed._index"),
    "end": ("sound_end.flac", "sound_end.v1", "flac", "flac.Flac._index"),
}


def read(name, indexes):
    handle = as_handle((HERE / name).read_bytes())
    with opening.open_recording(handle, indexes, is_whole=False) as recording:
        maker = "" if isinstance(recording, flac.Flac) else av.ffmpeg_version_info
        return handle.cache_key() + maker.encode(), recording.read(20_000, recording.length)


@pytest.mark.parametrize("kind", KINDS)
def test_a_stored_index_is_what_is_made_and_gives_the_same_samples(kind, monkeypatch):
    name, index, _, maker = KINDS[kind]
    monkeypatch.setattr(opening, "_SHORT", 1)
    key, first = read(name, indexes := FrameIndexes())
    assert indexes.store.get([key]) == [(HERE / index).read_bytes()]
    monkeypatch.setattr(f"feedline.audio.{maker}", None)
    np.testing.assert_array_equal(read(name, indexes)[1], first)
    assert len(first) == 4000
    indexes.close()


if __name__ == "__main__":
    from sounds import muxed, signal, written

    opening._SHORT = 1
    for name, index, container, _ in KINDS.values():
        if not (HERE / name).exists():
            voice = signal(3, 8000)
            if container == "flac":
                sound = written(voice / 8, 8000, "FLAC", "PCM_S8")
            else:
                sound = muxed(voice, container, "libmp3lame", 8000, options={"b": "8000"})
            (HERE / name).write_bytes(sound)
            key, _ = read(name, indexes := FrameIndexes())
            (HERE / index).write_bytes(indexes.store.get([key])[0])

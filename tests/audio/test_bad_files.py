"""A damaged file is a bad sample, and never a crash, a hang, or other sound."""

import contextlib
import random

import numpy as np
import pytest

import feedline as fl
from feedline.audio import opening
from feedline.audio.frame_indexes import FrameIndexes
from feedline.audio.manifests import Clip
from feedline.audio.render import render
from feedline.core.errors import SampleError
from feedline.storage.handles import as_handle
from sounds import KINDS, decoded, signal, sound, written
from support import capped, run

# These do not say how long they are, so their first half is a sound file too.
WITHOUT_LENGTH = {"aac", "ts"}


@pytest.mark.parametrize("kind", sorted({*KINDS} - WITHOUT_LENGTH))
def test_a_file_that_is_cut_short(kind):
    file = sound(kind, 6)
    with pytest.raises(fl.FeedlineError, match=r"In .*field 'audio': the file.* is damaged"):
        decoded(file[: len(file) // 2])


@pytest.mark.parametrize("kind", ["flac", "flac.mkv", "ogg", "opus"])
def test_a_flipped_bit_where_there_are_checksums(kind):
    file = bytearray(sound(kind, 6))
    file[len(file) // 2] ^= 4
    with pytest.raises(fl.FeedlineError, match="is damaged"):
        decoded(bytes(file))


@pytest.mark.parametrize("kind", KINDS)
def test_random_damage(kind, monkeypatch, capfd):
    monkeypatch.setattr(opening, "_SHORT", 1)
    draw, indexes = random.Random(kind), FrameIndexes()
    for number in range(8):
        file = bytearray(sound(kind, 6))
        for _ in range(draw.choice([1, 4, 30])):
            at = draw.randrange(draw.choice([60, 1000, len(file)]))
            file[at : at + draw.randrange(3)] = draw.randbytes(draw.randrange(3))
        clip = Clip([as_handle(file)], offset=5.5 if number % 4 else None)
        with contextlib.suppress(SampleError):  # Any other error would stop a run.
            assert np.isfinite(render(clip, (), 8000, True, 0, indexes).values).all()
    indexes.close()
    assert "Traceback" not in capfd.readouterr().err


@pytest.mark.parametrize(
    ("file", "message"),
    [
        (b"", "is empty"),
        (b"some words", "is in no format"),
        (b"<!doctype html><html>Not found</html>", "starts with b'<!doctype"),
        (b"ffconcat version 1.0\nfile a.wav\n", "Playlists are never followed"),
        (b"fLaC", "is damaged"),
        (written(np.zeros(0)), "holds no samples|is damaged"),
        (written(np.array([0, np.nan]), subtype="FLOAT"), "not numbers"),
        (written(np.zeros(10), 1), "rate of 1 Hz"),
        (None, "not a path or URL"),
        ("pipe:cat a.wav", "data may not run"),
    ],
    ids=range(10),
)
def test_what_is_no_sound(file, message):
    with pytest.raises(fl.FeedlineError, match=message):
        decoded(file, rate=16000)
    lines = [{"audio": file}, {"audio": sound("wav")}]
    (batch,) = run(fl.source(lines).decode_audio("audio", rate=16000).batch(2), on_error="mask")
    assert batch["__valid__"].tolist() == [False, True]


def test_a_video_with_no_sound(shared_data):
    with pytest.raises(fl.FeedlineError, match="has no sound"):
        decoded(shared_data / "video" / "h265_video.mp4")


@pytest.mark.parametrize("kind", ["flac", "ogg", "mp3"])
def test_the_limit_is_on_what_is_decoded(kind, monkeypatch):
    monkeypatch.setattr(opening, "_SHORT", 1)
    monkeypatch.setenv("FEEDLINE_MAX_SOUND_SAMPLES", "20000")
    with pytest.raises(fl.FeedlineError, match="raise FEEDLINE_MAX_SOUND_SAMPLES"):
        decoded(sound(kind, 6))
    assert decoded(sound(kind, 6), fl.audio.RandomCrop(1)).shape == (16000,)
    with pytest.raises(fl.FeedlineError, match="48,000 samples"):
        decoded(sound(kind, 6), fl.audio.RandomCrop(1), rate=48000)


def test_a_header_that_promises_years_takes_no_memory(tmp_path):
    file = written(signal(0.1), format="FLAC")
    (path := tmp_path / "years.flac").write_bytes(file[:21] + b"\xff" * 5 + file[26:])
    output = capped(f"""
        import feedline as fl
        for ops in [], [fl.audio.RandomCrop(1)]:
            data = fl.source([{{"audio": {str(path)!r}}}]).decode_audio("audio", *ops)
            try:
                next(iter(fl.Loader(data, workers=0)))
            except fl.FeedlineError as error:
                print(error)
    """)
    assert "68,719,476,735 samples" in output
    assert "it has no valid frame at 0.10 s" in output


@pytest.mark.parametrize("size", [0, 2000])
def test_a_damaged_file_that_a_line_names_is_named(size, tmp_path):
    (tmp_path / "cut.wav").write_bytes(sound("wav")[:size])
    with pytest.raises(fl.FeedlineError, match=r"field 'audio' \(/.*/cut\.wav\): the file"):
        run(fl.source([{"audio": "cut.wav"}]).decode_audio("audio", root=tmp_path))

"""A damaged video is a bad sample, and one that asks too much is refused."""

import io
import random
import wave

import pytest

import feedline as fl
from support import capped, frozen, run
from videos import clips, encoded

KINDS = [
    ("h264", "mp4", "frag_keyframe+empty_moov"),
    ("h264", "matroska", ""),
    ("hevc", "mp4", ""),
    ("vp9", "webm", ""),
    ("av1", "mp4", ""),
    ("mpeg4", "avi", ""),
]


def outcome(data):
    try:
        return frozen(clips(data, frames=10, stride=4, clip="center"))
    except fl.FeedlineError as error:
        assert "field 'video'" in str(error)
        return None


@pytest.mark.parametrize(("codec", "container", "movflags"), KINDS)
def test_a_cut_is_a_bad_sample_and_any_damage_has_one_outcome(codec, container, movflags):
    data, draw = encoded(codec, container, size=(64, 64), movflags=movflags), random.Random(0)
    assert outcome(data)
    for eighth in (0, 1, 4, 6):
        assert not outcome(data[: len(data) * eighth // 8])
    outcomes = []
    for _ in range(4):
        at = draw.randrange(len(data) - 200)
        damaged = data[:at] + draw.randbytes(200) + data[at + 200 :]
        outcomes.append(outcome(damaged))
        assert outcome(damaged) == outcomes[-1]  # Now with its index, if it has one.
    assert None in outcomes


@pytest.mark.parametrize("codec", ["h264", "hevc"])
def test_a_hole_anywhere_in_the_frames_is_a_bad_sample(codec):
    data = encoded(codec, size=(64, 64))
    end = data.index(b"moov") - 700
    for at in range(end // 2, end, end // 20):
        assert not outcome(data[:at] + bytes(512) + data[at + 512 :])


def test_a_lost_cluster_is_noticed_and_a_browsers_recording_is_not_refused():
    data = encoded("vp9", "webm", count=400, size=(16, 16), deadline="realtime")
    cluster = b"\x1f\x43\xb6\x75"
    first, second, *rest = data.split(cluster)
    assert rest
    with pytest.raises(fl.FeedlineError, match="damaged at byte"):
        clips(first + cluster + second + bytes(4) + cluster.join(rest))

    def of_unknown_size(element):
        width = 9 - element[0].bit_length()
        return ((2 << 7 * width) - 1).to_bytes(width) + element[width:]

    head, name, segment = first.partition(b"\x18\x53\x80\x67")
    live = head + name + cluster.join(map(of_unknown_size, [segment, second, *rest]))
    assert outcome(live) == outcome(data)


def test_what_is_no_video_is_a_bad_sample_and_a_playlist_is_not_followed(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "a.mp4").write_bytes(encoded())
    with wave.open(sound := io.BytesIO(), "wb") as writer:
        writer.setparams((1, 2, 8000, 0, "NONE", ""))
        writer.writeframes(bytes(1600))
    bad = {
        sound.getvalue(): "holds no video",
        b"ffconcat version 1.0\nfile a.mp4\n": "Playlists are never followed",
        b"<html>Not found</html>": "starts with b'<html>",
        None: "holds None",
    }
    for value, message in bad.items():
        with pytest.raises(fl.FeedlineError, match=message):
            clips(value)
    data = fl.source([{"video": value} for value in ["a.mp4", *bad, "a.mp4"]])
    (batch,) = run(data.decode_video("video", frames=2).batch(6), on_error="replace")
    assert batch["video"].shape == (6, 2, 48, 64, 3)


@pytest.mark.parametrize(
    ("setting", "most"),
    [("VIDEO_FRAMES", 40), ("VIDEO_PIXELS", 48 * 64), ("PIXELS", 16 * 48 * 64)],
)
def test_limits_hold_though_the_index_is_there(setting, most, monkeypatch):
    monkeypatch.setenv(name := f"FEEDLINE_MAX_{setting}", str(most))
    assert clips(encoded())
    monkeypatch.setenv(name, str(most - 1))
    with pytest.raises(fl.FeedlineError, match=f"raise {name}"):
        clips(encoded())


def test_a_header_that_claims_huge_frames_costs_no_memory(tmp_path):
    data = encoded("vp8", "webm")
    sides = b"\x9d\x01\x2a"  # In each key frame, whatever the container says.
    (path := tmp_path / "huge.webm").write_bytes(
        data.replace(sides + b"\x40\0\x30\0", sides + b"\xff\x3f\xff\x3f")
    )
    code = f"""
        import feedline as fl
        try:
            list(fl.Loader(fl.source([{{"v": "{path}"}}]).decode_video("v"), workers=0))
        except fl.FeedlineError as error:
            print(error)
    """
    assert "field 'v'" in capped(code, memory=700 << 20)


def test_a_damaged_video_that_a_line_names_is_named_without_its_secrets(tmp_path, publish):
    (tmp_path / "cut.mp4").write_bytes(b"no video")
    url = f"{publish('http', tmp_path)}/cut.mp4?token=secret".replace("://", "://me:secret@")
    with pytest.raises(fl.FeedlineError, match=r"field 'video' \(http.*/cut\.mp4") as error:
        run(fl.source([{"video": url}]).decode_video("video"))
    assert "secret" not in str(error.value)

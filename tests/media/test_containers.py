"""A decoder's field becomes a file, and FFmpeg opens that file and nothing else."""

import dataclasses
import io
import socket
import wave

import av
import pytest

import feedline as fl
from feedline.core import nested
from feedline.core.errors import SampleError
from feedline.media.containers import open_container
from feedline.stages.read import OpenFile
from feedline.stages.stage import Stage
from sounds import decoded
from support import frozen
from videos import clips, encoded


@dataclasses.dataclass(frozen=True)
class Heads(Stage):
    reads_in_part = "clip"

    def apply(self, columns, keys, allocate):
        return nested.map_field(columns, "clip", lambda files: [file.read(4) for file in files])


def silence():
    with wave.open(file := io.BytesIO(), "wb") as writer:
        writer.setparams((1, 2, 8000, 0, "NONE", ""))
        writer.writeframes(bytes(1600))
    return file.getvalue()


def test_bytes_paths_and_hugging_faces_dicts_all_become_files(tmp_path):
    (tmp_path / "a.wav").write_bytes(data := silence())
    values = [data, "a.wav", tmp_path / "a.wav"]
    values += [{"bytes": data, "path": "gone.wav"}, {"bytes": None, "path": "a.wav"}]
    clips = fl.source([{"clip": clip} for clip in values])
    opened = clips._opened("heads", OpenFile, "clip", tmp_path)
    with fl.Loader(opened._transformed(Heads()), workers=0) as loader:
        assert [sample["clip"] for sample in loader] == [b"RIFF"] * 5


def test_a_playlist_is_refused_and_what_it_names_is_not_opened(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "a.wav").write_bytes(silence())
    with open_container(io.BytesIO(silence())) as container:
        assert container.streams.audio[0].rate == 8000
    with socket.create_server(("127.0.0.1", 0)) as server:
        url = f"http://127.0.0.1:{server.getsockname()[1]}/a.ts"
        hls = f"#EXTM3U\n#EXT-X-TARGETDURATION:1\n#EXTINF:1,\n{url}\n#EXT-X-ENDLIST\n"
        for playlist in (hls, "ffconcat version 1.0\nfile a.wav\n"):
            refused = pytest.raises(SampleError, match="Playlists are never followed")
            with refused, open_container(io.BytesIO(playlist.encode())):
                pass
        server.setblocking(False)
        with pytest.raises(BlockingIOError):
            server.accept()


@pytest.mark.parametrize(
    ("data", "advice"),
    [(b"\x89PNG\r\n\x1a\n", "PNG. Decode it with decode_image"), (b"<html>", "a web page")],
)
def test_a_file_of_another_kind_is_named(data, advice):
    with pytest.raises(SampleError, match=advice), open_container(io.BytesIO(data)):
        pass


def referring(movie, path):
    """A QuickTime reference movie: each track says that its bytes lie in the file at `path`."""
    name = str(path).replace("/", ":").lstrip(":").encode().ljust(len(str(path)) + 1 & ~1, b"\0")
    alias = bytes(130) + b"\0\1\0\1" + bytes(16) + b"\0\2" + len(name).to_bytes(2) + name
    alias = b"alis" + bytes(4) + alias + b"\xff\xff\0\0"

    def rewritten(boxes):
        while boxes:
            size, kind = int.from_bytes(boxes[:4]), boxes[4:8]
            body, boxes = boxes[8:size], boxes[size:]
            if kind in (b"moov", b"trak", b"mdia", b"minf", b"dinf"):
                body = b"".join(rewritten(body))
            elif kind == b"dref":
                body = body[:8] + (4 + len(alias)).to_bytes(4) + alias
            yield (8 + len(body)).to_bytes(4) + kind + body

    return b"".join(rewritten(movie))


def test_a_movie_that_refers_to_another_file_gets_nothing_from_it(tmp_path):
    (other := tmp_path / "other.mov").write_bytes(movie := encoded("h264", "mov", sound=True))
    (path := tmp_path / "reference.mov").write_bytes(referring(movie, other))
    with av.open(path, options={"enable_drefs": "1", "use_absolute_path": "1"}) as container:
        assert len(list(container.decode(video=0))) == 40  # FFmpeg can follow it.
    for decode in (clips, decoded):
        with pytest.raises(fl.FeedlineError, match=r"no frames|none of its sound"):
            decode(path)


def test_a_stream_that_begins_late_in_a_recording_is_passed_over():
    recording = encoded("h264", "flv", count=200, size=(16, 16), stamps=tuple(range(0, 6000, 30)))
    tag = b"\x08\0\0\3" + (390_000).to_bytes(3) + bytes(4) + b"\x32\0\0"  # One sample of sound.
    late = recording + tag + len(tag).to_bytes(4)
    assert frozen(clips(late, clip="uniform")) == frozen(clips(recording, clip="uniform"))

"""Every format, whole and in segments, against a plain decode by the libraries alone."""

import io
import random
import zipfile
from fractions import Fraction

import numpy as np
import pytest
import soxr

import feedline as fl
from feedline.audio import ffmpeg, opening
from servers import Proxy
from sounds import KINDS, LOSSLESS, decoded, muxed, plain_decode, signal, sound, written
from support import frozen, run, write_tar

SECONDS = 6


@pytest.fixture
def long_from_3_seconds(monkeypatch):
    """So that short files take the paths of long ones."""
    monkeypatch.setattr(opening, "_SHORT", 3_000_000)


def segments(file, spans, *ops, **options):
    lines = [{"audio": file, "at": offset, "for": duration} for offset, duration in spans]
    data = fl.source(lines).decode_audio("audio", *ops, offset="at", duration="for", **options)
    return [sample["audio"] for sample in run(data)]


def test_the_public_files(shared_data):
    videos = [
        shared_data / "video" / name for name in ("nasa_13013.mp4", "big_buck_bunny_small.mp4")
    ]
    for path in [*(shared_data / "audio").iterdir(), *videos]:
        (sample,) = run(fl.source([{"audio": path}]).decode_audio("audio", mono=False))
        expected, rate = plain_decode(path.suffix[1:], path.read_bytes())
        np.testing.assert_array_equal(sample["audio"], expected, strict=True)
        assert sample["audio_rate"] == rate
        np.testing.assert_allclose(decoded(path), expected.mean(axis=1), atol=1e-7)


@pytest.mark.parametrize("kind", KINDS)
def test_a_segment_is_a_slice_of_a_whole_decode(kind, long_from_3_seconds, monkeypatch):
    whole, rate = plain_decode(kind, file := sound(kind, SECONDS))
    np.testing.assert_array_equal(decoded(file, mono=False), whole, strict=True)
    monkeypatch.delattr(ffmpeg, "whole")
    spans = [(0, 0.5), (0.013, 1), (2.5, 0.25), (3.777, 1), (5.5, None), (4.321, None)]
    for (offset, duration), found in zip(spans, segments(file, spans), strict=True):
        expected = whole[round(offset * rate) :, 0][: duration and round(duration * rate)]
        # AAC's decoder makes up some noise, from a generator that it starts anew.
        np.testing.assert_allclose(found, expected, 0, 0 if kind in LOSSLESS else 0.01)


def copied(kind, format, lost=(), shift=0):
    """As `ffmpeg -c copy` leaves it: without the packets of some seconds, on a shifted clock."""
    import av

    source, file = av.open(io.BytesIO(sound(kind, SECONDS))), io.BytesIO()
    with source, av.open(file, "w", format) as out:
        stream = out.add_stream_from_template(source.streams.audio[0])
        for packet in source.demux(audio=0):
            if packet.size and int(packet.pts * packet.time_base) not in lost:
                packet.pts = packet.dts = packet.pts + round(shift / packet.time_base)
                packet.stream = stream
                out.mux(packet)
    return file.getvalue()


EDITED = {  # Each with about how many seconds it holds.
    "flac without its start": (lambda: copied("flac", "flac", [0]), 5),
    "vorbis that starts before its clock": (lambda: copied("ogg", "ogg", shift=-0.3), 5.7),
    "opus that starts after its clock": (lambda: copied("opus", "ogg", shift=0.3), 6),
    "m4a with lost frames": (lambda: copied("m4a", "mp4", [1]), 5),
    "mkv with lost frames": (lambda: copied("mkv", "matroska", [1]), 5),
    "joined transport streams": (lambda: sound("ts") + sound("ts", SECONDS), 8),
    "joined mp3s": (lambda: sound("mp3") + sound("mp3", SECONDS), 8),
    "joined mp3s with a closing tag": (lambda: quiet_mp3() + b"TAG" + bytes(125) + quiet_mp3(), 6),
}


def quiet_mp3():
    """Its first frame has the higher bit rate, so a duration that is guessed from it is wrong."""
    samples = signal(3) * (np.arange(48_000) > 30_000)[:, None]
    return muxed(samples, "mp3", "libmp3lame", 16000, options={"abr": "1"})


@pytest.mark.parametrize("name", EDITED)
def test_files_that_were_cut_or_joined_without_encoding(name, long_from_3_seconds):
    make, seconds = EDITED[name]
    (sample,) = run(fl.source([{"audio": (file := make())}]).decode_audio("audio"))
    whole, rate = sample["audio"], sample["audio_rate"]
    assert len(whole) / rate == pytest.approx(seconds, abs=0.25)
    spans = [(0.5, None), (3.5, None), (4.4, None)]
    for (offset, _), found in zip(spans, segments(file, spans), strict=True):
        np.testing.assert_allclose(found, whole[round(offset * rate) :], 0, 0.01)


def test_flac_files_that_were_joined_are_not_taken_for_the_first():
    with pytest.raises(fl.FeedlineError, match=r"goes on past the 2\.00 s"):
        decoded(sound("flac") * 2)


def noise_in_flac(seed, size, silent):
    """Its silence hides from the header how large a file of this length should be."""
    noise = np.random.default_rng(seed).normal(0, 0.1, size) * (np.arange(size) > silent * size)
    return written(noise, format="FLAC")


@pytest.mark.parametrize(
    ("sizes", "silent", "is_summed"),
    [
        ([90_000, 200_000], 0, False),
        ([90_000] * 7, 0, False),
        ([200_000] * 2, 0.6, False),
        ([30_000, 200_000], 0, True),
    ],
)
def test_a_segment_of_joined_flac_files_never_comes_from_a_later_one(sizes, silent, is_summed):
    parts = [noise_in_flac(seed, size, silent) for seed, size in enumerate(sizes)]
    whole, file = plain_decode("flac", parts[0])[0][:, 0], b"".join(parts)
    if is_summed:
        file = file[:22] + sum(sizes).to_bytes(4) + file[26:]
        with pytest.raises(fl.FeedlineError, match=r"no valid frame at 1\.88 s"):
            segments(file, [(8, 0.01)])
    starts = range(0, len(whole) - 200, 8000)
    found = segments(file, [(start / 16000, 0.01) for start in starts])
    np.testing.assert_array_equal(found, [whole[start : start + 160] for start in starts])


@pytest.mark.parametrize(
    "heard",
    [
        [(0, 0.03), (0, 1)],
        [(0.3, 0.33), (0, 0.9)],
        [(0, 0.9), (0.8, 0.83)],
        [(0, 0.4), (0.45, 0.95)],
        [(0, 0.2), (0, 0), (0.2, 0.9)],
    ],
    ids=str,
)
def test_nor_does_it_if_they_are_of_one_length_and_partly_silent(heard):
    """Between its start and stop each one has noise, and elsewhere a constant of its own."""
    time, draw = np.arange(size := 60 * 4096) / size, np.random.default_rng(0)
    parts = [
        np.where((start <= time) & (time < stop), draw.normal(0, 0.1 - n / 40, size), n / 8)
        for n, (start, stop) in enumerate(heard)
    ]
    parts = [written(part, format="FLAC") for part in parts]
    whole, starts = plain_decode("flac", parts[0])[0][:, 0], range(0, size - 200, 8000)
    found = segments(b"".join(parts), [(start / 16000, 0.01) for start in starts])
    np.testing.assert_array_equal(found, [whole[start : start + 160] for start in starts])


def test_nor_does_it_if_they_are_tagged(long_from_3_seconds):
    first, second = (noise_in_flac(seed, 100_000, 0) for seed in range(2))
    found = segments(b"ID3\3\0\0\0\0\0\x0a" + bytes(10) + first + second, [(4, 1), (5, 1)])
    np.testing.assert_array_equal(np.hstack(found), plain_decode("flac", first)[0][64000:96000, 0])


def test_a_damaged_flac_frame_spoils_no_segment_elsewhere():
    file = bytearray(noise_in_flac(0, 200_000, 0.1))
    whole = decoded(bytes(file))
    file[len(file) // 3] ^= 1
    np.testing.assert_array_equal(segments(bytes(file), [(10, 1)])[0], whole[160_000:176_000])


def test_vorbis_in_webm_is_counted_from_its_start(long_from_3_seconds):
    file = muxed(signal(4, 44100, 2), "webm", "vorbis", 44100, options={"strict": "-2"})
    (found,) = segments(file, [(3.1, 0.5)], mono=False)
    np.testing.assert_array_equal(found, plain_decode("webm", file)[0][136_710:158_760])


def test_an_mp3_with_no_header_has_its_true_length(long_from_3_seconds):
    samples = signal(SECONDS) * (np.arange(SECONDS * 16000) > 40_000)[:, None]
    file = muxed(samples, "mp3", "libmp3lame", 16000, options={"abr": "1"}, write_xing="0")
    whole = plain_decode("mp3", file)[0][:, 0]
    for tail in (b"", b"TAG" + bytes(125), b"LYRICSBEGIN some words LYRICS200"):
        np.testing.assert_array_equal(decoded(file + tail), whole)
        np.testing.assert_allclose(segments(file + tail, [(5, None)])[0], whole[80_000:], atol=1e-6)


@pytest.mark.parametrize(("old", "new"), [(44100, 16000), (48000, 16000), (8000, 22050)])
def test_a_resampled_segment_is_a_slice_of_the_resampled_whole(old, new):
    file = written(signal(3.0001, old, 2), old, "FLAC")
    expected = soxr.resample(plain_decode("flac", file)[0], old, new)
    np.testing.assert_array_equal(decoded(file, rate=new, mono=False), expected)
    spans = [(0, 1), (0.001, 0.2), (1.2345, 0.5), (2.5, None)]
    for (offset, _), found in zip(spans, segments(file, spans, rate=new, mono=False), strict=True):
        np.testing.assert_allclose(found, expected[round(offset * new) :][: len(found)], 0, 1e-5)


def varied(draw, channels):
    """With stretches that an encoder codes in each of its ways."""
    voice, noise = signal(0.6, 16000, channels), draw.uniform(-1, 1, (5000, channels))
    clicks = np.where(draw.random((5000, channels)) < 0.002, 0.99, voice[:5000] / 5000)
    one_side = voice * (np.arange(channels) % 2)
    parts = [voice, noise, np.zeros((9000, channels)), clicks, (voice * 64).round() / 64]
    return np.vstack([*parts, one_side, one_side[:, ::-1], voice[:77]]).astype(np.float32)


def flac_files():
    draw = np.random.default_rng(0)
    for channels, subtype in [(1, "PCM_S8"), (2, "PCM_16"), (2, "PCM_24"), (8, "PCM_16")]:
        for level in (0, 1):
            yield written(varied(draw, channels), 16000, "FLAC", subtype, compression_level=level)
    modes = ["left_side", "right_side", "mid_side", "indep"]
    for mode, size, order in zip(modes, (192, 1000, 4608, 200), (32, 1, 13, 5), strict=True):
        orders = {"min_prediction_order": str(order), "max_prediction_order": str(order)}
        options = {"ch_mode": mode, "frame_size": str(size), **orders}
        yield muxed(varied(draw, 2), "flac", "flac", 11025, options=options)


def test_the_kernel_decodes_flac_as_libflac_does():
    draw = random.Random(0)
    for file in flac_files():
        whole, rate = plain_decode("flac", file)
        np.testing.assert_array_equal(decoded(file, mono=False), whole)
        starts = [draw.randrange(len(whole) - 100) for _ in range(5)]
        found = segments(file, [(start / rate, 100 / rate) for start in starts], mono=False)
        np.testing.assert_array_equal(found, [whole[start : start + 100] for start in starts])


def test_files_as_programs_write_them_to_pipes_or_tag_them():
    flac, wav, whole = sound("flac"), sound("wav"), decoded(sound("wav"))
    cover = b"\x06" + (300_000).to_bytes(3) + bytes(300_000)
    for file in (
        flac[:22] + bytes(4) + flac[26:],  # No length.
        b"ID3\3\0\0\0\0\0\x0a" + bytes(10) + flac,
        flac[:42] + cover + flac[42:] + b"TAG" + bytes(125),
    ):
        np.testing.assert_array_equal(decoded(file), decoded(flac))
    for size in (b"\xff\xff\xff\xff", b"\0\xf0\xff\x7f", bytes(4)):
        np.testing.assert_array_equal(decoded(wav[:4] + size + wav[8:40] + size + wav[44:]), whole)


def test_ogg_files_that_were_joined_are_decoded_to_their_end():
    first, second = (written(signal(n), 16000, "OGG", "VORBIS") for n in (1, 2))
    assert len(decoded(first + second)) == pytest.approx(48000, abs=1024)


def test_every_place_gives_the_same_samples(tmp_path, nginx):
    import datasets

    (tmp_path / "a.flac").write_bytes(file := sound("flac"))
    write_tar(tmp_path / "clips.tar", {"a.audio": file})
    with zipfile.ZipFile(tmp_path / "clips.zip", "w") as archive:
        archive.writestr("a.flac", file)
        archive.writestr("b.flac", file, zipfile.ZIP_DEFLATED)
    table = datasets.Dataset.from_dict({"audio": [{"bytes": file, "path": "gone.flac"}]})
    table.cast_column("audio", datasets.Audio(decode=False)).to_parquet(tmp_path / "hub.parquet")
    url, named = nginx.publish(tmp_path), fl.source([{"audio": "a.flac"}])
    for data, root in [
        (named, tmp_path),
        (named, url),
        (named, url.replace(nginx.url, f"{nginx.url}/no-ranges")),
        (named, tmp_path / "clips.zip"),
        (fl.source([{"audio": "b.flac"}]), f"{url}/clips.zip"),
        (named.read("audio", tmp_path).cache(), None),
        (fl.source([{"audio": f"{url}/a.flac"}]), None),
        (fl.webdataset(f"{url}/clips.tar"), None),
        (fl.webdataset(tmp_path / "clips.tar", stream=True), None),
        (fl.parquet(tmp_path / "hub.parquet"), None),
    ]:
        (sample,) = run(data.decode_audio("audio", root=root))
        np.testing.assert_array_equal(sample["audio"], decoded(file))
    ((samples, label),) = run(fl.source([(file, 3)]).decode_audio(0))
    assert (frozen(samples), label) == (frozen(decoded(file)), 3)


def long_file(kind):
    """Ten minutes, made cheaply: by repeating samples, or packets."""
    import av

    if kind in ("wav", "flac"):
        return written(np.tile(signal(20), (30, 1)), format=kind, subtype="PCM_16")
    with av.open(io.BytesIO(sound(kind, SECONDS))) as short:
        packets = [bytes(p) for p in short.demux(audio=0) if p.size][2:-2]
        format = {"m4a": "mp4", "mkv": "matroska"}.get(kind, kind)
        with av.open(file := io.BytesIO(), "w", format) as out:
            stream = out.add_stream_from_template(old := short.streams.audio[0])
            size = old.codec_context.frame_size
            for number in range(600 * old.rate // size):
                packet = av.Packet(packets[number % len(packets)])
                packet.stream, packet.time_base = stream, Fraction(1, old.rate)
                packet.pts = packet.dts = number * size
                packet.duration, packet.is_keyframe = size, True
                out.mux(packet)
    return file.getvalue()


@pytest.mark.parametrize("kind", ["wav", "flac", "mp3", "m4a", "mkv"])
def test_a_segment_or_a_crop_of_a_long_recording_reads_only_its_part(kind, tmp_path, nginx):
    (path := tmp_path / "long").write_bytes(file := long_file(kind))
    with Proxy(nginx.url) as proxy:
        url = proxy.through(nginx.publish(path))
        first = segments(url, [(400, 2)])  # It may be indexed.
        assert (proxy.bytes < 0.1 * len(file)) == (kind not in ("mp3", "mkv"))
        proxy.reset()
        assert frozen(segments(url, [(400, 2)])) == frozen(first)
        assert proxy.bytes < 0.1 * len(file)
        assert len(proxy.requests) < 10
        shard = write_tar(tmp_path / "long.tar", {"long.audio": file})
        crops = fl.webdataset(proxy.through(nginx.publish(shard)))
        first = run(crops := crops.decode_audio("audio", fl.audio.RandomCrop(2)))
        proxy.reset()
        assert frozen(run(crops)) == frozen(first)
        assert proxy.bytes < 0.1 * len(file)


def test_a_batchs_remote_files_are_read_together(tmp_path, nginx):
    with Proxy(nginx.url, delay=0.05) as proxy:
        write_tar(path := tmp_path / "a.tar", {f"{n}.wav": sound("wav") for n in range(8)})
        run(fl.webdataset(proxy.through(nginx.publish(path))).decode_audio("wav").batch(8))
        assert proxy.most_at_once > 1


@pytest.mark.parametrize("kind", ["wav", "mp3"])
def test_a_fault_in_reading_is_no_bad_sample_and_leaves_no_index(kind, tmp_path, nginx, capfd):
    (path := tmp_path / "long").write_bytes(long_file(kind))
    with Proxy(nginx.url) as proxy:
        line = {"audio": proxy.through(nginx.publish(path)), "at": 500, "for": 1}
        data = fl.source([line]).decode_audio("audio", offset="at", duration="for")
        proxy.rule = lambda r: None if r.headers.get("range", "=0-").count("=0-") else 403
        with pytest.raises(fl.FeedlineError, match="403"):
            run(data, on_error="replace")
        proxy.rule = lambda request: None
        assert run(data)[0]["audio"].shape == (16000,)
    assert "Traceback" not in capfd.readouterr().err

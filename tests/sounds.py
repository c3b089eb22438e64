"""Sound files of every kind, made from one synthetic signal."""

import functools
import gzip
import io
import json

import numpy as np

import feedline as fl
from support import run

# For PyAV: the container, the codec and the rate.
BY_FFMPEG = {
    "mp3": ("mp3", "libmp3lame", 16000),
    "aac": ("adts", "aac", 16000),
    "m4a": ("mp4", "aac", 16000),
    "mp4": ("mp4", "aac", 22050),
    "mkv": ("matroska", "aac", 22050),
    "webm": ("webm", "libopus", 48000),
    "flac.mkv": ("matroska", "flac", 22050),
    "alac.m4a": ("mp4", "alac", 16000),
    "ts": ("mpegts", "mp2", 22050),
}
WITH_PICTURES = ("mp4", "mkv")
BY_SNDFILE = {
    "wav": ("WAV", "PCM_16"),
    "flac": ("FLAC", "PCM_16"),
    "sph": ("NIST", "ULAW"),
    "aiff": ("AIFF", "PCM_24"),
    "ogg": ("OGG", "VORBIS"),
    "opus": ("OGG", "OPUS"),
}
KINDS = [*BY_SNDFILE, *BY_FFMPEG]
LOSSLESS = ("wav", "flac", "sph", "aiff", "flac.mkv", "alac.m4a")


def signal(seconds, rate=16000, channels=1):
    """A wavering voice with overtones, over a little noise. No two stretches are alike."""
    time = np.arange(round(seconds * rate))[:, None] / rate
    phase = 2 * np.pi * (170 * time + 9 * np.sin(time * 1.9 + np.arange(channels) / 9))
    voice = sum(np.sin(n * phase) / n for n in (1, 2, 5)) * (0.15 + 0.1 * np.sin(time * 7))
    return (voice + np.random.default_rng(0).normal(0, 0.003, voice.shape)).astype(np.float32)


def written(samples, rate=16000, format="WAV", subtype="PCM_16", **options):
    import soundfile

    soundfile.write(file := io.BytesIO(), samples, rate, subtype, format=format, **options)
    return file.getvalue()


def muxed(samples, format, codec, rate, pictures=False, options=None, **container_options):
    import av

    layout = {1: "mono", 2: "stereo"}[samples.shape[1]]
    with av.open(file := io.BytesIO(), "w", format, container_options=container_options) as out:
        film = pictures and out.add_stream("mpeg4", 2, {"g": "4"}, width=16, height=16)
        sound = out.add_stream(codec, rate, options or {}, layout=layout)
        for start in range(0, len(samples), rate // 2):
            piece = samples[start : start + rate // 2].reshape(1, -1)
            frame = av.AudioFrame.from_ndarray(piece, "flt", layout)
            frame.rate, frame.pts = rate, start
            out.mux(sound.encode(frame))
            if film:
                out.mux(film.encode(av.VideoFrame.from_ndarray(np.zeros((16, 16, 3), np.uint8))))
        out.mux(sound.encode() + (film.encode() if film else []))
    return file.getvalue()


@functools.cache
def sound(kind, seconds=2):
    if kind in BY_SNDFILE:
        return written(signal(seconds), 16000, *BY_SNDFILE[kind])
    format, codec, rate = BY_FFMPEG[kind]
    quick = {"aac": {"aac_coder": "fast"}, "libopus": {"compression_level": "0"}}.get(codec)
    return muxed(signal(seconds, rate), format, codec, rate, kind in WITH_PICTURES, quick)


def plain_decode(kind, data):
    """(samples, channels) and the rate, from the start, by the library alone."""
    import av
    import soundfile

    if kind in BY_SNDFILE:
        return soundfile.read(io.BytesIO(data), dtype="float32", always_2d=True)
    with av.open(io.BytesIO(data)) as container:
        floats = av.AudioResampler("fltp")
        frames = [new for old in container.decode(audio=0) for new in floats.resample(old)]
    return np.hstack([frame.to_ndarray() for frame in frames]).T, frames[0].rate


def decoded(file, *ops, **options):
    """What `decode_audio` makes of one file."""
    return run(fl.source([{"audio": file}]).decode_audio("audio", *ops, **options))[0]["audio"]


def write_manifests(folder):
    """`recordings/a.flac`, with segments of it in NeMo's form and in Lhotse's."""
    (folder / "recordings").mkdir(exist_ok=True)
    (folder / "recordings" / "a.flac").write_bytes(sound("flac", 6))
    recording = {"id": "a", "sources": [{"type": "file", "channels": [0], "source": "a.flac"}]}
    with (
        open(folder / "speech.jsonl", "w") as nemo,
        gzip.open(folder / "cuts.jsonl.gz", "wt") as cuts,
    ):
        for number, text in enumerate(["one", "two", "three", "four"]):
            line = {"audio_filepath": "a.flac", "offset": number, "duration": 2.0, "text": text}
            print(json.dumps(line), file=nemo)
            cut = {
                "id": "a.flac",
                "start": number,
                "duration": 2.0,
                "channel": 0,
                "type": "MonoCut",
            }
            print(json.dumps({**cut, "recording": recording}), file=cuts)


def write_classes(folder, count):
    for number in range(count):
        (path := folder / ("cat", "dog", "owl")[number % 3] / f"{number:02}.wav").parent.mkdir(
            parents=True, exist_ok=True
        )
        path.write_bytes(written(signal(0.1 + number / 50)))

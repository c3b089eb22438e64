"""What `inspect` knows of sound: its files' headers, and the stages that suit them."""

import contextlib
import os
import re
from collections.abc import Mapping, Sequence
from numbers import Real
from typing import Any, NamedTuple

from feedline.audio import manifests
from feedline.audio.frame_indexes import FrameIndexes
from feedline.audio.ops import SPEECH_RATE
from feedline.audio.recording import TOLERANCE
from feedline.core.errors import FeedlineError, SampleError
from feedline.media.extras import importing
from feedline.sources.class_folders import SOUNDS
from feedline.stages.read import is_bytes_and_path
from feedline.storage.files import is_pipe, shown
from feedline.storage.handles import as_handle, open_versions
from feedline.storage.listing.folders import has_suffix
from feedline.tools import segments
from feedline.tools.videos import are_names, root_for, span

_SIGNATURE = re.compile(
    rb"(RIFF|RIFX|RF64)....WAVE|FORM....AIF[FC]|NIST_1A\n|OggS\0|fLaC[\0\x80]|ID3[\2-\4]|"
    rb"....ftypM4[AB] ",
    re.DOTALL,
)
# A frame of MP3 or AAC, and containers that may hold pictures instead. Tokens can begin so too.
_DOUBTFUL = re.compile(rb"\xff[\xe2-\xfd]|....ftyp|\x1a\x45\xdf\xa3", re.DOTALL)
_NAMED = (*SOUNDS.suffixes, ".webm")
_LONG, _CROP = 60, 10  # Seconds.
_FILES_TO_OPEN = 8


class Header(NamedTuple):
    rate: int
    channels: int
    seconds: float


class Clips(NamedTuple):
    """A field that holds sound or names it."""

    field: str
    root: str = ""
    rate: int = SPEECH_RATE
    longest: float = 0
    times: tuple[tuple[str, str], ...] = ()  # Arguments, for fields that it would not find.
    has_durations: bool = False
    is_found: bool = True  # Whether the first file is there.
    stages: tuple[str, ...] = ()  # What must come before `decode_audio`.

    @property
    def is_cropped(self) -> bool:
        return self.longest > _LONG

    def arguments(self) -> list[str]:
        """Those after the field, but for `root`."""
        crop = [f"fl.audio.RandomCrop({_CROP})"] * self.is_cropped
        return [*crop, f"rate={self.rate}", *(f'{name}="{field}"' for name, field in self.times)]


def header_of(value: Any) -> Header | None:
    """If it is the bytes of a sound file, a handle for one, or Hugging Face's dict of them."""
    file = as_handle(value["bytes"] if is_bytes_and_path(value) else value)
    if file is None or not (_SIGNATURE.match(head := file.read(12)) or _DOUBTFUL.match(head)):
        return None
    try:
        with importing("audio"), contextlib.closing(FrameIndexes()) as indexes:
            from feedline.audio.opening import open_recording

            with open_recording(file, indexes, is_whole=False) as sound:
                return Header(sound.rate, sound.channels, sound.length / sound.rate)
    except SampleError:
        return None
    finally:
        file.raise_fault()


def is_sound(head: bytes, path: str) -> bool:
    if is_pipe(path) or not (_SIGNATURE.match(head) or _DOUBTFUL.match(head)):
        return False
    return bool(_SIGNATURE.match(head)) or has_suffix(os.path.basename(path), _NAMED)


def described(headers: Sequence[Header]) -> str:
    """Such as `16000 Hz, 1..2 channels, 0.5..12.3 s`."""
    rates, channels, lengths = zip(*headers, strict=True)
    width = "mono" if max(channels) == 1 else f"{span(channels)} channels"
    listed = " or ".join(map(str, sorted(set(rates))))
    return f"{listed} Hz, {width}, {span([round(each, 1) for each in lengths])} s"


def of_files(paths: Sequence[str]) -> tuple[Clips, list[tuple[str, str]]]:
    """With rows that describe them, from the first files' headers."""
    paths = paths[:_FILES_TO_OPEN]
    headers = [header_of(file) for file, _, _ in open_versions(paths)]
    bad = [shown(path) for path, header in zip(paths, headers, strict=True) if not header]
    if not (good := [header for header in headers if header]):
        raise FeedlineError(f"{bad[0]} is damaged, or holds no sound. Copy it again.")
    title = "Sound" if len(paths) == 1 else f"The first {len(paths)}"
    return of_headers("audio", good), [(title, described(good)), *(("Damaged", p) for p in bad)]


def of_headers(field: str, headers: Sequence[Header]) -> Clips:
    return Clips(field, "", max(h.rate for h in headers), max(h.seconds for h in headers))


def in_samples(
    headers: Mapping[str, Sequence[Header]], samples: Sequence[Mapping[str, Any]], manifest: str
) -> list[Clips]:
    """The fields to decode. Beside sound that is sure, a file's name is more likely an id."""
    held = [of_headers(field, found) for field, found in headers.items() if found]
    known = [field for field in headers if _is_known(field, samples[0])]
    if held:
        return held
    named = [*filter(None, (_in_manifest(field, samples, manifest) for field in known or headers))]
    return [clips for clips in named if clips.is_found] or named[:1]


def _is_known(field: str, sample: Mapping[str, Any]) -> bool:
    return field == manifests.NEMO or manifests.is_lhotse(sample[field])


def _in_manifest(field: str, samples: Sequence[Mapping[str, Any]], manifest: str) -> Clips | None:
    """If the field names sound files, in any way that `decode_audio` takes."""
    try:
        names = [manifests.clip_in(sample, field).files[0] for sample in samples]
    except SampleError:
        return None
    is_known = _is_known(field, samples[0])
    if not (is_known or are_names(names, SOUNDS.suffixes)):
        return None
    root = root_for(names, manifest, ())
    clips = Clips(field, root or "", is_found=root is not None)
    if found := _segments(field, samples, names, root):
        return clips._replace(
            longest=found.longest,
            times=(("offset", found.start), ("duration", "duration")),
            has_durations=True,
            stages=tuple(found.stages()),
        )
    stated = [sample.get("duration") for sample in samples]
    seconds = [float(each) for each in stated if isinstance(each, Real)]
    # Other manifests may count in milliseconds, so their durations must fit the first file.
    has_durations = len(seconds) == len(samples) and (
        is_known or (root is not None and _fits(samples[0], names[0], root))
    )
    times = [name for name in ("offset", "duration") if any(name in each for each in samples)]
    named = times if has_durations and not is_known else []
    lacks_offsets = "offset" in named and any("offset" not in sample for sample in samples)
    return clips._replace(
        longest=max(seconds) if has_durations else 0,
        times=tuple((name, name) for name in named),
        has_durations=has_durations,
        stages=('.map(lambda line: {"offset": None, **line}, keeps="duration")',) * lacks_offsets,
    )


def _segments(
    field: str, samples: Sequence[Mapping[str, Any]], names: Sequence[Any], root: str | None
) -> segments.Segments | None:
    """Unless the times are in a form that `decode_audio` finds or checks by itself."""
    found, first = segments.columns_in(samples), samples[0]
    if not found or found[:2] == ("offset", "duration"):
        return None
    if manifests.is_lhotse(first[field]) or (field == manifests.NEMO and "duration" in first):
        return None
    lengths = [] if root is None else [_seconds_in(name, root) for name in names[:_FILES_TO_OPEN]]
    return segments.measured(found, samples, lengths)


def _fits(sample: Mapping[str, Any], name: Any, root: str) -> bool:
    if (seconds := _seconds_in(name, root)) is None:
        return False
    spare = seconds - sample["duration"]
    return bool(spare > -TOLERANCE and ("offset" in sample or spare < TOLERANCE))


def _seconds_in(name: Any, root: str) -> float | None:
    path = os.path.join(root, name) if isinstance(name, str) else "://"
    # Nobody has yet asked for requests to wherever the data says.
    if "://" in path or not os.path.isfile(path):
        return None
    header = header_of(open_versions([path])[0][0])
    return header.seconds if header else None

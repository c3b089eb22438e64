"""What a manifest's line says of its clip: NeMo's and Lhotse's, or one with fields of its own."""

from collections.abc import Mapping
from numbers import Integral, Real
from typing import Any, NamedTuple

from feedline.core import nested
from feedline.core.errors import SampleError

Field = str | int

NEMO = "audio_filepath"
# Of Lhotse's lines. They are used up, and their forms vary from line to line, so no batch has them.
APPLIED = ("channel", "channel_ids", "transforms")
_SOURCE_KINDS = ("file", "url")


class Clip(NamedTuple):
    files: list[Any]  # Their channels lie side by side.
    columns: tuple[int, ...] = ()  # The channels to keep. Only Lhotse's lines name them.
    rate: int | None = None  # If not the files' own.
    offset: float | None = None  # None for all of a file, whose length `duration` then states.
    duration: float | None = None


def is_lhotse(value: Any) -> bool:
    """Whether it is a recording's `sources`, or a cut's `recording`."""
    sources = value.get("sources") if isinstance(value, Mapping) else value
    return isinstance(sources, list) and all(
        isinstance(each, Mapping) and "source" in each for each in sources or [None]
    )


def offset_field(field: Field, named: Field | None) -> Field | None:
    """NeMo's need not be named."""
    return "offset" if named is None and field == NEMO else named


def clip_in(sample: Any, field: Field) -> Clip:
    """What the field itself names. Only Lhotse's lines give times in that way."""
    value = nested.field_of(sample, field)
    if is_lhotse(value) and isinstance(sample, Mapping):
        recording = value if isinstance(value, Mapping) else {**sample, "sources": value}
        return _from_lhotse(recording, sample if recording is value and "start" in sample else None)
    return Clip(value if isinstance(value, list) and value else [value])  # A file for each channel.


def clip_of(sample: Any, field: Field, offset: Field | None, duration: Field | None) -> Clip:
    """With the times in the fields that the user has named, or else in the usual ones."""
    clip, start = clip_in(sample, field), offset_field(field, offset)
    stray = sample.get("offset") if start is None and isinstance(sample, Mapping) else None
    if duration is not None:
        clip = clip._replace(duration=_seconds(sample, duration))
    elif not clip.columns and (start is not None or stray is not None):
        # Beside an offset it is seconds. By itself it may be in any unit.
        clip = clip._replace(duration=_seconds(sample, "duration", may_lack=True))
    if start is not None:
        # Only NeMo's may be left out. Of any other name, nothing would show that it is misspelt.
        is_nemos = start == offset_field(field, None)
        if not is_nemos and isinstance(sample, Mapping) and start not in sample:
            raise SampleError(
                f"there is no field {start!r}, which offset= names: the sample is "
                f"{nested.describe(sample)}. Name one that it has. If only the lines of whole "
                f"files lack it, put .map(lambda line: {{{start!r}: None, **line}}) before "
                "decode_audio."
            )
        return clip._replace(offset=_seconds(sample, start, may_lack=is_nemos))
    # A duration is checked against the file, which shows an offset that was missed.
    if stray is not None and clip.duration is None and _seconds(sample, "offset"):
        raise SampleError(
            f"it has an offset of {stray}, which would be ignored. Pass offset='offset' to "
            "decode_audio, or rename that field to get the whole file."
        )
    return clip


def _from_lhotse(recording: Mapping[str, Any], cut: Mapping[str, Any] | None) -> Clip:
    transforms = recording.get("transforms") or []
    for transform in transforms if isinstance(transforms, list) else [transforms]:
        if (name := transform.get("name") if isinstance(transform, Mapping) else "") != "Resample":
            raise SampleError(
                f"its recording has the transform {name!r:.40}, which only Lhotse applies. Use the "
                "manifest from before it was added. RandomSpeed does what perturb_speed does."
            )
    sources = recording["sources"]
    listed = [_channels(source.get("channels", 0)) for source in sources]
    chosen = cut.get("channel") if cut else recording.get("channel_ids")
    wanted = sorted({n for each in listed for n in each}) if chosen is None else _channels(chosen)
    files, held = [], []
    for source, channels in zip(sources, listed, strict=True):
        if set(channels) & set(wanted):
            files.append(_name(source))
            held += channels
    if not set(wanted) <= set(held):
        raise SampleError(f"no source of its recording has the channels {wanted}. Fix the line.")
    rate = recording.get("sampling_rate") if transforms else None
    return Clip(
        files,
        tuple(held.index(channel) for channel in wanted),
        rate if isinstance(rate, int) and rate > 0 else None,
        _seconds(cut, "start") if cut else None,
        _seconds(cut or recording, "duration", may_lack=True),
    )


def _name(source: Mapping[str, Any]) -> Any:
    if (kind := source.get("type", "file")) not in _SOURCE_KINDS:
        raise SampleError(
            f"its recording has a source of the type {kind!r:.20}, and Feedline reads only files "
            "and URLs: data may not run commands. Name the file itself."
        )
    return source["source"]


def _channels(value: Any) -> list[int]:
    channels = value if isinstance(value, list) else [value]
    if not (channels and all(isinstance(each, Integral) for each in channels)):
        raise SampleError(f"its channels are {value!r:.40}, and not numbers. Fix the line.")
    return channels


def _seconds(sample: Any, field: Field, *, may_lack: bool = False) -> float | None:
    if may_lack and (
        field not in sample if isinstance(sample, Mapping) else isinstance(field, str)
    ):
        return None
    value = nested.field_of(sample, field)
    value = value.item() if getattr(value, "ndim", None) == 0 else value
    if value is None:
        return None
    if isinstance(value, Real) and not isinstance(value, bool) and 0 <= value < 1e9:  # type: ignore[operator]
        return float(value)
    raise SampleError(f"field {field!r} holds {value!r:.40}, and not seconds. Make it a number.")

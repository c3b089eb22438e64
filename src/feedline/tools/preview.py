"""Shows what a pipeline gives: a picture of a batch with its labels, or readable rows."""

import itertools
import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
from PIL import Image

from feedline.core.errors import FeedlineError, UsageError
from feedline.core.nested import inside
from feedline.core.padding import VALID, given_axis
from feedline.core.text import counted
from feedline.dataset.dataset import Dataset
from feedline.image.boxes import in_pixels
from feedline.loader.loader import Loader
from feedline.stages.batch import Batch
from feedline.stages.decode_image import DecodeImage
from feedline.tools import rows_as_text, sheet, sound_pictures, videos
from feedline.tools.fields import Field, brief, fields_of
from feedline.tools.pipelines import load_pipeline
from feedline.tools.terminal import say, say_columns, unsigned

Sample = dict[str, Any]  # Flat: each value under its path.

_PICTURES, _ROWS = 32, 8
_TEXT_LENGTH, _NUMBERS, _CAPTIONS = 300, 16, 4


def run_preview(
    pipeline: str,
    output: str,
    count: int | None,
    step: int,
    epoch: int,
    seed: int,
    service: str | None,
    tokenizer: str | None = None,
) -> None:
    if Image.registered_extensions().get(os.path.splitext(output)[1].lower()) not in Image.SAVE:
        raise UsageError(
            f"--output {output} does not end in a picture's suffix. End it in .png or .jpg."
        )
    data = load_pipeline(pipeline)
    batch, decode = data._pipeline.batch, rows_as_text.decoder(data, tokenizer)
    # One batch is made sooner here than workers could start.
    place: dict[str, Any] = {"service": service} if service else {"workers": 0}
    with Loader(data, seed=seed, rank=0, world_size=1, **place) as loader:
        if (steps := loader._planned().steps) is not None and step >= steps:
            raise _nothing(pipeline, step, f"An epoch has {counted(steps, 'step')}. ")
        if batch:
            fields, samples = _in_batch(loader.batch_at(step, epoch))
        else:
            loader.set_epoch(epoch)
            fields, samples = _in_samples(
                itertools.islice(loader, step, step + (count or _PICTURES))
            )
    if not samples:
        raise _nothing(pipeline, step)
    what = "a batch of" if batch else "not batched; the next"
    say(f"Step {step} of epoch {epoch}, seed {seed}: {what} {counted(len(samples), 'sample')}")
    say_columns([(field.name, field.type, _range(field.values)) for field in fields], indent="  ")
    say()
    classes = [] if service else _classes(data)
    if cells := _cells(samples[: count or _PICTURES], classes, data):
        _save(sheet.draw(cells), output)
        say(f"Drew {len(cells)} of them in {output}")
        return
    shown = samples[: count or _ROWS]
    if all(rows_as_text.can_show(sample, decode) for sample in shown):
        rows_as_text.say_rows(shown, decode, batch.alignment.left if batch else ())
    else:
        _say_rows(shown, batch)
    if len(samples) > len(shown):
        say(f"and {len(samples) - len(shown):,} more, which a larger --count shows")


def _nothing(pipeline: str, step: int, cause: str = "") -> FeedlineError:
    if step:
        return UsageError(f"{pipeline} gives nothing at step {step}. {cause}Try an earlier --step.")
    return FeedlineError(f"{pipeline} gives nothing. Check its take, skip, filter and remainder.")


def _in_samples(values: Iterable[Any]) -> tuple[list[Field], list[Sample]]:
    samples = [dict(_leaves(value)) for value in values]
    return fields_of(samples), samples


def _in_batch(batch: Any) -> tuple[list[Field], list[Sample]]:
    """A `collate` may give a list: of the samples, or like torch's of the columns."""
    if isinstance(batch, list):
        if all(isinstance(item, Mapping | tuple) for item in batch):
            return _in_samples(batch)
        if len({(type(item), getattr(item, "ndim", 0)) for item in batch}) > 1:
            batch = tuple(batch)
    columns = dict(_leaves(batch))
    return [Field(name, [column]) for name, column in columns.items()], _split(columns)


def _leaves(value: Any, path: str = "") -> Iterator[tuple[str, Any]]:
    if isinstance(value, Mapping | tuple):
        names = getattr(value, "_fields", range(len(value)))
        pairs = value.items() if isinstance(value, Mapping) else zip(names, value, strict=True)
        for name, item in pairs:
            yield from _leaves(item, inside(path, name))
    else:
        yield path or "value", value


def _split(batch: Sample) -> list[Sample]:
    """A `collate` may add values that are not one for each sample. The samples leave them out."""
    lengths = {
        name: len(value)
        for name, value in batch.items()
        if isinstance(value, list) or (isinstance(value, np.ndarray) and value.ndim)
    }
    if not lengths:
        return [batch]
    size = max(lengths.values(), key=list(lengths.values()).count)
    columns = {name: batch[name] for name, length in lengths.items() if length == size}
    return [{name: column[row] for name, column in columns.items()} for row in range(size)]


def _range(values: Sequence[Any]) -> str:
    """A lone value, such as one that a function has added to a batch, is shown as it is."""
    if len(values) == 1 and isinstance(values[0], int | float | str | np.generic):
        return (
            _number(values[0]) if isinstance(values[0], float | np.floating) else brief(values[0])
        )
    arrays = [v.ravel() for v in values if isinstance(v, np.ndarray) and v.dtype.kind in "iuf"]
    if not any(array.size for array in arrays):
        return ""
    joined = np.concatenate(arrays)
    return f"{_number(joined.min())} to {_number(joined.max())}"


def _classes(data: Dataset) -> list[str]:
    return getattr(data, "classes", [])


def _box_formats(data: Dataset) -> dict[str, str]:
    stages = (stage for _, inner in data._pipeline.walk() for stage in inner.sample_transforms)
    decoders = (stage for stage in stages if isinstance(stage, DecodeImage))
    return {str(name): each.box_format or "xyxy" for each in decoders for name in each.boxes}


def _cells(samples: Sequence[Sample], classes: Sequence[str], data: Dataset) -> list[sheet.Cell]:
    """Empty, unless some field is a picture in every sample."""
    cells, boxes = [sheet.Cell([], [], []) for _ in samples], []
    box_formats, batch = _box_formats(data), data._pipeline.batch
    for name in dict.fromkeys(name for sample in samples for name in sample):
        values = [sample.get(name) for sample in samples]
        unpadded = [
            _unpadded(sample, name, batch) if name in sample else None for sample in samples
        ]
        if sounds := sound_pictures.pictures(name, unpadded, sound_pictures.decoders_of(data)):
            for cell, picture in zip(cells, sounds, strict=True):
                cell.pictures.append(picture)
            continue
        values = list(map(_as_one_mask, values)) if "mask" in name else values
        if strips := _film_strips(values):
            for cell, strip in zip(cells, strips, strict=True):
                cell.pictures.extend(strip)
            continue
        pixels = [found for value in values if (found := sheet.as_pixels(value)) is not None]
        if len(pixels) == len(values):
            is_mask = cells[0].pictures and all(_is_mask(each) for each in pixels)
            pictures = sheet.as_masks(pixels) if is_mask else sheet.as_photographs(pixels)
            for cell, picture in zip(cells, pictures, strict=True):
                cell.pictures.append(picture)
            continue
        for cell, value in zip(cells, values, strict=True):
            if "box" in name and isinstance(value, np.ndarray) and value.shape[-1:] == (4,):
                boxes.append((cell, value, box_formats.get(name, "xyxy")))
            elif name == VALID:
                cell.captions[:0] = [] if value else ["(padding)"]
            elif len(cell.captions) < _CAPTIONS:
                cell.captions.append(_caption(name, value, classes))
    if not cells[0].pictures:
        return []
    for cell, value, format in boxes:
        cell.boxes.append(in_pixels(value, cell.pictures[0].size[::-1], format))
    return cells


def _film_strips(values: Sequence[Any]) -> list[list[Image.Image]]:
    """Empty, unless each value is a stack of pictures."""
    strips = [[*map(sheet.as_pixels, videos.film_strip(value) or ())] or [None] for value in values]
    frames = [frame for strip in strips for frame in strip if frame is not None]
    if len(frames) < sum(map(len, strips)):
        return []
    pictures = iter(sheet.as_photographs(frames))
    return [list(itertools.islice(pictures, len(strip))) for strip in strips]


def _is_mask(pixels: np.ndarray) -> bool:
    return pixels.shape[2] == 1 and pixels.dtype.kind in "biu" and len(np.unique(pixels)) <= 64


def _as_one_mask(value: Any) -> Any:
    """A stack of objects' masks, with a number for each object."""
    is_stack = isinstance(value, np.ndarray) and value.ndim == 3 and value.shape[2] > 4
    if not (is_stack and value.dtype.kind in "biu" and value.max(initial=0) <= 1):
        return value
    return (value * (np.arange(len(value))[:, None, None] % 63 + 1)).max(0, initial=0)


def _caption(name: str, value: Any, classes: Sequence[str]) -> str:
    is_soft = name == "label" and isinstance(value, np.ndarray) and value.dtype.kind == "f"
    if is_soft and value.ndim == 1 and value.size > _NUMBERS and abs(value.sum() - 1) < 1e-3:
        likeliest = np.argsort(-value, kind="stable")[:2]
        return f"{name}: " + ", ".join(f"{value[n]:.0%} {n}" for n in likeliest)
    if name == "label" and isinstance(value, int | np.integer) and 0 <= value < len(classes):
        return f"{name}: {value} ({classes[int(value)]})"
    text = unsigned(value)[:_TEXT_LENGTH] if isinstance(value, str) else _readable(value)
    return text if name == "__key__" else f"{name}: {text}"


def _save(picture: Image.Image, output: str) -> None:
    try:
        picture.save(output)
    except (OSError, ValueError) as error:
        cause = getattr(error, "strerror", None) or error
        raise FeedlineError(f"Cannot write {output}: {cause}. Choose another --output.") from None


def _say_rows(samples: Sequence[Sample], batch: Batch | None) -> None:
    rows = [
        (str(number) if place == 0 else "", name, _readable(_unpadded(sample, name, batch)))
        for number, sample in enumerate(samples)
        for place, name in enumerate(sample)
    ]
    say_columns(rows)


def _unpadded(sample: Sample, name: str, batch: Batch | None) -> Any:
    value, length = sample[name], sample.get(f"{name}_length")
    if not (isinstance(length, np.integer) and isinstance(value, np.ndarray) and value.ndim):
        return value
    axis = (given_axis(batch.length_axis if batch else None, name) or 0) % value.ndim
    start = value.shape[axis] - length if batch and name in batch.alignment.left else 0
    return value[(slice(None),) * axis + (slice(start, start + length),)]


def _readable(value: Any) -> str:
    if isinstance(value, np.ndarray) and value.ndim == 1 and (text := _as_text(value)):
        return f"as text: {_readable(text)}"
    if isinstance(value := unsigned(value), str | bytes):
        more = f"... ({len(value):,} in all)" if len(value) > _TEXT_LENGTH else ""
        return f"{value[:_TEXT_LENGTH]!r}{more}"
    if isinstance(value, np.ndarray) and value.ndim:
        more = f" ... ({value.size:,} in all)" if value.size > _NUMBERS else ""
        return f"[{' '.join(map(_number, value.flat[:_NUMBERS]))}{more}]"
    return _number(value) if isinstance(value, float | np.generic) else brief(value)


def _as_text(values: np.ndarray) -> str | None:
    """The text, if the numbers are its bytes. A window may cut a character at either end."""
    if values.dtype.kind not in "iu" or values.size < 8 or values.min() < 0 or values.max() > 255:
        return None
    data = values.astype(np.uint8).tobytes().rstrip(b"\0")
    text = data.decode(errors="replace")
    is_text = "\ufffd" not in text[3:-1] and all(c >= " " or c in "\t\n\r" for c in text)
    # Wider types are usually ids or positions, which can fall among the letters by chance.
    return text if is_text and (values.dtype == np.uint8 or text.count(" ") > 1) else None


def _number(value: Any) -> str:
    return f"{value:.4g}" if isinstance(value, float | np.floating) else str(value)

"""Say what some files hold, and write a pipeline that reads them."""

import itertools
import os
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

import feedline
from feedline.core import stacking
from feedline.core.errors import FeedlineError, SampleError
from feedline.core.settings import scan_limit, size_text
from feedline.dataset.dataset import Dataset
from feedline.loader.loader import Loader
from feedline.pipeline.request import Part
from feedline.pipeline.source import Streaming
from feedline.sources.contents import HEAD_BYTES
from feedline.sources.records import RecordFiles
from feedline.sources.tokens import index_beside
from feedline.storage.files import for_files, is_pipe, is_remote, open_file, shown, stat
from feedline.storage.listing import listing
from feedline.tools import recognise, token_files, videos
from feedline.tools.choices import Choice, choose
from feedline.tools.fields import Field, brief, fields_of
from feedline.tools.terminal import counted, say, say_columns, shell_word

_SAMPLES = 64
_SAMPLE_BYTES = 64 << 20
_QUICK_SCAN_BYTES = 100_000_000
_WINDOW = 1024
_SHOWN_CLASSES = 5
_SMALL_SIDE = 96  # Images of one size, up to this, are used as they are.
_IMAGE_FIELDS = ("jpg", "jpeg", "png", "webp")


class _Census(NamedTuple):
    rows: list[tuple[str, str]]
    needs_stream: bool = False


def run_inspect(names: Sequence[str]) -> None:
    choice = choose(recognise.recognise(list(map(recognise.as_typed, names))))
    say(choice.found.kind.title, bold=True)
    if choice.found.kind is recognise.TOKENS:
        _describe_tokens(choice)
        return
    if choice.found.kind in (recognise.VIDEOS, recognise.VIDEO_FILES):
        _describe_videos(choice)
        return
    census = _census(choice)
    say_columns(census.rows, "  ")
    samples = _first_samples(choice)
    fields = fields_of(samples)
    say("", f"Fields, from the first {counted(len(samples), 'sample')}", bold=True)
    rows = [("name", "type", "first value")]
    for field in fields:
        share = "" if len(field.values) == len(samples) else f", in {len(field.values)} of them"
        rows.append((field.name, field.type + share, brief(field.values[0])))
    say_columns(rows, "  ")
    is_stream = census.needs_stream or _dataset(choice)._pipeline.streaming
    if choice.refusal:
        say("", f"A source would refuse this as it is named: {choice.refusal}")
    say("", f"A pipeline to start from ({'a stream' if is_stream else 'indexed'})", "", bold=True)
    say(*choice.found.reminder, *_program(choice, samples, fields, census.needs_stream))


def _describe_tokens(choice: Choice) -> None:
    found = choice.found
    paths = [path for path, _ in _dataset(choice)._pipeline.source_at(()).list_parts()]
    guesses = (token_files.guessed(recognise.head_of(path), path) for path in paths)
    options = next((each for each in guesses if each is not None), {})
    size = sum(file.size for file in for_files(stat, paths, paths))
    rows = [("Files", f"{len(paths):,} ({size_text(size)})"), ("First", shown(paths[0]))]
    rows += [(name, f"{value}, guessed from the first tokens") for name, value in options.items()]
    is_flat = not index_beside(paths[0], may_be_flat=True)
    if "eos" in options and size > min(_QUICK_SCAN_BYTES, scan_limit()):
        rows.append(("Documents", f"not counted: a scan would read {size_text(size)}"))
    else:
        dataset = _dataset(choice, **options)
        rows.append(
            ("Pieces" if is_flat and "eos" not in options else "Documents", f"{len(dataset):,}")
        )
        with Loader(dataset, workers=0, rank=0, world_size=1) as loader:
            first = loader.batch_at(0)["tokens"]
        rows.append(("The first", f"{counted(len(first), 'token')}, from {first[:8].tolist()}"))
    say_columns(rows, "  ")
    if choice.refusal:
        say("", f"A source would refuse this as it is named: {choice.refusal}")
    say("", "A pipeline to start from", "", bold=True)
    arguments = [_literal(found.shown_files), *(f"{n}={_literal(v)}" for n, v in options.items())]
    hint = "  # Pass eos= to cut it into documents." * (is_flat and "eos" not in options)
    stages = [".shuffle()", ".repeat()", f'.pack("tokens", {_WINDOW})', ".batch(8)"]
    say(*found.reminder, *_around([f"fl.tokens({', '.join(arguments)}){hint}", *stages]))


def _describe_videos(choice: Choice) -> None:
    """No sample is read, since that would be a whole video."""
    found, above = choice.found, []
    if isinstance(found.files, str) and found.kind is recognise.VIDEOS:
        files = listing.walk_files(listing.absolute(found.files), found.kind.suffixes)
        rows, paths = (
            _census(choice).rows,
            [file.path for file in itertools.islice(files, _SAMPLES)],
        )
        classes = f", classes={_literal(choice.classes)}" * bool(choice.classes)
        source = f"fl.video_folder({_literal(found.shown_files)}{classes})"
    else:
        paths = listing.FileNames.of(found.files).resolve(found.kind.suffixes)
        size = sum(file.size for file in for_files(stat, paths, paths))
        rows = [("Files", f"{len(paths):,} ({size_text(size)})")]
        names = _literal([shown(path).removeprefix(f"{os.getcwd()}/") for path in paths])
        if pattern := videos.as_glob(found.files, paths):
            above, names = (
                ["import glob", ""],
                f"sorted(glob.glob({_literal(pattern)}, recursive=True))",
            )
        source = f'fl.source([{{"video": name}} for name in {names}])'
    say_columns([*rows, *videos.rows_for(paths)], "  ")
    if choice.refusal:
        say("", f"A source would refuse this as it is named: {choice.refusal}")
    say("", "A pipeline to start from", "", bold=True)
    stages = [source, ".shuffle()", _decode_video("video"), ".batch(8)"]
    say(*found.reminder, *above, *_around(stages))


def _decode_video(field: str, root: str = "") -> str:
    more = f", root={_literal(root)}" * bool(root)
    return f".decode_video({_literal(field)}, fl.image.RandomResizedCrop(224), stride=4{more})"


def _dataset(choice: Choice, **options: Any) -> Dataset:
    found = choice.found
    if choice.classes:
        options["classes"] = choice.classes
    arguments = (_WINDOW,) if found.kind is recognise.ARRAYS else ()
    dataset: Dataset = getattr(feedline, found.kind.source)(found.files, *arguments, **options)
    return dataset


def _census(choice: Choice) -> _Census:
    found = choice.found
    dataset = _dataset(choice._replace(found=found._replace(files=choice.all_files or found.files)))
    if found.kind in (recognise.IMAGES, recognise.VIDEOS):
        count = ("Images" if found.kind is recognise.IMAGES else "Videos", f"{len(dataset):,}")
        if not (classes := getattr(dataset, "classes", None)):
            return _Census([count])
        listed = ", ".join(classes[:_SHOWN_CLASSES]) + ", ..." * (len(classes) > _SHOWN_CLASSES)
        return _Census([("Classes", f"{len(classes):,}: {listed}"), count])
    source = dataset._pipeline.source_at(())
    parts = [Part(os.fsencode(path), 0, note=note) for path, note in source.list_parts()]
    paths = [part.path for part in parts]
    rows = [("First", shown(paths[0])), ("Last", shown(paths[-1]))] * (len(paths) > 1)
    rows = rows or [("Path", shown(paths[0]))]
    if any(map(is_pipe, paths)):
        return _Census([*rows, ("Samples", "not counted: a pipe is read as a stream")])
    size = sum(file.size for file in for_files(stat, paths, paths))
    rows.insert(0, ("Files", f"{len(paths):,} ({size_text(size)})"))
    unread = (
        sum(for_files(source.scan_size, parts, paths)) if isinstance(source, RecordFiles) else 0
    )
    if unread <= min(_QUICK_SCAN_BYTES, scan_limit()):
        title = f"Windows of {_WINDOW}" if found.kind is recognise.ARRAYS else "Samples"
        return _Census([*rows, (title, f"{len(dataset):,}")])
    names = [found.shown_files] if isinstance(found.shown_files, str) else found.shown_files
    words = ["--"] * names[0].startswith("-") + list(map(shell_word, names))
    rows.append(("Samples", f"not counted: a scan would read {size_text(unread)}"))
    rows.append(("", f"To scan them once: feedline index {' '.join(words)}"))
    assert found.kind.format
    with open_file(paths[0]) as first:
        is_costly = is_remote(paths[0]) or found.kind.format.compression(first.read(HEAD_BYTES))
    return _Census(rows, bool(is_costly) and unread > scan_limit())


def _first_samples(choice: Choice) -> list[dict[str, Any]]:
    if choice.found.kind is recognise.IMAGES:
        dataset = _dataset(choice)
    else:
        stride = {"stride": _WINDOW} if choice.found.kind is recognise.ARRAYS else {}
        dataset = _dataset(choice, stream=Streaming(open_files=4, block_size=8), **stride)
    samples, size = [], 0
    with Loader(dataset, workers=0, rank=0, world_size=1) as loader:
        for sample in itertools.islice(loader, _SAMPLES):
            samples.append(sample)
            size += sum(len(value) for value in sample.values() if isinstance(value, bytes))
            if size > _SAMPLE_BYTES:
                break
    if not samples:
        raise FeedlineError("There are no samples in these files. Check the path.")
    return samples


def _program(choice: Choice, samples: list[Any], fields: list[Field], stream: bool) -> list[str]:
    found = choice.found
    arguments = [_literal(found.shown_files)] + [str(_WINDOW)] * (found.kind is recognise.ARRAYS)
    if found.kind is recognise.WEBDATASET and (chosen := _with_one_image(samples, fields)):
        arguments.append(f"fields={_literal(chosen)}")
        samples = [
            {
                name: next(s[f] for f in choices.split(";") if f in s)
                for name, choices in chosen.items()
            }
            for s in samples
        ]
        fields = fields_of(samples)
    arguments += [f"classes={_literal(choice.classes)}"] * bool(choice.classes)
    arguments += ["stream=True"] * stream
    stages = [f"fl.{found.kind.source}({', '.join(arguments)})", ".shuffle()"]
    pictures = [field for field in fields if field.pictures and len(field.values) == len(samples)]
    for field in pictures:
        sizes = {(width, height) for _, width, height in field.pictures}
        is_small = len(sizes) == 1 and max(sizes.pop()) <= _SMALL_SIDE
        ops = "" if is_small else ", fl.image.RandomResizedCrop(224)"
        stages.append(f".decode_image({_literal(field.name)}{ops})")
    manifest = found.shown_files if isinstance(found.shown_files, str) else found.shown_files[0]
    for field in (field for field in fields if len(field.values) == len(samples)):
        if (
            root := "" if field.video_headers else videos.root_for(field.values, manifest)
        ) is not None:
            stages.append(_decode_video(field.name, root))
            samples = [{**sample, field.name: 0} for sample in samples]  # Clips can be stacked.
    batch = ".batch(32)"
    if not _can_be_stacked(samples):
        batch = ".batch(32, collate=list)  # The samples differ in their fields or shapes."
    return _around([*stages, batch])


def _around(stages: list[str]) -> list[str]:
    return [
        *("import feedline as fl", "", "data = ("),
        *(f"    {stage}" for stage in stages),
        *(")", "with fl.Loader(data) as loader:", "    batch = next(iter(loader))"),
    ]


def _with_one_image(samples: list[Any], fields: list[Field]) -> dict[str, str] | None:
    """For shards in which the image has one of several extensions, a `fields=` that joins them."""
    images = [f.name for f in fields if f.name in _IMAGE_FIELDS and len(f.values) < len(samples)]
    if not all(any(name in sample for name in images) for sample in samples):
        return None
    everywhere = {f.name: f.name for f in fields if len(f.values) == len(samples)}
    if "image" in everywhere or ";" in "".join(everywhere):  # `fields=` could not name them all.
        return None
    return {**everywhere, "image": ";".join(images)}


def _can_be_stacked(samples: list[Any]) -> bool:
    try:
        # In pairs as well, since one None in a batch lets any values be gathered in a list.
        for group in [samples, *([samples[0], other] for other in samples[1:])]:
            stacking.stack(group, np.empty)
    except SampleError:
        return False
    return True


def _literal(value: Any) -> str:
    """Python's own, with the quotes that its formatters use."""
    text = repr(value)
    return text if '"' in text or "\\" in text else text.replace("'", '"')

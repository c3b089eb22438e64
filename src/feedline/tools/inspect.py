"""Say what some files hold, and write a pipeline that reads them."""

import itertools
import os
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

import feedline
from feedline.audio.manifests import APPLIED
from feedline.core import stacking
from feedline.core.errors import FeedlineError, SampleError
from feedline.core.settings import scan_limit, size_text
from feedline.core.text import counted
from feedline.dataset.dataset import Dataset
from feedline.loader.loader import Loader
from feedline.pipeline.request import Part
from feedline.pipeline.source import Streaming
from feedline.sources.contents import HEAD_BYTES
from feedline.sources.records import RecordFiles
from feedline.sources.tokens import index_beside
from feedline.storage.files import for_files, is_pipe, is_remote, open_file, shown, stat
from feedline.storage.listing import listing
from feedline.tools import first_rows, layouts, recognise, segments, sounds, token_files, videos
from feedline.tools.choices import Choice, Named, choose
from feedline.tools.fields import Field, brief, fields_of
from feedline.tools.terminal import say, say_columns, shell_word

_QUICK_SCAN_BYTES = 100_000_000
_WINDOW = 1024
_SHOWN_CLASSES = 5
_SMALL_SIDE = 96  # Images of one size, up to this, are used as they are.
_WITHOUT_IMAGES = ["image_id", "file_name"]
_IMAGE_FIELDS = ("jpg", "jpeg", "png", "webp")
_TEXT_FIELDS = ("text", "content")
_CLIP_FIELDS = {
    **dict.fromkeys([recognise.VIDEOS, recognise.VIDEO_FILES], "video"),
    **dict.fromkeys([recognise.SOUNDS, recognise.SOUND_FILES], "audio"),
}


class _Census(NamedTuple):
    rows: list[tuple[str, str]]
    needs_stream: bool = False


def run_inspect(names: Sequence[str]) -> None:
    choice = _chosen(list(map(recognise.as_typed, names)))
    say(choice.found.kind.title, bold=True)
    if choice.found.kind is recognise.TOKENS:
        _describe_tokens(choice)
        return
    if choice.found.kind in _CLIP_FIELDS:
        _describe_clips(choice)
        return
    if choice.found.kind is recognise.CSV and not choice.rows:
        first, options = first_rows.of_csv(_paths(choice))
        choice = choice._replace(rows=first, options=options)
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


def _chosen(names: list[str]) -> Choice:
    by_layout = layouts.laid_out(names[0]) if len(names) == 1 else None
    return by_layout or choose(layouts.alike(recognise.recognise(names)))


def _paths(choice: Choice) -> list[str]:
    return [path for path, _ in _dataset(choice)._pipeline.source_at(()).list_parts()]


def _describe_tokens(choice: Choice) -> None:
    found = choice.found
    paths = _paths(choice)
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


def _describe_clips(choice: Choice) -> None:
    """No sample is read, since that would be a whole video or recording."""
    found, field, above = choice.found, _CLIP_FIELDS[choice.found.kind], []
    if isinstance(found.files, str) and found.kind in recognise.BY_CLASS:
        files = listing.walk_files(listing.absolute(found.files), found.kind.suffixes)
        rows, paths = (
            _census(choice).rows,
            [file.path for file in itertools.islice(files, first_rows.SAMPLES)],
        )
        classes = f", classes={_literal(choice.classes)}" * bool(choice.classes)
        source = f"fl.{found.kind.source}({_literal(found.shown_files)}{classes})"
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
        source = f'fl.source([{{"{field}": name}} for name in {names}])'
    if field == "video":
        headers, stages = videos.rows_for(paths), [_decode_video(field), ".batch(8)"]
    else:
        clips, headers = sounds.of_files(paths)
        stages = [_decode_audio(clips), _batch_of_sound([clips])]
    say_columns([*rows, *headers], "  ")
    if choice.refusal:
        say("", f"A source would refuse this as it is named: {choice.refusal}")
    say("", "A pipeline to start from", "", bold=True)
    say(*found.reminder, *above, *_around([source, ".shuffle()", *stages]))


def _decode_video(field: str, root: str = "") -> str:
    more = f", root={_literal(root)}" * bool(root)
    return f".decode_video({_literal(field)}, fl.image.RandomResizedCrop(224), stride=4{more})"


def _decode_audio(clips: sounds.Clips) -> str:
    root = [f"root={_literal(clips.root)}"] * bool(clips.root)
    hint = "  # Its files were not found. Pass their folder as root=." * (not clips.is_found)
    return f".decode_audio({', '.join([_literal(clips.field), *clips.arguments(), *root])}){hint}"


def _batch_of_sound(sound: list[sounds.Clips]) -> str:
    if not (pad := {clips.field: 0.0 for clips in sound if not clips.is_cropped}):
        return ".batch(32)"
    if any(clips.has_durations for clips in sound):
        return f'.bucket("duration", max_total=200, max_size=64, pad={_literal(pad)})'
    return f".batch(32, pad={_literal(pad)})"


def _dataset(choice: Choice, **options: Any) -> Dataset:
    found = choice.found
    if choice.classes:
        options["classes"] = choice.classes
    options |= choice.options
    if found.kind is recognise.COCO and not choice.named:
        options["fields"] = _WITHOUT_IMAGES
    source = getattr(feedline, found.kind.source)
    dataset: Dataset = source(found.files, *_second_argument(choice), **options)
    return dataset


def _second_argument(choice: Choice) -> list[Any]:
    if choice.found.kind is recognise.COCO:
        return [choice.named.root if choice.named else "."]
    return [_WINDOW] * (choice.found.kind is recognise.ARRAYS)


def _census(choice: Choice) -> _Census:
    found = choice.found
    dataset = _dataset(choice._replace(found=found._replace(files=choice.all_files or found.files)))
    more = [("Images in", shown(choice.named.root))] if choice.named else []
    if classes := [*filter(None, getattr(dataset, "classes", ()))]:
        listed = ", ".join(classes[:_SHOWN_CLASSES]) + ", ..." * (len(classes) > _SHOWN_CLASSES)
        more.append(("Classes", f"{len(classes):,}: {listed}"))
    if found.kind in (*recognise.BY_CLASS, recognise.FLAT_IMAGES):
        return _Census([*more, (recognise.BY_CLASS.get(found.kind, "Images"), f"{len(dataset):,}")])
    source = dataset._pipeline.source_at(())
    parts = [Part(os.fsencode(path), 0, note=note) for path, note in source.list_parts()]
    paths = [part.path for part in parts]
    rows = [("First", shown(paths[0])), ("Last", shown(paths[-1]))] * (len(paths) > 1)
    rows = rows or [("Path", shown(paths[0]))]
    if any(map(is_pipe, paths)):
        return _Census([*rows, ("Samples", "not counted: a pipe is read as a stream")])
    size = sum(file.size for file in for_files(stat, paths, paths))
    rows.insert(0, ("Files", f"{len(paths):,} ({size_text(size)})"))
    rows += more
    unread = 0
    if isinstance(source, RecordFiles):
        unread = sum(for_files(source.scan_size, parts, paths))
    elif found.kind is recognise.CSV and size > first_rows.WHOLE_CSV_BYTES:
        return _Census([*rows, ("Samples", f"not counted: a scan would read {size_text(size)}")])
    elif found.kind is recognise.ARROW and is_remote(paths[0]) and size > _QUICK_SCAN_BYTES:
        rows.append(("Samples", f"not counted: that would download {size_text(size)}"))
        return _Census(rows, size > scan_limit())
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
    kind = choice.found.kind
    if choice.rows and kind is not recognise.COCO:  # Of which only the names have been read.
        dataset = feedline.source(choice.rows)
    elif kind.source == recognise.IMAGES.source:
        dataset = _dataset(choice)
    else:
        stride = {"stride": _WINDOW} if kind is recognise.ARRAYS else {}
        dataset = _dataset(choice, stream=Streaming(open_files=4, block_size=8), **stride)
    if (named := choice.named) and kind is not recognise.COCO:
        dataset = dataset.map(
            lambda row: {**row, named.field: f"{row[named.column]}{named.suffix}"}
        )
        dataset = dataset.read(named.field, named.root)
    if not (samples := first_rows.of(dataset)):
        raise FeedlineError("There are no samples in these files. Check the path.")
    return samples


def _reading(named: Named) -> list[str]:
    """The stages that fetch the images which a table names."""
    field, column, suffix = map(_literal, (named.field, named.column, named.suffix))
    naming = f".map(lambda row: {{**row, {field}: str(row[{column}]) + {suffix}}})"
    return [*[naming] * bool(named.suffix), f".read({field}, root={_literal(shown(named.root))})"]


def _program(choice: Choice, samples: list[Any], fields: list[Field], stream: bool) -> list[str]:
    found = choice.found
    arguments = [_literal(found.shown_files)]
    arguments += [_literal(shown(a) if isinstance(a, str) else a) for a in _second_argument(choice)]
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
    is_coco, hint = found.kind is recognise.COCO, ""
    arguments += ["quotes=False"] * ("quotes" in choice.options)
    if texts := choice.options.get("types"):
        arguments.append(f"types={{{', '.join(f'{_literal(n)}: str' for n in texts)}}}")
        hint = "  # For numbers, state float, and perhaps decimal=."
    if is_coco and not choice.named:
        arguments.append(f"fields={_literal(_WITHOUT_IMAGES)}")
        hint = "  # Its images were not found. Name their folder, and drop fields=."
    stages = [f"fl.{found.kind.source}({', '.join(arguments)}){hint}", ".shuffle()"]
    stages += _reading(choice.named) if choice.named and not is_coco else []
    pictures = [field for field in fields if field.pictures and len(field.values) == len(samples)]
    for field in pictures:
        sizes = {(width, height) for _, width, height in field.pictures}
        is_small = len(sizes) == 1 and max(sizes.pop()) <= _SMALL_SIDE
        ops = "" if is_small else ", fl.image.RandomResizedCrop(224)"
        if is_coco and "boxes" in samples[0]:
            ops = ', fl.image.RandomFlip(), boxes=["boxes"]'
        stages.append(f".decode_image({_literal(field.name)}{ops})")
    manifest = found.shown_files if isinstance(found.shown_files, str) else found.shown_files[0]
    everywhere = [field for field in fields if len(field.values) == len(samples)]
    sound = sounds.in_samples({f.name: f.sound_headers for f in everywhere}, samples, manifest)
    stages += dict.fromkeys(stage for clips in sound for stage in clips.stages)
    stages += map(_decode_audio, sound)
    for clips in sound:  # These fields no longer keep the samples from being stacked.
        alike = dict.fromkeys([clips.field, "offset", *APPLIED], 0)
        samples = [{**sample, **alike} for sample in samples]
    for field in everywhere:
        if (
            root := "" if field.video_headers else videos.root_for(field.values, manifest)
        ) is not None:
            if not field.video_headers and (times := segments.columns_in(samples)):
                stages.append(
                    f'# A clip comes from anywhere in its file, whatever "{times.start}" says. If '
                    "that is a time in the file, cut the videos first."
                )
            stages.append(_decode_video(field.name, root))
            samples = [{**sample, field.name: 0} for sample in samples]  # Clips can be stacked.
    batch = _batch_of_sound(sound)
    if is_coco or not _can_be_stacked(samples):
        batch = ".batch(32, collate=list)  # The samples differ in their fields or shapes."
    if not any(stage.startswith(".decode_") for stage in stages):
        stages += _tokenizing(everywhere)
    return _around([*stages, batch])


def _tokenizing(fields: list[Field]) -> list[str]:
    """For the field with the most text, as comments, since the files do not name a tokenizer."""
    texts = [field for field in fields if all(isinstance(value, str) for value in field.values)]
    texts = [f for f in texts if f.name in _TEXT_FIELDS or any(v.count(" ") > 9 for v in f.values)]
    if not texts:
        return []
    name = _literal(max(texts, key=lambda field: sum(map(len, field.values))).name)
    return [
        "# For a language model, add its tokenizer here:",
        f'# .tokenize(tokenizer, {name}).repeat().pack("tokens", {_WINDOW})',
    ]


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

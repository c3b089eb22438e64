"""Scan files ahead: into this host's cache, and into one file that every host can use."""

import contextlib
import shutil
import tempfile
import time
import zlib
from collections.abc import Sequence
from typing import BinaryIO

import feedline
from feedline.core.errors import FeedlineError, UsageError, one_of
from feedline.core.progress import with_progress
from feedline.core.settings import cache_folder, size_text
from feedline.core.text import counted
from feedline.formats import index_file
from feedline.formats.webdataset import DottedShards
from feedline.loader.ranks import Ranks
from feedline.loader.runner import Runner
from feedline.pipeline.kinds import pipeline_of
from feedline.pipeline.request import Part
from feedline.planning import manifest
from feedline.sources.contents import read_head
from feedline.sources.records import RecordFiles
from feedline.sources.scans import Index, glance
from feedline.sources.side_files import relative_names
from feedline.sources.sidecars import stat_if_there
from feedline.sources.versions import scanned_as, with_known_files
from feedline.storage import disk
from feedline.storage.cache import tables
from feedline.storage.files import for_files, shown, write_file
from feedline.storage.listing import listing
from feedline.storage.listing.listing import FileNames
from feedline.tools import cache, layouts, recognise, seek_tables
from feedline.tools.recognise import Found
from feedline.tools.terminal import say

FORMATS = {
    kind.format.name: kind
    for kind in (
        *(recognise.WEBDATASET, recognise.TFRECORD, recognise.JSONL, recognise.TEXT),
        recognise.WEBDATASET._replace(format=DottedShards()),
    )
    if kind.format
}
_FILES_AT_ONCE = 64


def run_index(
    names: Sequence[str],
    output: str | None,
    format: str | None,
    workers: int | None,
    with_seek_tables: bool,
) -> None:
    names = list(map(recognise.as_typed, names))
    if FileNames.of(names).has_pipe:
        raise UsageError("A pipe is always read as a stream, so it has no index. Name files.")
    if output is not None:
        _check_output(output)
    if format is not None:
        one_of("--format", format, tuple(FORMATS))
    laid_out = layouts.laid_out(names[0]) if len(names) == 1 and not format else None
    if laid_out and laid_out.found.kind is not recognise.JSONL:
        given = laid_out.found
    else:
        given = recognise.recognise(names) if format is None else _as_given(names, format)
    kind = given.kind
    if output and not kind.format:
        raise UsageError(f"fl.{kind.source} takes no index. Drop --output.")
    if with_seek_tables:
        seek_tables.check(given)
    has_cache = cache.is_usable()
    if not has_cache and (with_seek_tables or (kind.format and not output)):
        raise _not_kept(with_seek_tables)
    if kind.format:
        # With no cache, what a worker scanned would be lost with it.
        _index(given, output, workers if has_cache else 0)
    elif kind in (recognise.CSV, recognise.COCO, recognise.ARROW, recognise.RECORDS):
        _index_in_cache(given, workers, has_cache)
    elif not with_seek_tables:
        say(f"{kind.title}: fl.{kind.source} needs no scan, so there is nothing to do.")
    if with_seek_tables:
        options = {"key_ends": "last_dot"} if isinstance(kind.format, DottedShards) else {}
        seek_tables.make_seek_tables(given, workers, **options)


def _index_in_cache(given: Found, workers: int | None, has_cache: bool) -> None:
    """For a source that takes no `index=`."""
    if not has_cache:
        raise _not_kept(True)
    kind, files = given
    pipeline = getattr(feedline, kind.source)(files, *["."] * (kind is recognise.COCO))._pipeline
    with contextlib.closing(Runner(pipeline, workers)) as runner:
        found = manifest.scan(pipeline, runner.workers(Ranks(0, 1)), None)
    say(
        f"Indexed {counted(found.length, 'sample')} in {counted(len(found.parts), 'file')}",
        bold=True,
    )
    say(f"Loaders on this host find the result in {cache_folder()}.")


def _index(given: Found, output: str | None, workers: int | None) -> None:
    kind, files = given
    assert kind.format is not None
    began = time.monotonic()
    source = RecordFiles(FileNames.of(files), kind.format, thorough=True)
    runner = Runner(pipeline_of(source), workers)
    with contextlib.closing(runner):
        found = manifest.scan(pipeline_of(source), runner.workers(Ranks(0, 1)), None)
    if not output and any(for_files(source.scan_size, found.parts, [p.path for p in found.parts])):
        raise _not_kept()
    written = _write(source, found.parts, listing.absolute(output)) if output else 0
    size = size_text(sum(scanned_as(part).size for part in found.parts))
    say(
        f"Indexed {counted(found.length, 'sample')} in {counted(len(found.parts), 'file')} "
        f"({kind.format.name}, {size}) in {time.monotonic() - began:.1f} s",
        bold=True,
    )
    if not output:
        say(f"Loaders on this host find the result in {cache_folder()}.")
        return say("To share it with other hosts, add --output PATH_OR_URL.")
    is_dotted = isinstance(kind.format, DottedShards)
    options = f"index={shown(output)!r}" + (", key_ends='last_dot'" if is_dotted else "")
    say(f"Wrote {shown(output)} ({size_text(written)}). On any host, start with no scan:")
    call = f"fl.{kind.source}({given.shown_files!r}, {options})"
    return say("", *(f"    {line}" for line in [*given.reminder, call]), "")


def _not_kept(needs_cache: bool = False) -> FeedlineError:
    return FeedlineError(
        f"The cache {cache_folder()} cannot keep the result. {cache.advice()}."
        + ("" if needs_cache else " Or pass --output, to write the index to a file.")
    )


def _as_given(names: Sequence[str], format: str) -> Found:
    return Found(FORMATS[format], names[0] if len(names) == 1 else list(names))


def _check_output(output: str) -> None:
    old = stat_if_there(listing.absolute(output))
    if old and old.size and not read_head(old).startswith(index_file.MAGIC):
        raise UsageError(
            f"--output {shown(output)} exists and is not an index, so it is not replaced. Name "
            "another file."
        )


def _write(source: RecordFiles, parts: Sequence[Part], output: str) -> int:
    """Returns the file's size. The tables wait on disk, since together they can outgrow memory."""
    with (
        disk.explained("in the temporary folder, which TMPDIR names", "write"),
        tempfile.TemporaryFile() as waiting,
        tempfile.TemporaryFile() as whole,
    ):
        entries = _write_tables(source, parts, waiting)
        whole.write(index_file.encode_directory(index_file.Directory(source.format.name, entries)))
        waiting.seek(0)
        shutil.copyfileobj(waiting, whole)
        size = whole.tell()
        whole.seek(0)
        write_file(output, whole)
    return size


def _write_tables(
    source: RecordFiles, parts: Sequence[Part], out: BinaryIO
) -> list[index_file.Entry]:
    def with_probes(indexes: list[Index]) -> list[tuple[Index, tuple[bytes, bool]]]:
        files = [index.contents.file for index in indexes]
        probes = for_files(lambda file: glance(source.format, file), files, [f.path for f in files])
        return list(zip(indexes, probes, strict=True))

    named = dict(zip(relative_names([part.path for part in parts]), parts, strict=True))
    distinct = list(named.values())
    found = (
        each
        for start in range(0, len(distinct), _FILES_AT_ONCE)
        for each in with_known_files(
            distinct[start : start + _FILES_AT_ONCE], source.index_of, with_probes
        )
    )
    entries = []
    for (index, glanced), (name, part) in zip(
        with_progress(found, len(named), "Writing"), named.items(), strict=True
    ):
        data = tables.serialise(index.table)
        place = (out.tell(), len(data), zlib.crc32(data))
        size = index.contents.file.size
        counted_as = part.count, part.digest
        entries.append(index_file.Entry(name, size, *glanced, *counted_as, *place, index.former))
        out.write(data)
    return entries

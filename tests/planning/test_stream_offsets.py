"""A stream goes on in the middle of its files, without reading what comes before."""

import functools
import gzip
import io
import itertools
import json
import shutil
import struct
import tarfile

import google_crc32c
import numpy as np
import pytest

import feedline as fl
from support import frozen, wait_until, worker_processes, write_tar

STREAM = fl.Streaming(block_size=8)
# Bytes in each of 400 records. Sockets hold megabytes that no one reads.
SMALL, LARGE = 2000, 80_000


@functools.lru_cache(1)
def texts(size):
    rng = np.random.default_rng(0)
    return [f"{n:05}{rng.bytes(size // 2 + n % 7).hex()}" for n in range(400)]


def write_lines(path, texts):
    path.write_bytes("\ufeff".encode() + "\r\n".join(texts).encode())


def write_jsonl(path, texts):
    path.write_text("".join(f'{{"text": "{t}"}}\n' + "\n" * (n % 3) for n, t in enumerate(texts)))


def write_tfrecord(path, texts):
    def checked(data):
        crc = google_crc32c.value(data)
        return data + struct.pack("<I", ((crc >> 15 | crc << 17) + 0xA282EAD8) % 2**32)

    records = (checked(struct.pack("<Q", len(t))) + checked(t.encode()) for t in texts)
    path.write_bytes(b"".join(records))


def write_shard(path, texts):
    """Its long names need headers of their own."""
    members = [
        (f"{'long' * 30 * (n % 2)}{n}.{kind}", data)
        for n, text in enumerate(texts)
        for kind, data in [("txt", text.encode()), ("cls", b"%d" % n)]
    ]
    write_tar(path, members)


def write_parquet(path, texts):
    arrow, parquet = pytest.importorskip("pyarrow"), pytest.importorskip("pyarrow.parquet")
    parquet.write_table(arrow.table({"text": texts}), path, row_group_size=20, compression="none")


KINDS = {
    "txt": (write_lines, fl.text_lines),
    "jsonl": (write_jsonl, fl.jsonl),
    "tfrecord": (write_tfrecord, lambda name, **how: fl.tfrecord(name, parse=False, **how)),
    "tar": (write_shard, fl.webdataset),
    "parquet": (write_parquet, fl.parquet),
}
PLAIN = [kind for kind in KINDS if kind != "parquet"]


def written(folder, kind, size=SMALL):
    KINDS[kind][0](path := folder / f"a.{kind}", texts(size))
    return path


def read(name, steps, state=None, stream=STREAM, skipped=0):
    """Some batches of 10 after those that are skipped, and the states before and after them."""
    source = KINDS[str(name).rpartition(".")[2]][1]
    data = source(name, stream=stream).shuffle().batch(10)
    with fl.Loader(data, workers=0) as loader:
        if state:
            loader.load_state_dict(state)
        batches = iter(loader)
        for _ in range(skipped):
            next(batches)
        return saved(loader), frozen(list(itertools.islice(batches, steps)))[1], saved(loader)


def saved(loader):
    return json.loads(json.dumps(loader.state_dict()))


@pytest.fixture(scope="module")
def between_rounds(tmp_path_factory):
    """For each kind, a state. It does not depend on the file's folder."""
    folder = tmp_path_factory.mktemp("unchanged")
    return functools.cache(lambda kind: read(written(folder, kind), 32)[2])


@pytest.mark.parametrize(("kind", "scheme"), [*((kind, "http") for kind in KINDS), ("tar", "s3")])
def test_a_resume_from_a_copy_downloads_little(tmp_path, proxied, kind, scheme):
    path = written(tmp_path, kind, LARGE)
    state, *rest = read(path, 2, skipped=37)
    url, proxy = proxied(scheme, path)
    assert read(url, 2, state) == (state, *rest)
    assert 20 * LARGE < proxy.bytes < path.stat().st_size // 2


def test_a_worker_that_takes_over_seeks_too(tmp_path, proxied):
    url, proxy = proxied("http", path := written(tmp_path, "jsonl", LARGE))
    with fl.Loader(fl.jsonl(url, stream=STREAM).shuffle().batch(10), workers=1) as loader:
        batches = iter(loader)
        assert sum(1 for _ in itertools.islice(batches, 36)) == 36
        state = loader.state_dict()
        proxy.reset()
        wait_until(worker_processes)[0].kill()
        rest = frozen(list(batches))[1]
    assert proxy.bytes < path.stat().st_size // 2
    assert (state, rest) == read(path, 4, skipped=36)[:2]


@pytest.mark.parametrize("kind", PLAIN)
def test_lanes_that_divide_a_file_find_their_own_records(tmp_path, kind):
    path, stream = written(tmp_path, kind), fl.Streaming(block_size=8, lanes=3)
    state, *rest = read(path, 8, stream=stream, skipped=31)
    given = texts(SMALL)[3].encode()
    path.write_bytes(path.read_bytes().replace(given, given[::-1]))  # A replay would meet this.
    assert read(path, 8, state, stream) == (state, *rest)


@pytest.mark.parametrize("kind", PLAIN)
@pytest.mark.parametrize(
    "change",
    [
        lambda old: old[:9] + old[10:],
        lambda old: [*old[:9], old[9] + "x" * 600, *old[10:]],
        lambda old: [*old[:9], *old[10:], old[9]],
        lambda old: old[::-1],
        lambda old: old[:100],
    ],
    ids=["removed", "longer", "moved", "reversed", "cut"],
)
def test_a_changed_file_is_refused(tmp_path, between_rounds, kind, change):
    KINDS[kind][0](path := tmp_path / f"a.{kind}", change(texts(SMALL)))
    with pytest.raises(fl.FeedlineError, match="gave other records"):
        read(path, 1, between_rounds(kind))


def test_a_file_that_has_grown_or_cannot_seek_is_read_up_to_the_place(tmp_path, nginx):
    path = written(tmp_path, "txt")
    state, rest, _ = read(path, 2, skipped=33)
    shutil.copy(path, nginx.root / "a.txt")
    assert read(f"{nginx.url}/no-ranges/a.txt", 2, state)[1] == rest
    write_lines(path, [*texts(SMALL), "more"])
    assert read(path, 2, state)[1] == rest
    path.write_bytes(gzip.compress(path.read_bytes(), 1))
    assert read(path, 2, state)[1] == rest


def test_links_still_lead_to_files_before_the_place(tmp_path):
    with tarfile.open(path := tmp_path / "a.tar", "w") as archive:
        for n, text in enumerate(texts(SMALL)):
            member = tarfile.TarInfo(f"{n}.txt")
            member.size = len(text)
            if n > 300 and n % 3:
                member.type = tarfile.LNKTYPE if n % 3 == 1 else tarfile.SYMTYPE
                member.linkname, member.size = f"{n - 300}.txt", 0
            archive.addfile(member, io.BytesIO(text.encode()))
    state, rest, _ = read(path, 7, skipped=33)
    assert read(path, 7, state)[1] == rest


def test_files_that_lie_apart_are_still_refused(tmp_path, nginx):
    members = [(f"{n}.txt", text.encode()) for n, text in enumerate(texts(12_000))]
    members += [(f"{n}.cls", b"1") for n in range(400)]
    url = nginx.publish(write_tar(tmp_path / "a.tar", members))
    with pytest.raises(fl.FeedlineError, match="lie apart"):
        read(url, 40, read(url, 30)[2])

"""What `feedline index` writes and `index=` reads."""

import hashlib
import shutil
import struct
import zlib

import msgspec
import pytest

import feedline as fl
from sources.corpora import read, state_of, tar_files, text_files, write_tfrecord


@pytest.fixture
def indexed(tmp_path, command, new_host):
    def index(*files):
        command("index", *files, "--output", tmp_path / "index", "--workers", 0)
        new_host()
        return tmp_path / "index"

    return index


def tfrecords(folder, sizes):
    folder.mkdir()
    write_tfrecord(folder / "a.tfrecord", range(sizes[0]), folder / "a.idx")
    write_tfrecord(folder / "b.tfrecord", range(sizes[0], sum(sizes)))


@pytest.mark.parametrize(
    ("source", "write"),
    [
        (fl.webdataset, tar_files),
        (fl.text_lines, text_files),
        (fl.text_lines, lambda folder, sizes: text_files(folder, sizes, packed=True)),
        (fl.tfrecord, tfrecords),
    ],
)
def test_a_cold_host_scans_nothing_and_has_the_same_order_and_state(
    tmp_path, monkeypatch, indexed, scans, source, write
):
    write(folder := tmp_path / "data", [5, 0, 6])
    order, state = read(source(folder).shuffle()), state_of(source(folder))
    index = indexed(folder)
    scans.clear()
    monkeypatch.setenv("FEEDLINE_SCAN_LIMIT", "0")
    data = source(shutil.copytree(folder, tmp_path / "moved"), index=index)
    assert (read(data.shuffle()), state_of(data)) == (order, state)
    assert sorted(order) == [*range(11)]
    assert not scans


def test_workers_write_an_index_and_read_it(tmp_path, command, new_host, anywhere):
    paths = tar_files(tmp_path, [3, 4, 5])
    command("index", tmp_path, "-o", tmp_path / "index", "--workers", anywhere.get("workers", 1))
    new_host()
    assert read(fl.webdataset(tmp_path / "*", index=tmp_path / "index"), **anywhere) == [*range(12)]
    assert read(fl.webdataset(paths[2], index=tmp_path / "index")) == [*range(7, 12)]


def test_files_of_one_name_are_told_apart_by_their_folders(tmp_path, indexed):
    (outer,) = text_files(tmp_path / "a", [2])
    (inner,) = text_files(tmp_path / "a" / "a", [3])
    index = indexed(outer, inner, inner)
    assert read(fl.text_lines([inner, outer], index=index)) == [0, 1, 2, 0, 1]
    assert read(fl.text_lines(inner, index=index)) == [0, 1, 2]


def test_an_index_can_be_written_with_the_cache_off(tmp_path, monkeypatch, command, scans):
    monkeypatch.setenv("FEEDLINE_CACHE_SIZE", "0")
    paths = text_files(tmp_path, [2, 3])
    assert "cannot keep the result" in command("index", *paths, code=1)
    command("index", *paths, "-o", tmp_path / "index")
    assert read(fl.text_lines(paths, index=tmp_path / "index")) == [*range(5)]
    assert len(scans) == 2


def test_files_that_are_not_those_indexed_are_refused(tmp_path, indexed):
    paths = text_files(tmp_path / "data", [3, 9000, 3])
    index = indexed(*paths[:2])
    with pytest.raises(fl.FeedlineError, match=r"002\.txt is not in the index.*'000\.txt'"):
        len(fl.text_lines(paths, index=index))
    with pytest.raises(fl.FeedlineError, match="is of text files, but they are read as jsonl"):
        len(fl.jsonl(paths, index=index))
    paths[0].write_text("0 \n1 \n")
    with pytest.raises(fl.FeedlineError, match=r"000\.txt is not the file.*6 bytes, not 9"):
        len(fl.text_lines(paths[0], index=index))
    paths[1].write_bytes(paths[1].read_bytes().replace(b"9002", b"9999"))
    with pytest.raises(fl.FeedlineError, match=r"001\.txt is not the file.*contents differ"):
        read(fl.text_lines(paths[1], index=index).take(1))


def test_damage_anywhere_in_an_index_is_found(tmp_path, indexed, new_host):
    paths = text_files(tmp_path / "data", [3, 3])
    whole = (index := indexed(*paths)).read_bytes()
    flipped = [whole[:n] + bytes([whole[n] ^ 4]) + whole[n + 1 :] for n in range(0, len(whole), 11)]
    for damaged in [*flipped, *(whole[:n] for n in (0, 10, 30, -1)), whole + b"\0"]:
        index.write_bytes(damaged)
        new_host()
        with pytest.raises(fl.FeedlineError, match=r"damaged|not an index|format version"):
            read(fl.text_lines(paths, index=index))


def test_the_layout_is_the_documented_one(tmp_path, indexed):
    (path,) = text_files(tmp_path / "data", [3])
    whole = indexed(path).read_bytes()
    magic, version, checksum, length = struct.unpack_from("<8sIIQ", whole)
    directory, tables = whole[24 : 24 + length], whole[24 + length :]
    assert (magic, version, checksum) == (b"FEEDLIDX", 2, zlib.crc32(directory))
    probe, digest = (hashlib.sha256(b + path.read_bytes()).digest()[:16] for b in (b"9 ", b""))
    entry = [b"000.txt", 9, probe, False, 3, digest, 0, len(tables), zlib.crc32(tables), b""]
    assert msgspec.msgpack.decode(directory) == ["text", [entry]]


def test_a_stream_takes_no_index():
    with pytest.raises(fl.FeedlineError, match="uses no index"):
        fl.text_lines("a.txt", stream=True, index="index")
    with pytest.raises(fl.FeedlineError, match="is a command"):
        fl.text_lines("a.txt", index="pipe:true")


def test_an_index_is_not_taken_for_dalis_or_for_data(tmp_path, command, caplog):
    path = write_tfrecord(tmp_path / "a.tfrecord", range(3))
    command("index", path, "--output", index := tmp_path / "a.index", "--workers", 0)
    assert state_of(fl.tfrecord(path)) == state_of(fl.tfrecord(path, index=index))
    assert not caplog.messages
    assert "It is an index" in command("inspect", index, code=1)
    with pytest.raises(fl.FeedlineError, match="is not in the index"):
        len(fl.tfrecord(index, index=index))
    assert read(fl.tfrecord([path, write_tfrecord(tmp_path / "b.idx", [3])])) == [*range(4)]

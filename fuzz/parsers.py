"""The parsers that are written in Python, each with sound inputs. They work in an empty folder."""

import contextlib
import gzip
import io
import json
import pickle
import struct
import sys
import tarfile
import zlib
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

sys.path.append(str(Path(__file__).resolve().parents[1] / "tests"))

import cbor2
import msgspec
import numpy as np
from PIL import Image

import feedline as fl
from feedline.core.errors import SampleError
from feedline.formats import cifar, dali, idx, index_file, items, tenbin, tfds, wids
from feedline.formats.decoders import decode_column
from feedline.formats.jsonl import JsonLines
from feedline.formats.lines import TextLines
from feedline.formats.tfrecord import TFRecords
from feedline.formats.webdataset import Shards
from feedline.image import png
from feedline.storage.listing.list_files import read_list
from formats import reading, wire
from image.pictures import draw, encode, noise
from support import write_tar

GRID = np.arange(6, dtype="f4").reshape(2, 3)
VALUE = {"a": [1, -2.5, None, True], "é": {"b": ["text", 2**40, []]}}


class Target(NamedTuple):
    seeds: Callable[[], list[bytes]]
    parse: Callable[[bytes], object]
    mend: Callable[[bytes], bytes] = bytes  # Puts checksums right, so that changes get past them.


def saved(save, *arrays, **named):
    save(file := io.BytesIO(), *arrays, **named)
    return file.getvalue()


def packed(files, **options):
    return saved(lambda file: write_tar(None, files, fileobj=file, **options))


def put(name, data):
    (path := Path(name).absolute()).write_bytes(data)
    return str(path)


def every_way(form):
    """By index and as a stream, from a file and from a pipe. Those that succeed must agree."""

    def parse(data):
        data, results = reading.plain_bytes(form, data), []
        for way, opener in reading.WAYS[1:]:
            with contextlib.suppress(fl.FeedlineError):
                results.append(way(form, data, opener))
        found = reading.by_index(form, data)
        assert all(other == found for other in results)
        for record in found[:20]:
            with contextlib.suppress(SampleError):
                form.parse([record])
        reading.parsed(form, found)

    return parse


def tar_seeds():
    files = {
        "a.cls": b"1",
        "a.bin": bytes(range(256)) * 3,
        "é" * 40 + "/" + "b" * 90 + ".txt": b"x",
    }
    links = b""
    for kind in (tarfile.LNKTYPE, tarfile.SYMTYPE, tarfile.DIRTYPE):
        link = tarfile.TarInfo(f"{kind.decode()}.cls")
        link.type, link.linkname, link.pax_headers = kind, "a.cls", {"size": "0"}
        links += link.tobuf()
    forms = (tarfile.USTAR_FORMAT, tarfile.GNU_FORMAT, tarfile.PAX_FORMAT)
    whole = [packed(files, format=form, pax_headers={"a": "b"}) for form in forms]
    return [*whole, whole[0][:1024] + links + bytes(1024), gzip.compress(whole[0], mtime=0)]


def mend_tar(data):
    mended = bytearray(data)
    for start in range(0, len(data) - 511, 512):
        if data[start + 257 : start + 262] == b"ustar":
            checksum = tarfile.calc_chksums(data[start : start + 512])[0]
            mended[start + 148 : start + 156] = b"%06o\0 " % checksum
    return bytes(mended)


def tfrecord_seeds():
    features = {"a": wire.ints(1, -2), "b": wire.floats(1), "c": wire.strings(b"", b"x")}
    records = wire.example(**features), wire.sequences(s=[wire.ints(1)] * 2, t=[]), b""
    return [wire.framed(*records), wire.framed(records[0], records[0])]


def mend_tfrecord(data):
    mended = b""
    while len(data) >= 12:
        stop = 12 + int.from_bytes(data[:8], "little")
        mended += wire.checked(data[:8]) + wire.checked(data[12:stop])
        data = data[stop + 4 :]
    return mended + data


def field(extension, *seeds):
    return Target(lambda: list(seeds), lambda data: decode_column(extension, [data]))


def npy_seeds():
    arrays = GRID, np.zeros((0, 2), ">i2"), np.array(True)
    versions = [saved(np.lib.format.write_array, GRID, (number, 0)) for number in (2, 3)]
    return [*(saved(np.save, array) for array in arrays), *versions]


def parse_npy(data):
    with contextlib.suppress(SampleError):
        decode_column("npy", [data])
    items.read_items(data, "FILE", None).total(len(data), "FILE")


def index_seeds():
    entry = index_file.Entry(b"a.tar", 10240, bytes(16), False, 3, bytes(16), 0, 4, 7)
    return [index_file.encode_directory(index_file.Directory("text", [entry] * 2)) + bytes(8)]


def parse_index(data):
    directory, end = index_file.read_directory(lambda size: data[:size], len(data), "FILE")
    msgspec.msgpack.encode([entry.table_offset + end for entry in directory.entries])


def mend_index(data):
    body = data[24:-8]
    return data[:12] + struct.pack("<IQ", zlib.crc32(body), len(body)) + data[24:]


def wids_seeds():
    shards = [{"url": "a.tar", "nsamples": 3, "filesize": 10240}, {"url": "../b", "nsamples": "1"}]
    put("inner.json", json.dumps({"wids_version": 1, "shardlist": shards}).encode())
    inner = [{"source_url": "inner.json"}, {"base": "data", "shardlist": shards}]
    text = json.dumps({"wids_version": 1, "shardlist": shards, "datasets": inner}).encode()
    return [text, gzip.compress(text, mtime=0)]


def parse_wids(data):
    # The numbers go to workers in messages.
    msgspec.msgpack.encode([shard[1:] for shard in wids.read_shards(put("all.json", data))])


def parse_tfds(data):
    name = "set-train.tfrecord-00001-of-00002"
    msgspec.msgpack.encode(tfds.count_of(name, tfds.read_counts(data)))


def parse_dali(data):
    if (bounds := dali.read_bounds(data, 90)) is not None:
        assert bounds[0] == 0 and bounds[-1] == 90 and (np.diff(bounds.astype(object)) > 0).all()


def cifar_seeds():
    batch = {b"data": np.zeros((1, 3072), "u1"), b"labels": [3], b"filenames": [b"a.png"]}
    pickles = [pickle.dumps(batch, protocol) for protocol in (2, 4, 5)]
    archives = packed({"c/test_batch": pickles[1]}), packed({"c/test_batch.bin": bytes(3073)})
    return [*pickles, *archives]


def parse_cifar(data):
    if data[257:262] == b"ustar":
        return cifar.read_archive(io.BytesIO(data), "test", "FILE")
    return cifar.read_batch(data, "test_batch")


def list_seeds():
    Path("folder").mkdir()
    put("folder/a b.txt", b"abc")
    text = "# all\n3 folder/a b.txt\r\n\nfolder\\a b.txt\nfolder\n 3 total\n"
    return [text.encode(), text.encode("utf-16"), gzip.compress(text.encode(), mtime=0)]


def png_seeds():
    image, exif = Image.fromarray(noise(5, 7, 3)), Image.Exif()
    exif[0x0112] = 6
    return [encode(image.convert(mode), "PNG", exif=exif) for mode in ("RGBA", "P", "1", "I;16")]


def mend_png(data):
    chunks = [png._sound(chunk.kind, chunk.body).encoded() for chunk in png._chunks(data)]
    return b"".join([data[:8], *chunks])


def jpeg_seeds():
    """Their scans are followed in Python only if their ends are missing, or have stray bytes."""
    options = {"subsampling": 0}, {"restart_marker_blocks": 1}, {"optimize": True}
    whole = [encode(noise(20, 24, 3), "JPEG", **each) for each in options]
    whole += [encode(noise(16, 16), "JPEG"), encode(noise(16, 16), "JPEG", progressive=True)]
    return [*(data[:-2] for data in whole), whole[0][:-2] + bytes(20) + whole[0][-2:]]


LINES = "\ufeff{}\r\n\n".encode() + json.dumps(VALUE, ensure_ascii=False).encode() + b"\n{}"
TFDS = {"name": "set", "splits": [{"name": "train", "shardLengths": ["3", 4]}]}
TARGETS = {
    "tar": Target(tar_seeds, every_way(Shards()), mend_tar),
    "tfrecord": Target(tfrecord_seeds, every_way(TFRecords()), mend_tfrecord),
    "text": Target(lambda: [LINES], every_way(TextLines())),
    "jsonl": Target(lambda: [LINES], every_way(JsonLines())),
    "tenbin": field("ten", tenbin.encode([GRID, GRID[:0]], ["a", ""])),
    "msgpack": field("mp", msgspec.msgpack.encode(VALUE)),
    "cbor": field("cbor", cbor2.dumps(VALUE), cbor2.dumps([VALUE, 2**70] * 2, value_sharing=True)),
    "npz": field("npz", saved(np.savez, a=GRID, b=1), saved(np.savez_compressed, a=GRID)),
    "gz": field("json.gz", gzip.compress(json.dumps(VALUE).encode(), mtime=0)),
    "npy": Target(npy_seeds, parse_npy),
    "idx": Target(
        lambda: [b"\0\0\x08\1\0\0\0\2ab", b"\0\0\x0d\3" + struct.pack(">3I", 0, 28, 28)],
        lambda data: idx.read_array(io.BytesIO(data), "FILE"),
    ),
    "index_file": Target(index_seeds, parse_index, mend_index),
    "wids": Target(wids_seeds, parse_wids),
    "tfds": Target(lambda: [json.dumps(TFDS).encode()], parse_tfds),
    "dali": Target(lambda: [b"0 20\n20 30\r\n50 40\n", b"0 90"], parse_dali),
    "cifar": Target(cifar_seeds, parse_cifar, mend_tar),
    "file_list": Target(list_seeds, lambda data: read_list(put("list", data), str(Path.cwd()))),
    "png": Target(png_seeds, lambda data: draw(data, exif=True), mend_png),
    "jpeg_scan": Target(jpeg_seeds, lambda data: draw(data, exif=True)),
}

import bz2
import gzip
import io
import lzma
import subprocess
import sys
import tracemalloc
import zlib

import numpy as np
import pytest

import feedline as fl
from feedline.storage.compression import KINDS, detect, unpacked

if sys.version_info >= (3, 14):
    from compression import zstd
else:
    from backports import zstd

TEXT = " ".join(map(str, np.random.default_rng(0).integers(999, size=40_000))).encode()
CHECKED = {zstd.CompressionParameter.checksum_flag: 1}
PACKERS = {
    "gzip": gzip.compress,
    "zlib": zlib.compress,
    "zstd": lambda data: zstd.compress(data, options=CHECKED),
    "bzip2": lambda data: bz2.compress(data, 1),
    "xz": lambda data: lzma.compress(data, preset=0),
}
every_kind = pytest.mark.parametrize("kind", KINDS)


class Trickle(io.BytesIO):
    def __init__(self, data, step):
        super().__init__(data)
        self.step = step

    def read1(self, size):
        return self.read(min(size, self.step))


def contents(data, kind, step=1 << 20):
    with unpacked(Trickle(data, step), kind, "http://host/a?SECRET") as file:
        return b"".join(iter(lambda: file.read(777), b""))


@every_kind
def test_each_kind_is_known_and_no_other(kind):
    others = [other for other in KINDS if other != kind]
    for data in (TEXT, b"", b"a", bytes(99_999), np.random.default_rng(0).bytes(999)):
        head = PACKERS[kind](data)[:512]
        assert (detect(head, KINDS), detect(head, others)) == (kind, None)


@pytest.mark.parametrize(
    "start",
    ["", "x", "x^", "x^2 + y^2", "x^a", "BZh", "BZh9 is", "Hj", "(Say", "80", "hCard", "XG"],
)
def test_text_is_not_taken_for_compressed(start):
    for rest in (b"", b"\n", b" = 1\r\n" * 9, TEXT[:500], "é\tü\f".encode() * 50):
        assert detect(start.encode() + rest, KINDS) is None


@every_kind
@pytest.mark.parametrize("step", [1, 2, 3, 7, 11, 64, 1 << 20])
def test_members_are_joined_however_their_bytes_arrive(kind, step):
    parts = [TEXT[:5000] if step < 99 else TEXT, b"", b"end", bytes(300_000)]
    packed = [PACKERS[kind](part) for part in parts]
    assert contents(b"".join(packed), kind, step) == b"".join(parts)
    assert contents(bytes(8).join(packed) + bytes(512), kind, step) == b"".join(parts)


@pytest.mark.parametrize("step", [1, 2, 5, 13, 14, 15, 16, 17, 23, 40])
def test_gzip_headers_with_every_field_may_be_split_anywhere(step):
    plain = gzip.compress(b"contents")
    header = b"\x1f\x8b\x08\x1e" + plain[4:10] + b"\x06\0BC\x02\0ab" + b"name.txt\0" + b"note\0"
    member = header + (zlib.crc32(header) & 0xFFFF).to_bytes(2, "little") + plain[10:]
    assert gzip.decompress(member * 3) == contents(member * 3, "gzip", step)


@every_kind
def test_a_cut_or_damaged_file_never_ends_in_silence(kind):
    first = PACKERS[kind](TEXT[:300])
    whole = first + PACKERS[kind](TEXT[300:600])
    for length in set(range(len(whole))) - {len(first)}:
        with pytest.raises(fl.FeedlineError, match=r"^http://host/a is (cut short|damaged)"):
            contents(whole[:length], kind)
    for place in range(len(whole)):
        damaged = bytearray(whole)
        damaged[place] ^= 0x10
        try:
            assert contents(bytes(damaged), kind) == TEXT[:600]  # It hit a date, or padding.
        except fl.FeedlineError as error:
            assert "Copy or make the file again" in str(error)
    with pytest.raises(fl.FeedlineError):
        contents(whole + b"<html>junk</html>", kind)


@every_kind
def test_memory_is_bounded_and_the_source_is_closed(kind):
    source = io.BytesIO(PACKERS[kind](bytes(16_000_000)))
    contents(PACKERS[kind](b""), kind)  # Imports are not counted.
    tracemalloc.start()
    with unpacked(source, kind, "a") as file:
        assert sum(iter(lambda: len(file.read(99_999)), 0)) == file.tell() == 16_000_000
        assert not file.seekable()
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 4_000_000 and source.closed


@pytest.mark.parametrize("command", ["zstd --long=31", "pzstd -p 2", "gzip --rsyncable"])
def test_what_the_real_tools_write(program, command):
    name, *options = command.split()
    packed = subprocess.run([program(name), *options], input=TEXT, capture_output=True).stdout
    assert contents(packed, detect(packed[:512], KINDS)) == TEXT

"""Reads bytes with a `Format` in every way that a source does, and checks that the ways agree."""

import bz2
import gzip
import io
import lzma
import sys
from types import SimpleNamespace

import numpy as np
import pytest

import feedline as fl
from feedline.core import nested
from feedline.core.errors import SampleError
from feedline.formats.picks import Picks
from feedline.storage.compression import unpacked
from feedline.storage.names import File

if sys.version_info >= (3, 14):
    from compression import zstd
else:
    from backports import zstd

PACKERS = {"gzip": gzip.compress, "bzip2": bz2.compress, "xz": lzma.compress, "zstd": zstd.compress}


class Pipe(io.RawIOBase):
    """Cannot seek, and gives less than it is asked for."""

    def __init__(self, data):
        self.rest = io.BytesIO(data)

    def readable(self):
        return True

    def readinto(self, buffer):
        return self.rest.readinto(memoryview(buffer)[:5000])


def plain_bytes(form, data):
    kind = form.compression(data[:512])
    if kind is None:
        return data
    with unpacked(io.BytesIO(data), kind, "FILE") as file:
        return file.read()


def by_index(form, data, opener=io.BytesIO):
    table = form.index(opener(data), "FILE")
    numbers = list(range(table["count"].item()))[::-1]
    return picked(form, table, numbers, data)[::-1] if numbers else []


def picked(form, table, numbers, data, asked=None):
    """Some records, with the ranges that they took put in `asked`."""

    def each(ranges):
        (pairs,) = ranges.by_file()
        if asked is not None:
            asked.extend(pairs)
        return [data[offset : offset + size].ljust(size) for offset, size in pairs]

    picks = Picks([table], [File("FILE", 0, "")], np.array([len(numbers)]), np.array(numbers))
    reader = SimpleNamespace(lazy=(), each=each, joined=lambda ranges: b"".join(each(ranges)))
    return list(form.read(picks, reader, np.arange(len(numbers))))


def by_stream(form, data, opener=io.BytesIO):
    return list(form.records(opener(data), "FILE"))


WAYS = [(way, opener) for way in (by_index, by_stream) for opener in (io.BytesIO, Pipe)]


def records(form, data):
    data = plain_bytes(form, data)
    first, *others = (way(form, data, opener) for way, opener in WAYS)
    assert all(other == first for other in others)
    assert digest(form, data) == digest(form, data, Pipe)
    return first


def samples(form, data):
    return parsed(form, records(form, data))


def parsed(form, found):
    return nested.rows(form.parse(found), len(found)) if found else []


def digest(form, data, opener=io.BytesIO):
    return form.index(opener(data), "FILE")["digest"].tobytes()


def assert_refused(form, data, message):
    """The file as a whole is at fault, so that no error policy may pass over it."""
    for way, opener in WAYS:
        with pytest.raises(fl.FeedlineError, match=message) as raised:
            way(form, plain_bytes(form, data), opener)
        assert not isinstance(raised.value, SampleError)
        assert "FILE" in str(raised.value)

"""A store of records of version 1, in the folder that it had, as a killed process left it."""

import contextlib
import os
import socket
import tarfile
from pathlib import Path

from feedline.storage.cache import records

SAMPLE = Path(__file__).parent / "record_store.v1.tar.gz"
VALUES = {
    b"": b"",
    b"small": b"in the database",
    b"large": bytes(range(251)) * 131,  # In the heap, which pads it.
    b"larger": bytes(range(241)) * 199,
    b"last": b"only in the log",
}


def test_it_gives_every_value_and_takes_more(tmp_path, monkeypatch, caplog):
    with tarfile.open(SAMPLE) as archive:
        for member in archive:
            (path := tmp_path / member.name).parent.mkdir(0o700, parents=True, exist_ok=True)
            path.touch(0o600)
            path.write_bytes(archive.extractfile(member).read())
    monkeypatch.setenv("FEEDLINE_CACHE", str(tmp_path))
    # The folder's name depends on the host and the user, who here does not own the files.
    monkeypatch.setattr(socket, "gethostname", lambda: "host")
    monkeypatch.setattr(os, "geteuid", lambda: 1000)
    monkeypatch.setattr(records, "_require_private", lambda path: None)
    with contextlib.closing(records.RecordStore("frozen")) as store:
        store.put([(b"new", b"n" * 40_000)])
        assert store.get([*VALUES, b"new"]) == [*VALUES.values(), b"n" * 40_000]
    assert not caplog.text

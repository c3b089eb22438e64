"""States and shared indexes of version 1, for files that it read wrongly.

`corrected/` has what that release stored for the files below. It cannot be made again.
"""

import io
import json
import tarfile
from pathlib import Path

import numpy as np
import pytest

import feedline as fl
from feedline.tools.index import run_index

HERE = Path(__file__).with_name("corrected")
BLOCKS = fl.Streaming(open_files=2, block_size=4)
SHARDS = {
    "apart": [(f"{n}.{kind}", b"%d" % n) for kind in ("txt", "cls") for n in range(12)],
    "linked": [
        member
        for n in range(12)
        for member in [(f"{n}.txt", b"%d" % n), (f"{n}.cls", f"{n}.txt" if n % 3 else b"%d" % n)]
    ],
    "lost": [(f"{n}.txt", "0.txt" if n % 3 == 1 else b"%d" % n) for n in range(12)],
}
CASES = {
    **{name: lambda at, n=name: fl.webdataset(at / f"{n}.tar").shuffle() for name in SHARDS},
    "stream": lambda at: fl.webdataset(at / "lost.tar", stream=BLOCKS).shuffle(),
    "filter": lambda at: fl.webdataset(at / "lost.tar").filter(lambda s: s["txt"] != "2"),
    "concat": lambda at: fl.concat([fl.webdataset(at / "lost.tar")] * 2).shuffle(),
    "flat_map": lambda at: fl.webdataset(at / "lost.tar").flat_map(lambda s: [s, s]),
    "llm.c": lambda at: fl.byte_windows(at / "a.bin", 8, "uint16"),
    "llm.c as bytes": lambda at: fl.byte_windows(at / "a.bin", 8, stride=8).shuffle(),
    "llm.c stream": lambda at: fl.byte_windows(at / "a.bin", 8, "uint16", 8, stream=BLOCKS),
}


def write_data(folder):
    for name, members in SHARDS.items():
        with tarfile.open(folder / f"{name}.tar", "w", format=tarfile.USTAR_FORMAT) as archive:
            for path, data in members:
                member = tarfile.TarInfo(path)
                if isinstance(data, str):
                    member.type, member.linkname, data = tarfile.SYMTYPE, data, b""
                member.size = len(data)
                archive.addfile(member, io.BytesIO(data))
    header = np.array([20240520, 1, 200] + [0] * 253, "<i4")
    (folder / "a.bin").write_bytes(header.tobytes() + np.arange(200, dtype="<u2").tobytes())
    return folder


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("FEEDLINE_CACHE", str(tmp_path / "cache"))
    return write_data(tmp_path)


def read(data, state=None):
    with fl.Loader(data, workers=0) as loader:
        if state:
            loader.load_state_dict(json.loads((HERE / "states.json").read_text())[state])
        return list(map(repr, loader))


@pytest.mark.filterwarnings("ignore:This state lacks")
@pytest.mark.parametrize("case", CASES)
def test_a_state_opens_at_its_step(folder, case):
    assert read(CASES[case](folder), case) == read(CASES[case](folder))[6:]


def test_a_step_beyond_the_shorter_epoch_leads_to_the_next(folder):
    with fl.Loader(CASES["apart"](folder), workers=0) as loader:
        loader.load_state_dict(json.loads((HERE / "states.json").read_text())["late"])
        assert (loader.state_dict()["epoch"], loader.state_dict()["samples"]) == (1, 0)


@pytest.mark.parametrize("case", ["lost", "stream"])
def test_other_data_is_still_refused(folder, case):
    with tarfile.open(folder / "lost.tar", "w") as archive:
        for name in "abcdefghijkl":
            archive.addfile(tarfile.TarInfo(f"{name}.txt"))
    with pytest.raises(fl.FeedlineError, match=r"another loader|other records"):
        read(CASES[case](folder), case)


@pytest.mark.parametrize("name", SHARDS)
def test_an_index_gives_whole_samples(folder, name):
    path, scanned = folder / f"{name}.tar", read(CASES[name](folder))
    run_index([str(path)], str(folder / "new.index"), None, 0, False)
    for index in HERE / "plain.index", folder / "new.index":
        assert read(fl.webdataset(path, index=index).shuffle()) == scanned
        assert read(fl.webdataset(path, index=index).shuffle(), name) == scanned[6:]


@pytest.mark.parametrize("name", SHARDS)
def test_an_index_of_compressed_shards_gives_whole_samples(folder, name):
    data = fl.webdataset(HERE / f"{name}.tgz", index=HERE / "packed.index").shuffle()
    assert read(data) == read(CASES[name](folder))

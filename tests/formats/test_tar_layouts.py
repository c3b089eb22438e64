"""Shards whose samples' files lie apart, or are links."""

import gzip
import io
import random
import tarfile

import pytest

import feedline as fl
from feedline.formats import shard_stream
from feedline.formats.webdataset import Shards
from formats.reading import Pipe, by_index, digest, parsed
from support import run

LARGE = "long " * 400
both_ways = pytest.mark.parametrize("stream", [False, True])


def archive(*entries):
    """Each is `name=text`, `name->symbolic target` or `name=>hard target`."""
    with tarfile.open(fileobj=(out := io.BytesIO()), mode="w") as writer:
        for entry in entries:
            mark = next(mark for mark in ("->", "=>", "=") if mark in entry)
            name, _, value = entry.partition(mark)
            member = tarfile.TarInfo(name)
            if mark == "=":
                member.size = len(value)
            else:
                member.type = tarfile.SYMTYPE if mark == "->" else tarfile.LNKTYPE
                member.linkname = value
            writer.addfile(member, io.BytesIO(value.encode()))
    return out.getvalue()


@pytest.fixture
def shard(tmp_path):
    def write(*entries, pack=bytes):
        (path := tmp_path / "s.tar").write_bytes(pack(archive(*entries)))
        return path

    return write


def rows(data, **options):
    return [tuple(sample.values()) for sample in run(data, **options)]


@pytest.mark.parametrize("pack", [bytes, gzip.compress])
def test_files_in_any_order_are_joined_by_key(shard, anywhere, pack):
    entries = [f"{n}.{field}={n}" for n in range(40) for field in ("txt", "cls", "id")]
    random.Random(0).shuffle(entries)
    keys = list(dict.fromkeys(entry.partition(".")[0] for entry in entries))
    data = fl.webdataset(shard(*entries, pack=pack), ["__key__", "txt", "cls", "id"])
    assert rows(data, **anywhere) == [(key, key, int(key), int(key)) for key in keys]


@pytest.mark.parametrize(
    ("entries", "expected"),
    [
        ("a.txt=x b.txt=y a.cls=1 b.cls=2 a.txt=z b.txt=w a.cls=3", ["ax1", "by2", "az3", "bw"]),
        ("a.txt=x b.txt=y a.txt=z a.cls=1 b.cls=2", ["ax", "by2", "az1"]),
        ("b.txt=y a.txt=x b.cls=2 a.txt=z", ["by2", "ax", "az"]),
    ],
)
def test_a_key_that_really_comes_twice_is_two_samples(shard, entries, expected):
    found = rows(fl.webdataset(shard(*entries.split())))
    assert ["".join(map(str, row)) for row in found] == expected


@both_ways
def test_whole_samples_may_share_a_key(shard, stream):
    path = shard("a.txt=x", "a.cls=1", "b.txt=y", "b.cls=2", "a.cls=3", "a.txt=z", "a.id=4")
    assert rows(fl.webdataset(path, ["txt", "cls"], stream=stream)) == [
        ("x", 1),
        ("y", 2),
        ("z", 3),
    ]


def test_a_file_that_two_samples_could_take_is_refused(shard):
    path = shard("a.txt=x", "b.txt=y", "a.txt=z", "c.txt=w", "a.cls=1")
    with pytest.raises(fl.FeedlineError, match=r"several samples have the key 'a'.*'cls'"):
        run(fl.webdataset(path))


@pytest.mark.parametrize(
    ("form", "groups"),
    [
        ("disk", "txt cls"),
        ("disk", "txt,id cls"),
        ("gzip", "txt cls"),
        ("pipe", "txt cls"),
        ("http", "txt cls"),
    ],
)
def test_a_stream_refuses_before_it_gives_half_a_sample(shard, publish, form, groups):
    entries = (
        f"{n}.{f}=1" for group in groups.split() for n in range(50) for f in group.split(",")
    )
    path = shard(*entries, pack=gzip.compress if form == "gzip" else bytes)
    name = f"pipe:cat {path}" if form == "pipe" else publish(form, path) if form == "http" else path
    loader = fl.Loader(fl.webdataset(name, stream=fl.Streaming(block_size=2)), workers=0)
    with loader, pytest.raises(fl.FeedlineError, match=r"sample '0' lie apart.*--sort=name"):
        next(iter(loader))


def test_a_long_stream_still_notices_among_its_first_and_latest_keys(shard, monkeypatch):
    monkeypatch.setattr(shard_stream, "_REMEMBERED", 4)
    for key in (3, 46):
        path = shard(*(f"{n}.{f}=1" for n in range(50) for f in ("txt", "id")), f"{key}.cls=1")
        with pytest.raises(fl.FeedlineError, match=f"sample '{key}' lie apart"):
            run(fl.webdataset(f"pipe:cat {path}"))


LINKED = {
    "./d/0.txt->../blobs/one": LARGE,  # Forward, and out of its folder.
    "d/1.txt->0.txt": LARGE,
    f"blobs/one={LARGE}": None,
    "latest->blobs": None,
    "v1.0->./blobs/": None,
    "LICENSE->/usr/share/nothing": None,
    "2.txt=two": "two",
    "3.txt->latest/../latest/one": LARGE,
    "4.txt=>5.txt": "five",
    "5.txt=five": "five",
    "6.txt=>4.txt": "five",
    "d/7.txt=>d/1.txt": LARGE,
    "8.txt=>blobs/one": LARGE,
    f"{'e' * 120}/9.txt=nine": "nine",
    f"é.txt->{'e' * 120}/9.txt": "nine",
}


@both_ways
@pytest.mark.parametrize("pack", [bytes, gzip.compress])
@pytest.mark.parametrize("scheme", ["disk", "http"])
def test_links_give_the_files_that_they_lead_to(shard, publish, scheme, pack, stream):
    found = run(fl.webdataset(publish(scheme, shard(*LINKED, pack=pack)), stream=stream))
    assert [sample["txt"] for sample in found] == list(filter(None, LINKED.values()))


def test_a_scan_that_cannot_seek_follows_links_too():
    data = archive(*LINKED)
    assert by_index(Shards(), data, Pipe) == by_index(Shards(), data)
    assert digest(Shards(), data, Pipe) == digest(Shards(), data)
    other = archive(*(entry.replace("4.txt=>5", "4.txt=>2") for entry in LINKED))
    assert digest(Shards(), other) != digest(Shards(), data)


def test_a_link_joins_its_sample_wherever_it_lies():
    found = by_index(Shards(), archive("0.txt=a", "0.cls=1", "1.txt=b", "2.txt=c", "1.cls->0.cls"))
    assert [sample.get("cls") for sample in parsed(Shards(), found)] == [1, 1, None]


@pytest.mark.parametrize("form", ["indexed", "stream", "pipe"])
def test_a_link_to_nothing_matters_only_if_its_field_is_wanted(shard, form):
    def data(fields, *entries):
        path = shard(*entries, "0.wav->/gone")
        name = f"pipe:cat {path}" if form == "pipe" else path
        return fl.webdataset(name, fields, stream=form != "indexed")

    assert rows(data(["txt"], "1.txt=b", "0.txt=a", "0.id=>gone")) == [("b",), ("a",)]
    for entries in ["0.txt=a"], []:
        with pytest.raises(fl.FeedlineError, match=r"'0\.wav' is a symbolic link"):
            run(data(["wav"], *entries))


def test_a_pipe_follows_links_to_small_files_that_have_gone_by(shard):
    data = fl.webdataset(f"pipe:cat {shard('d/0.txt=a', '1.txt->d/0.txt', '2.txt->1.txt')}")
    assert [sample["txt"] for sample in run(data)] == ["a"] * 3
    for entries in [f"0.txt={LARGE}", "1.txt->0.txt"], ["1.txt->0.txt", "0.txt=a"]:
        with pytest.raises(fl.FeedlineError, match=r"'1\.txt' is a symbolic link.*--dereference"):
            run(fl.webdataset(f"pipe:cat {shard(*entries)}"))


@pytest.mark.parametrize("form", ["indexed", "stream", "pipe"])
@pytest.mark.parametrize(
    ("entries", "message"),
    [
        ("0.txt=a 1.txt->{folder}/outside.txt", "link to '/.*outside.txt'.*--dereference"),
        ("0.txt=a 1.txt->outside.txt", "link to 'outside.txt'.*--dereference"),
        ("0.txt=a 1.txt=>outside.txt", "hard link to 'outside.txt'"),
        ("0.txt=a 1.txt->../0.txt", "link to '../0.txt'"),
        ("0.txt=a 1.txt->/0.txt", "link to '/0.txt'"),
        ("0.txt=a 1.txt->1.txt", "loop"),
        ("a->b b->a 1.txt->a/0.txt", "loop"),
        ("0.txt=a 1.txt->0.txt 0.txt=b", "2 files have the name '0.txt'"),
    ],
)
def test_a_link_that_leads_to_no_one_file_is_refused(
    shard, tmp_path, monkeypatch, form, entries, message
):
    (tmp_path / "outside.txt").write_text("not in the archive")
    monkeypatch.chdir(tmp_path)
    path = shard(*entries.format(folder=tmp_path).split())
    data = fl.webdataset(f"pipe:cat {path}" if form == "pipe" else path, stream=form != "indexed")
    with pytest.raises(fl.FeedlineError, match=message):
        run(data, on_error="replace")

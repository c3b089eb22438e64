import gzip
import io
import os
import subprocess
import tarfile

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import feedline as fl
from feedline.core.errors import SampleError
from feedline.formats import tar
from feedline.formats.webdataset import DottedShards, Shards
from formats.reading import (
    PACKERS,
    Pipe,
    assert_refused,
    by_index,
    by_stream,
    digest,
    parsed,
    picked,
    records,
    samples,
)
from support import frozen, run, write_tar

SHARDS = Shards()
FORMS = [tarfile.GNU_FORMAT, tarfile.PAX_FORMAT, tarfile.USTAR_FORMAT]


def packed(files, **options):
    buffer = io.BytesIO()
    write_tar(None, files, fileobj=buffer, **options)
    return buffer.getvalue()


def labelled(labels):
    return packed({f"{label}.cls": b"%d" % label for label in labels})


def labels(data):
    return [sample["cls"] for sample in samples(SHARDS, data)]


@pytest.fixture
def gnu_tar(tmp_path, program):
    def pack(*arguments):
        command = [program("tar"), "--sort=name", "-cf", "-", *arguments]
        return subprocess.run(command, cwd=tmp_path, check=True, capture_output=True).stdout

    return pack


@pytest.mark.parametrize("stream", [False, True])
def test_shards_give_what_the_real_reader_gives(shards, stream):
    import webdataset

    stream = stream and fl.Streaming(open_files=1)
    theirs = list(webdataset.WebDataset(shards, shardshuffle=False))
    assert len(theirs) == 250
    assert run(fl.webdataset(shards, stream=stream)) == [
        {"__key__": s["__key__"], "cls": int(s["cls"]), "jpg": s["jpg"]} for s in theirs
    ]
    places = run(fl.webdataset(shards, {"shard": "__url__"}, stream=stream))
    assert places == [{"shard": sample["__url__"]} for sample in theirs]


def test_every_safe_type_is_decoded_as_the_real_reader_does(tmp_path):
    import webdataset

    grid = np.arange(6, dtype="f4").reshape(2, 3)
    written = {"__key__": "a", "cls": 7, "txt": "é", "json": {"k": [1]}}
    written |= {"npy": grid, "npz": {"g": grid}, "ten": [grid, grid[0]], "tb": [grid]}
    written |= {"id": 3, "txt.gz": "packed"}
    with webdataset.TarWriter(path := str(tmp_path / "s.tar.gz")) as writer:
        writer.write(written)
    (ours,) = run(fl.webdataset(path))
    (theirs,) = webdataset.WebDataset(path, shardshuffle=False).decode()
    assert ours.keys() == written.keys()
    assert frozen(ours) == frozen({name: theirs[name] for name in ours})


def test_cbor_is_decoded():
    (sample,) = samples(SHARDS, packed({"a.cbor": bytes.fromhex("a2 6161 01 6162 82 02 03")}))
    assert sample["cbor"] == {"a": 1, "b": [2, 3]}


def test_pickles_stay_bytes_and_labels_may_come_from_windows():
    (sample,) = samples(
        SHARDS, packed({"a.CLS": b"\xef\xbb\xbf 7\r\n", "a.pkl": b"!", "a.pth": b""})
    )
    assert sample == {"__key__": "a", "cls": 7, "pkl": b"!", "pth": b""}


def test_fields_pick_and_rename_and_the_rest_is_not_read():
    big = bytes(100_000)
    data = packed({"a.png": b"P", "a.json": big, "b.png": b"pp", "b.jpg": b"J", "b.wav": big})
    form = Shards({"image": ("jpg", "png"), "name": ("__key__",)})
    assert samples(form, data) == [{"image": b"P", "name": "a"}, {"image": b"J", "name": "b"}]

    class Counted(io.BytesIO):
        taken = 0

        def read(self, size):
            Counted.taken += size
            return super().read(size)

    picked(form, form.index(Counted(data), ""), [1, 0, 1], data, asked := [])
    assert [size for _, size in asked] == [1] * 3
    by_stream(form, data, Counted)
    assert Counted.taken < 50_000


@pytest.mark.parametrize("form", FORMS)
def test_names_follow_the_convention_in_every_tar_format(form):
    long = "ü" * 60 + "/" + "é" * (40 if form == tarfile.USTAR_FORMAT else 200)
    files = ["README", "v1.2/", "v1.2/a.jpg", "v1.2/._a.jpg", "v1.2/a.seg.PNG", "__meta__/x.json"]
    files += [f"{long}.bin", "\udcff.bin", "v1.2/b.bin", "mix 2.0.mp3"]
    assert samples(SHARDS, packed(dict.fromkeys(files, b"1"), format=form)) == [
        {"__key__": "v1.2/a", "jpg": b"1", "seg.png": b"1"},
        {"__key__": long, "bin": b"1"},
        {"__key__": "\udcff", "bin": b"1"},
        {"__key__": "v1.2/b", "bin": b"1"},
        {"__key__": "mix 2", "0.mp3": b"1"},
    ]


@pytest.mark.parametrize("stream", [False, True])
def test_keys_with_dots_are_explained_and_can_be_read(tmp_path, stream):
    files = {"mix 2.0.mp3": b"a", "mix 2.0.txt.gz": gzip.compress(b"t"), ".hidden.mp3": b""}
    shard = write_tar(tmp_path / "s.tar", {**files, "mix 2.1.mp3": b"b"})
    with pytest.raises(fl.FeedlineError, match=r"has \['0\.mp3', .*key_ends='last_dot'"):
        run(fl.webdataset(shard, ["mp3"], stream=stream))
    found = run(fl.webdataset(shard, ["mp3", "__key__"], key_ends="last_dot", stream=stream))
    assert found == [{"mp3": b"a", "__key__": "mix 2.0"}, {"mp3": b"b", "__key__": "mix 2.1"}]
    assert samples(DottedShards(), shard.read_bytes())[0]["txt.gz"] == "t"
    assert DottedShards().split(b"a.gz") == (b"a", "gz")


NAMES = st.text("ab./é" + "x" * 3, min_size=1, max_size=8) | st.just("d" * 120 + "/a.b")


@settings(max_examples=50)
@given(
    st.lists(st.tuples(NAMES, st.sampled_from([0, 1, 511, 512, 513, 9000])), max_size=6),
    st.sampled_from(FORMS),
)
def test_any_archive_gives_its_files_whether_or_not_it_can_seek(sizes, form):
    files = [(name, (name.encode() * size)[:size]) for name, size in sizes]
    data = packed(files, format=form)
    for opener in (io.BytesIO, Pipe):
        found = tar.files(opener(data), "FILE", lambda name: 10_000)
        assert [(m.name.decode(), m.data) for m in found] == [f for f in files if f[0][-1] != "/"]


@pytest.mark.parametrize("form", ["gnu", "posix", "ustar", "v7"])
def test_archives_from_gnu_tar(tmp_path, gnu_tar, form):
    (tmp_path / "d").mkdir()
    for n in range(3):
        (tmp_path / "d" / f"{n}.cls").write_text(str(n))
    (tmp_path / "d" / "link.cls").symlink_to("0.cls")
    os.link(tmp_path / "d" / "link.cls", tmp_path / "d" / "link2.cls", follow_symlinks=False)
    assert labels(gnu_tar(f"--format={form}", "./d")) == [0, 1, 2, 0, 0]


def test_a_sparse_file_is_refused(tmp_path, gnu_tar):
    with open(tmp_path / "a.bin", "wb") as file:
        file.truncate(1 << 20)
    for form in ("gnu", "posix"):
        assert_refused(SHARDS, gnu_tar(f"--format={form}", "--sparse", "a.bin"), "sparse")


@pytest.mark.parametrize("form", ["gnu", "posix"])
def test_hard_links_give_their_data_or_in_a_pipe_an_error(tmp_path, gnu_tar, form):
    names = [f"{'long' * 30}{n}.bin" for n in range(3)]
    (tmp_path / names[0]).write_bytes(b"7")
    (tmp_path / names[1]).write_bytes(b"8")
    os.link(tmp_path / names[0], tmp_path / names[2])
    small = gnu_tar(f"--format={form}", *names)
    assert [sample["bin"] for sample in samples(SHARDS, small)] == [b"7", b"8", b"7"]

    (tmp_path / names[0]).write_bytes(large := bytes(range(250)) * 50)
    data = gnu_tar(f"--format={form}", *names)
    assert by_index(SHARDS, data) == by_index(SHARDS, data, Pipe) == by_stream(SHARDS, data)
    assert digest(SHARDS, data) == digest(SHARDS, data, Pipe)
    assert parsed(SHARDS, by_stream(SHARDS, data))[2]["bin"] == large
    with pytest.raises(fl.FeedlineError, match=r"2\.bin' is a hard link.*--hard-dereference"):
        by_stream(SHARDS, data, Pipe)
    assert len(by_stream(Shards({"key": ("__key__",)}), data, Pipe)) == 3


def test_a_hard_link_to_nothing_is_refused():
    link = tarfile.TarInfo("b.cls")
    link.type, link.linkname = tarfile.LNKTYPE, "a.cls"
    assert_refused(SHARDS, link.tobuf() + bytes(1024), "'b.cls' is a hard link to 'a.cls'")


def extended(records, kind=tarfile.XHDTYPE):
    header = tarfile.TarInfo("extension")
    header.type, header.size = kind, len(records)
    return header.tobuf() + records + bytes(-len(records) % 512)


@pytest.mark.parametrize(
    ("before", "key"),
    [
        (extended(b"14 path=b.cls\n", tarfile.SOLARIS_XHDTYPE), "b"),
        (extended(b"14 path=b.cls\n8 path=\n8 size=\n"), "1"),
        (extended(b"14 path=b.cls\n") + extended(b"6 a=b\n", tarfile.XGLTYPE), "b"),
        (extended(b"16 path=b=\n.cls\n"), "b=\n"),
        (extended(b"2000011 a=%b\n" % bytes(2_000_000)), "1"),
        (extended(b"b.cls\0left over", tarfile.GNUTYPE_LONGNAME), "b"),
    ],
    ids=["Solaris", "taken back", "global", "any value", "large", "GNU"],
)
def test_extension_headers_follow_their_standards(before, key):
    (record,) = by_stream(SHARDS, before + labelled([1]))
    assert record == (key.encode(), b"", ["cls"], {"cls": b"1"})


@pytest.mark.parametrize(
    "records", [b"13 path=b.cls\n", b"15 path=b.cls\n", b"9 path b\n", b"0 a="]
)
def test_a_damaged_pax_record_gives_no_other_name(records):
    assert_refused(SHARDS, extended(records) + labelled([1]), "damaged at byte 0")


def test_only_a_global_header_may_come_last():
    first = labelled([1])[:1024]
    assert labels(first + extended(b"6 a=b\n", tarfile.XGLTYPE) + bytes(1024)) == [1]
    assert_refused(SHARDS, first + extended(b"6 a=b\n") + bytes(1024), "damaged at byte 2,048")


def test_golden_digest():
    """Saved states hold it."""
    link = tarfile.TarInfo("c.bin")
    link.type, link.linkname = tarfile.LNKTYPE, "a.bin"
    data = packed({"a.bin": bytes(range(256)) * 3, "README": b"x", "b.cls": b"1"})
    linked = data[:3584] + link.tobuf() + bytes(1024)
    assert digest(SHARDS, linked).hex() == "d6e4ea49b3ec50a92ec2b06f9bd1e850"


def test_archives_joined_end_to_end_lose_nothing():
    parts = [labelled([0, 1]), labelled([2])]
    for pack in (bytes, *PACKERS.values()):
        assert labels(b"".join(map(pack, parts))) == [0, 1, 2]


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("kind", PACKERS)
def test_compression_is_found_by_content(tmp_path, kind, stream):
    (tmp_path / "packed.tar").write_bytes(PACKERS[kind](labelled([0])))
    (tmp_path / "plain.tar.gz").write_bytes(labelled([1]))
    assert [sample["cls"] for sample in run(fl.webdataset(tmp_path, stream=stream))] == [0, 1]


@pytest.mark.parametrize("start", ["BZh91AY&SY", "\x1f\udc8b\x08\x01", "(\udcb5/\udcfd"])
def test_a_first_name_that_looks_like_a_magic_number_is_a_name(start):
    data = packed({f"{start}.cls": b"1"}, format=tarfile.GNU_FORMAT)
    assert samples(SHARDS, data) == [{"__key__": start, "cls": 1}]


def test_a_tar_cut_anywhere_is_refused():
    whole = packed({"a.bin": b"x" * 700, "é" * 80 + ".bin": bytes(9000)})
    end = 512 + 1024 + 1024 + 512 + 9216
    for length in sorted({*range(0, end + 512, 37), *range(0, end + 512, 512)}):
        assert_refused(SHARDS, whole[:length], f"cut short: it ends at byte {length:,}.*again")
    assert len(records(SHARDS, whole[: end + 512])) == 2


def test_a_size_that_lies_is_refused(monkeypatch):
    monkeypatch.setenv("FEEDLINE_MAX_RECORD_SIZE", str(2**81))
    member = tarfile.TarInfo("a.bin")
    member.size = 2**80
    for form in (tarfile.GNU_FORMAT, tarfile.PAX_FORMAT):
        assert_refused(SHARDS, member.tobuf(form) + bytes(1024), "cut short.*inside 'a.bin'")


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda data: b"!" + data[1:], "damaged at byte 0"),
        (lambda data: data[:1030] + b"!" + data[1031:], "damaged at byte 1,024"),
        (lambda data: data[:1024] + bytes(1024) + data[2048:], "damaged at byte 1,024"),
        (lambda data: data[:2048] + bytes(len(data) - 2048) + b"junk" * 200, "damaged at byte"),
        (lambda data: data[:2048] + bytes(12_288), "damaged at byte 2,048"),
        (lambda data: gzip.compress(data)[:-5], "cut short"),
        (lambda data: gzip.compress(gzip.compress(data)), "compressed twice"),
        (lambda data: b"PK\3\4" + data, "zip archive"),
        (lambda data: b"<html>" * 200, "not a tar archive.*<html>.*web page"),
        (lambda data: b"version https://git-lfs", "not a tar archive.*git lfs pull"),
    ],
)
def test_a_spoilt_tar_is_refused_with_the_cause(spoil, message):
    assert_refused(SHARDS, spoil(labelled(range(3))), message)


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ([("k.cls", b"1"), ("k.CLS", b"2")], r"'cls' comes twice: the sample has \['cls', 'cls'\]"),
        ([("k.jpg", b""), ("k.txt", b"")], r"no 'cls' for the field 'label'.*\['jpg', 'txt'\]"),
        ([("k.cls", b"cat")], "b'cat', is not what its extension says"),
    ],
)
def test_a_bad_sample_is_named(tmp_path, files, message):
    shard = write_tar(tmp_path / "s.tar", [("good.cls", b"0"), *files])
    form = Shards({"label": ("cls",)})
    with pytest.raises(SampleError, match=message) as raised:
        samples(form, shard.read_bytes())
    assert raised.value.row == 1
    with pytest.raises(fl.FeedlineError, match=f"sample 'k' of {shard}.*{message}"):
        run(fl.webdataset(shard, fields={"label": "cls"}).batch(2))


def test_a_key_may_repeat_in_another_shard_and_a_duplicate_follows_the_error_policy(tmp_path):
    write_tar(tmp_path / "a.tar", {"0.cls": b"1"})
    write_tar(tmp_path / "b.tar", [("0.cls", b"2"), ("1.cls", b"3"), ("1.cls", b"4")])
    (batch,) = run(fl.webdataset(tmp_path).batch(3), on_error="mask")
    assert batch["__valid__"].tolist() == [True, True, False]
    assert batch["cls"][:2].tolist() == [1, 2]


def test_litter_that_was_packed_is_no_sample():
    litter = ["d/Thumbs.db", "d/.ipynb_checkpoints/a-checkpoint.cls", "@eaDir/a.jpg/THUMB.jpg"]
    data = packed(dict.fromkeys([".d/a.cls", *litter, ".d/a.id"], b"1"))
    assert samples(SHARDS, data) == [{"__key__": ".d/a", "cls": 1, "id": 1}]


def test_a_headers_checksum_may_be_signed_or_large():
    name = "\udcff" * 155 + "/" + "\udcff" * 96
    member = tarfile.TarInfo(f"{name}.bin")
    member.uname = "\udcff" * 32
    header = bytearray(member.tobuf(tarfile.USTAR_FORMAT))
    for checksum in tarfile.calc_chksums(header):
        header[148:156] = b"%06o\0 " % checksum
        assert samples(SHARDS, bytes(header) + bytes(1024)) == [{"__key__": name, "bin": b""}]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"fields": "jpg"}, "list of extensions"),
        ({"key_ends": "last"}, "'first_dot' or 'last_dot'"),
    ],
)
def test_mistakes_are_refused_with_the_fix(options, message):
    with pytest.raises(fl.FeedlineError, match=message):
        fl.webdataset("a.tar", **options)

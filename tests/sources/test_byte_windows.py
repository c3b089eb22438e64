import gzip
import io
import os
import sys
from collections import Counter

import numpy as np
import psutil
import pytest

import feedline as fl
from sources.corpora import state_of
from support import frozen, run

if sys.version_info >= (3, 14):
    from compression import zstd
else:
    from backports import zstd


def windows(data, **options):
    return np.concatenate([batch["tokens"] for batch in run(data.batch(256), **options)])


def tokens(path, values, dtype="<u2"):
    np.asarray(values, dtype).tofile(path)
    return path


def saved(array, **options):
    np.lib.format.write_array(buffer := io.BytesIO(), array, **options)
    return buffer.getvalue()


def llmc(values, magic=20240520, version=1, dtype="<u2"):
    header = np.pad(np.array([magic, version, len(values)], "<i4"), (0, 253))
    return header.tobytes() + np.array(values, dtype).tobytes()


def test_files_are_weighted_by_size_and_every_start_is_as_likely(tmp_path):
    paths = [tokens(tmp_path / "a", range(8)), tokens(tmp_path / "b", range(100, 124))]
    data = fl.byte_windows(paths, 4, "uint16")
    assert len(data) == 8
    found = windows(data.repeat(2000))
    assert found.dtype == np.uint16
    assert (np.diff(found) == 1).all()
    starts = Counter(found[:, 0].tolist())
    assert sorted(starts) == [*range(5), *range(100, 121)]
    for start, count in starts.items():
        assert count == pytest.approx(4000 / 5 if start < 100 else 12_000 / 21, rel=0.15)


def test_windows_follow_only_the_seed_and_the_position(tmp_path, anywhere):
    data = fl.byte_windows(tokens(tmp_path / "a", range(60_000)), 50, "uint16")
    first, second = windows(data, epochs=2, **anywhere).reshape(2, 1200, 50)
    assert frozen(first) == frozen(np.array([sample["tokens"] for sample in run(data)]))
    assert frozen(first) == frozen(np.concatenate([b["tokens"] for b in run(data.batch(3))]))
    for other in (second, windows(data, seed=1)):
        assert len(set(first[:, 0]) & set(other[:, 0])) < 60


def test_ranks_divide_an_epoch_and_a_state_resumes_it(tmp_path):
    data = fl.byte_windows(tokens(tmp_path / "a", range(4000)), 10, "uint16")
    whole = [batch["tokens"] for batch in run(data.batch(8))]
    halves = [run(data.batch(4), rank=rank, world_size=2) for rank in (0, 1)]
    joined = [np.concatenate([a["tokens"], b["tokens"]]) for a, b in zip(*halves, strict=True)]
    assert frozen(joined) == frozen(whole)
    with fl.Loader(data.batch(8), workers=0) as loader:
        next(iter(loader))
        state = loader.state_dict()
    with fl.Loader(data.batch(8), workers=0) as loader:
        loader.load_state_dict(state)
        assert frozen([batch["tokens"] for batch in loader]) == frozen(whole[1:])
    assert state_of(data) != state_of(fl.byte_windows(tmp_path / "a", 10, ">u2"))


@pytest.mark.parametrize("stream", [False, True])
def test_a_tiny_corpus_gives_one_padded_window_and_empty_files_none(tmp_path, stream):
    paths = [tokens(tmp_path / "empty", []), tokens(tmp_path / "short", [7, 8])]
    for stride in (None, 1, 9):
        data = fl.byte_windows(paths, 4, "uint16", stride, stream=stream)
        assert windows(data).tolist() == [[7, 8, 0, 0]]


@pytest.mark.parametrize("way", ["indexed", "stream", "pipe", "gzip"])
@pytest.mark.parametrize(("length", "stride"), [(4, 4), (5, 2), (3, 7001), (90_000, 5000)])
def test_a_stride_gives_every_whole_window_in_order(tmp_path, way, length, stride):
    values = np.arange(100_003 if max(length, stride) > 10 else 1003, dtype="u4")
    path = tokens(tmp_path / "a", values, ">u4")
    if way == "gzip":
        path.write_bytes(gzip.compress(path.read_bytes(), 1))
    files = f"pipe:cat {path}" if way == "pipe" else path
    data = fl.byte_windows(files, length, ">u4", stride, stream=way == "stream")
    expected = np.lib.stride_tricks.sliding_window_view(values, length)[::stride]
    assert frozen(windows(data)) == frozen(expected.copy())


def test_a_stream_of_random_windows_is_an_epoch_of_them(tmp_path):
    path = tokens(tmp_path / "a", range(5000))
    found = windows(fl.byte_windows(path, 5, "uint16", stream=True))
    assert found.shape == (1000, 5)
    assert (np.diff(found) == 1).all()


def test_a_list_of_sizes_and_paths_is_read_and_its_sizes_are_not_needed(tmp_path):
    (tmp_path / "a b.txt").write_text("abcdefgh")
    (tmp_path / "list").write_text("8 a b.txt\n\n")
    data = fl.byte_windows(fl.file_list(tmp_path / "list"), 8)
    assert [row.tobytes() for row in windows(data)] == [b"abcdefgh"]


def test_a_dataset_may_name_the_files(tmp_path):
    names = fl.source([str(tokens(tmp_path / "a", range(40)))]).shuffle().repeat(3)
    assert windows(fl.byte_windows(names, 4, "uint16")).shape == (30, 4)


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("pack", [bytes, gzip.compress])
def test_a_npy_file_states_its_type(tmp_path, pack, stream):
    values = np.arange(24, dtype="i4")
    (tmp_path / "0").write_bytes(b"")
    (tmp_path / "1").write_bytes(pack(saved(values[:12].astype(">i4").reshape(3, 4))))
    (tmp_path / "2").write_bytes(pack(saved(values[12:], version=(2, 0))))
    in_turn = fl.Streaming(open_files=1) if stream else False
    for options in ({}, {"dtype": "int32"}):
        data = fl.byte_windows(tmp_path / "*", 6, stride=6, stream=in_turn, **options)
        assert frozen(windows(data)) == frozen(values.reshape(4, 6))


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("pack", [bytes, gzip.compress])
@pytest.mark.parametrize("kind", [(20240520, 1, "uint16"), (20240801, 7, "uint32")])
def test_the_header_of_llm_c_gives_the_type_and_no_tokens(tmp_path, kind, pack, stream):
    values = np.arange(50_000, 50_024, dtype=kind[2])
    (path := tmp_path / "a.bin").write_bytes(pack(llmc(values, *kind)))
    for options in ({}, {"dtype": kind[2]}):
        data = fl.byte_windows(path, 6, stride=6, stream=stream, **options)
        assert frozen(windows(data)) == frozen(values.reshape(4, 6))
    drawn = windows(fl.byte_windows(path, 6, stream=stream).repeat(50))
    assert np.unique(drawn).tolist() == values.tolist()


@pytest.mark.parametrize("pack", [gzip.compress, zstd.compress])
def test_compressed_text_is_found_by_content(tmp_path, monkeypatch, pack):
    text = "".join(f"{n} " for n in range(5000)).encode()
    (tmp_path / "plain").write_bytes(text)
    (tmp_path / "packed").write_bytes(pack(text))
    expected = frozen(windows(fl.byte_windows(tmp_path / "plain", 9)))
    assert frozen(windows(fl.byte_windows(tmp_path / "packed", 9))) == expected
    monkeypatch.setenv("FEEDLINE_CACHE_SIZE", "0")
    assert frozen(windows(fl.byte_windows(tmp_path / "packed", 9))) == expected


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("magic", [b"\x1f\x8b\x08\x00", b"\x28\xb5\x2f\xfd", b"x\x9c\0\0", b"BZh9"])
def test_raw_tokens_may_start_like_a_compressed_file(tmp_path, magic, stream):
    data = magic + np.random.default_rng(0).integers(0, 50_000, 998, "u2").tobytes()
    (tmp_path / "a.bin").write_bytes(data)
    assert windows(fl.byte_windows(tmp_path, 100, "uint16", 100, stream=stream)).tobytes() == data


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(
    ("files", "dtype", "message"),
    [
        ({"a": bytes(7)}, "uint16", "7 bytes, which is not a whole number of uint16"),
        ({"a": saved(np.zeros(4, "u2"))}, "uint8", "holds uint16, but dtype='uint8'"),
        ({"a": saved(np.zeros(4, "u2"))[:-2]}, None, "says that 4 items follow, but 6 bytes"),
        ({"a": saved(np.zeros(4, "u2")) * 2}, None, "several arrays"),
        ({"a": saved(np.zeros(4, "u2"))[:40]}, None, "header is damaged"),
        ({"a": saved(np.array([[1], "b"], object))}, None, "holds object, not numbers"),
        ({"a": saved(np.zeros((2, 3), order="F"))}, None, "Fortran order"),
        ({"a": saved(np.zeros(4, "u2")), "b": b"text"}, None, "b holds uint8.*type is uint16"),
        ({"a": llmc([1, 2])}, "uint8", "holds uint16, but dtype='uint8'"),
        ({"a": llmc([1, 2], 20240801, 7, "u4")}, "uint16", "holds uint32, but dtype='uint16'"),
        ({"a": llmc([1, 2])[:-2]}, "uint16", "says that 2 items follow, but 2 bytes"),
        ({"a": llmc([1, 2], version=2)}, "uint16", "llm.c.*version 2"),
        ({"a": llmc([1, 2], 20240522)}, "uint16", "llm.c.*20240522"),
        ({"a.bin": gzip.compress(bytes(99), mtime=0)[:-12]}, "uint16", "cut short"),
        ({"a.bin": zstd.compress(bytes(99))[:-3]}, "uint16", "cut short"),
        ({"a.npy": bytes(8)}, None, "no .npy header"),
        ({"a.npz": b"PK\x03\x04" + bytes(8)}, None, "zip archive"),
        ({"a.gz": gzip.compress(bytes(99), mtime=0)[:-9]}, None, "cut short"),
        ({"a": b"version https://git-lfs.github.com/spec/v1\n"}, None, "Git LFS pointer"),
    ],
)
def test_files_that_would_be_misread_are_refused(tmp_path, files, dtype, message, stream):
    for name, data in files.items():
        (tmp_path / name).write_bytes(data)
    options = {"dtype": dtype} if dtype else {}
    with pytest.raises(fl.FeedlineError, match=message):
        windows(fl.byte_windows(tmp_path / "*", 2, stride=2, stream=stream, **options))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (("a", 0), "length=0"),
        (("a", 4, "uint8", 0), "stride=0"),
        (("a", 4, "words"), "dtype='words'"),
        (("a", 4, str), "type of number"),
        (("pipe:cat a", 4), "Pass stride="),
    ],
)
def test_mistakes_are_refused_when_built(arguments, message):
    with pytest.raises(fl.FeedlineError, match=message):
        fl.byte_windows(*arguments)


@pytest.mark.parametrize("batch", [2, 200])
def test_a_file_that_shrinks_is_refused_and_one_with_a_new_mode_is_not(tmp_path, batch):
    path = tokens(tmp_path / "a", range(60_000))
    with fl.Loader(fl.byte_windows(path, 4, "uint16").batch(batch), workers=0) as loader:
        first = loader.batch_at(0)
        os.chmod(path, 0o600)
        assert frozen(loader.batch_at(0)) == frozen(first)
        os.truncate(path, 100)
        with pytest.raises(fl.FeedlineError, match="a is not what it was"):
            loader.batch_at(0)


def test_few_of_many_files_stay_open(tmp_path):
    for number in range(100):
        tokens(tmp_path / f"{number}.bin", [number] * 2000)
    before = psutil.Process().num_fds()
    with fl.Loader(fl.byte_windows(tmp_path, 2, "uint16").batch(10_000), workers=0) as loader:
        assert len(np.unique(next(iter(loader))["tokens"])) == 100
        assert psutil.Process().num_fds() <= before + 16

"""Input that asks for too much is refused early, by the name of its setting."""

import gzip
import io
import itertools
import lzma
import zlib

import pytest
from braceexpand import braceexpand
from hypothesis import given
from hypothesis import strategies as st

import feedline as fl
from feedline.storage.compression import unpacked
from feedline.storage.files import read_files
from feedline.storage.listing import braces
from feedline.storage.listing.listing import FileNames
from support import capped, run

REFUSED = """if True:
    import itertools, feedline as fl
    def refused(data, *words):
        try:
            next(iter(fl.Loader(data(), workers=0)))
        except fl.FeedlineError as error:
            assert all(word in str(error) for word in words) and len(str(error)) < 999, error
        else:
            raise AssertionError(words)
"""


def zstd_of(byte, blocks, window_bits=17):
    """A frame of blocks that each repeat a byte 128 Ki times."""
    block = lambda last: (last | 2 | 1 << 20).to_bytes(3, "little") + byte  # noqa: E731
    return (
        b"\x28\xb5\x2f\xfd\0" + bytes([window_bits - 10 << 3]) + block(0) * (blocks - 1) + block(1)
    )


def test_bombs_are_refused_under_caps_on_time_and_memory(tmp_path):
    contents = {"lines.gz": gzip.compress(b"\n" * 10**6) * 4000}  # Each is 4 GB.
    contents |= {"letters.zst": zstd_of(b"a", 32_000), "zeros.zst": zstd_of(b"\0", 32_000)}
    contents |= {f"window-{bits}.zst": zstd_of(b"\n", 1, bits) for bits in (31, 32)}
    for name, data in contents.items():
        (tmp_path / name).write_bytes(data)
    with open(tmp_path / "sparse", "wb") as file:
        file.truncate(3 * 10**9)
    program = f"""{REFUSED}
    import os
    os.chdir({str(tmp_path)!r})
    reading = lambda name: lambda: fl.source([{{"a": name}}]).read("a")
    for pattern in ("{{0..999999999}}{{0..999}}", "{{a,b}}" * 9999, "{{a,{{x{{1..9999999999}}}}}}"):
        refused(lambda: fl.text_lines("http://127.0.0.1:9/" + pattern), "FEEDLINE_MAX_NAMES")
    refused(lambda: fl.text_lines("{{a," * 99999 + "}}" * 99999), "FEEDLINE_MAX_NESTING")
    refused(reading("sparse"), "3,000,000,000 bytes", "FEEDLINE_MAX_RECORD_SIZE")
    for name in ("letters.zst", "zeros.zst", "sparse"):
        refused(lambda: fl.text_lines(fl.file_list(name)), "not a list of files")
    for name in ("window-31.zst", "window-32.zst"):
        refused(lambda: fl.text_lines(name), name, "smaller window")

    os.environ.update(
        FEEDLINE_MAX_NAMES="9999", FEEDLINE_MAX_UNPACKED_SIZE="2MB", FEEDLINE_MAX_RECORD_SIZE="9MB"
    )
    refused(lambda: fl.text_lines(fl.file_list("lines.gz")), "FEEDLINE_MAX_NAMES")
    refused(lambda: fl.text_lines(map(str, itertools.count())), "FEEDLINE_MAX_NAMES")
    refused(reading("/dev/zero"), "FEEDLINE_MAX_RECORD_SIZE")
    for name in ("lines.gz", "letters.zst"):
        for source in (fl.text_lines, lambda name: fl.byte_windows(name, 8)):
            refused(lambda: source(name), name, "FEEDLINE_MAX_UNPACKED_SIZE")
    """
    capped(program, memory=1 << 30, env={"FEEDLINE_CACHE": str(tmp_path / "cache")})


PIECES = st.sampled_from(["", "a", ",", "..", "{3..1}", "{-2..07..3}", "{1..4..0}", "{c..A..9}"])
PATTERNS = st.recursive(
    PIECES,
    lambda inner: inner.map("{{{}}}".format) | st.lists(inner, max_size=3).map("".join),
    max_leaves=6,
)


@given(PATTERNS)
def test_braces_are_counted_as_they_expand(pattern):
    assert braces.count(pattern) == len(list(braceexpand(pattern, escape=False)))


@pytest.mark.parametrize(
    "pattern", ["{a", "}{{1..99999999999}", "{1.." + "9" * 9999 + "}"], ids=range(3)
)
def test_braces_that_cannot_be_counted_are_not_expanded(pattern):
    with pytest.raises(fl.FeedlineError, match="do not pair up, or cannot be expanded"):
        braces.expand(pattern)


@pytest.mark.parametrize("scheme", ["disk", "s3"])
def test_every_way_to_name_files_is_held_to_the_limit(scheme, publish, tmp_path, monkeypatch):
    for folder, name in itertools.product("ab", "123"):
        (tmp_path / "data" / folder).mkdir(parents=True, exist_ok=True)
        (tmp_path / "data" / folder / name).touch()
    root = publish(scheme, tmp_path / "data")
    (tmp_path / "files").write_text(f"{root}/a/1\n" * 6)
    (tmp_path / "folders").write_text(f"{root}/a/\n{root}/b/\n")
    ways = [FileNames.of(f"{root}/{end}") for end in ("", "*/*", "**", "{a,b}/", "{a,b}/{1..3}")]
    ways += [FileNames.listed_in(tmp_path / name) for name in ("files", "folders")]
    for names in ways:
        monkeypatch.setenv("FEEDLINE_MAX_NAMES", "5")
        with pytest.raises(fl.FeedlineError, match=r"limit of 5 names.*FEEDLINE_MAX_NAMES"):
            names.resolve(())
        monkeypatch.setenv("FEEDLINE_MAX_NAMES", "9")  # Folders count too.
        assert len(names.resolve(())) == 6


@pytest.mark.parametrize(
    ("kind", "pack"),
    [("gzip", gzip.compress), ("zlib", zlib.compress), ("xz", lzma.compress)],
)
@pytest.mark.parametrize("setting", ["FEEDLINE_MAX_UNPACKED_SIZE", "FEEDLINE_MAX_RECORD_SIZE"])
def test_all_of_a_files_members_count_together(kind, pack, setting, monkeypatch):
    packed = pack(bytes(500)) * 2
    monkeypatch.setenv(setting, "999")
    with unpacked(io.BytesIO(packed), kind, "a") as file:
        for _ in range(2):
            with pytest.raises(fl.FeedlineError, match=setting):
                file.read()
    monkeypatch.setenv(setting, "1000")
    assert unpacked(io.BytesIO(packed), kind, "a").read() == bytes(1000)


def test_an_xz_window_of_four_gibibytes_is_refused():
    packed = bytearray(lzma.compress(b"a"))
    packed[16] = 40  # In the block's header, which ends with a checksum.
    packed[20:24] = zlib.crc32(packed[12:20]).to_bytes(4, "little")
    with pytest.raises(fl.FeedlineError, match="xz window of more than 2 GiB"):
        unpacked(io.BytesIO(packed), "xz", "a").read()


def test_a_line_of_a_list_counts_its_ending(tmp_path):
    url, path = "http://127.0.0.1:9/".ljust(65_534, "a"), tmp_path / "list"
    path.write_text(f"{url}\n")
    assert FileNames.listed_in(path).resolve(()) == [url]
    path.write_text(f"{url}a\n")
    with pytest.raises(fl.FeedlineError, match="too long for a name"):
        FileNames.listed_in(path).resolve(())


@pytest.mark.parametrize("scheme", ["disk", "http", "s3"])
def test_read_takes_a_file_up_to_the_limit(scheme, publish, tmp_path, monkeypatch):
    (tmp_path / "a").write_bytes(bytes(1000))
    data = fl.source([{"a": publish(scheme, tmp_path / "a")}]).read("a")
    monkeypatch.setenv("FEEDLINE_MAX_RECORD_SIZE", "1000")
    assert run(data) == [{"a": bytes(1000)}]
    monkeypatch.setenv("FEEDLINE_MAX_RECORD_SIZE", "999")
    with pytest.raises(fl.FeedlineError, match=r"/a is read whole.*1,000 bytes.*MAX_RECORD_SIZE"):
        run(data)


@pytest.mark.parametrize(
    "rest",
    [
        b"\r\n" + bytes(1000),
        b"Content-Encoding: gzip\r\n\r\n" + gzip.compress(bytes(1000), mtime=0),
    ],
    ids=["no length", "encoded"],
)
def test_a_reply_is_held_to_the_limit_as_it_comes(rest, proxied, tmp_path, monkeypatch):
    url, proxy = proxied("http", tmp_path)
    proxy.rule = lambda request: b"HTTP/1.1 200 OK\r\n" + rest
    assert read_files([url]) == [bytes(1000)]
    monkeypatch.setenv("FEEDLINE_MAX_RECORD_SIZE", "999")
    with pytest.raises(fl.FeedlineError, match="FEEDLINE_MAX_RECORD_SIZE"):
        read_files([url])

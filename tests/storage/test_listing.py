import errno
import gzip
import os
import subprocess
from pathlib import Path

import pytest

import feedline as fl
from feedline.storage import files
from feedline.storage.files import MissingError
from feedline.storage.listing import listing
from feedline.storage.listing.listing import FileNames
from servers import Cut

TREE = ["b.tar", "a.TAR", "a-1/z.tar", "a/é +%.tar", "a/deep/x.tar", "a/notes.txt", "a0/[1].tar"]
TREE += ["x.tfrecord-00000-of-00001"]
LITTER = [".DS_Store", "._b.tar", "_SUCCESS", "Thumbs.db", "a/desktop.ini", "__MACOSX/b.tar"]
LITTER += [".git/c.tar"]
TARS = ["a.TAR", "b.tar", "a/é +%.tar", "a-1/z.tar", "a/deep/x.tar", "a0/[1].tar"]


def write(folder, names):
    for name in names:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(os.fsencode(name))
    return folder


def resolved(names, suffixes=(".tar",), below=""):
    paths = FileNames.of(names).resolve(suffixes)
    return [path.removeprefix(f"{below}/") if below else path for path in paths]


@pytest.fixture(scope="module", params=["disk", "fsspec", "s3"])
def root(request, tmp_path_factory, publish):
    folder = write(tmp_path_factory.mktemp("tree") / "root", TREE + LITTER)
    write(folder.parent, ["root2/other.tar"])
    if request.param == "fsspec":
        return f"local://{folder}"
    return f"{publish(request.param, folder.parent)}/root"


@pytest.mark.parametrize(
    ("pattern", "expected"),
    [
        ("", TARS),
        ("a", ["a/é +%.tar", "a/deep/x.tar"]),
        ("{a0,a-1}", ["a0/[1].tar", "a-1/z.tar"]),
        ("{b.tar,a-1,b.tar}", ["b.tar", "a-1/z.tar", "b.tar"]),
        ("*.tar", ["b.tar"]),
        ("?.[tT]*", ["a.TAR", "b.tar", TREE[-1]]),
        ("a*", ["a/é +%.tar", "a/deep/x.tar", "a-1/z.tar", "a.TAR", "a0/[1].tar"]),
        ("*/", ["a/é +%.tar", "a/deep/x.tar", "a-1/z.tar", "a0/[1].tar"]),
        ("*/*.tar", ["a-1/z.tar", "a/é +%.tar", "a0/[1].tar"]),
        ("*/deep/x.tar", ["a/deep/x.tar"]),
        ("a/*", ["a/deep/x.tar", "a/notes.txt", "a/é +%.tar"]),
        ("**", sorted(TREE)),
        ("**/", TARS),
        ("**/?.tar", ["a-1/z.tar", "a/deep/x.tar", "b.tar"]),
        ("**/deep", ["a/deep/x.tar"]),
        ("a0/[1].tar", ["a0/[1].tar"]),
        ("._*", ["._b.tar"]),
        ("**/.git/*", [".git/c.tar"]),
        ("**/._*", ["._b.tar"]),
        ("**/__MACOSX/b.tar", ["__MACOSX/b.tar"]),
        ("**/[1].tar", ["a0/[1].tar"]),
    ],
)
def test_a_tree_gives_the_same_files_wherever_it_lies(root, pattern, expected):
    assert resolved(f"{root}/{pattern}", below=root) == expected


def test_suffixes_sizes_and_subfolders(root):
    assert (
        sorted(resolved(root, (), root)) == sorted(resolved(f"{root}/*", (), root)) == sorted(TREE)
    )
    assert resolved(root, ("*-of-*", ".txt"), root) == [TREE[-1], "a/notes.txt"]
    assert listing.subfolders(root) == [f"{root}/{name}" for name in ("a", "a-1", "a0")]
    walked = list(listing.walk_files(root, (".tar",)))
    assert [file.path for file in walked] == [f"{root}/{name}" for name in TARS]
    assert not files.is_remote(root) or walked == [files.stat(file.path) for file in walked]
    with pytest.raises(MissingError, match=r"No file matches .*root/c\*"):
        resolved(f"{root}/c*")
    with pytest.raises(fl.FeedlineError, match=r"has no \.zip files"):
        resolved(root, (".zip",))


def test_a_long_listing_is_paged_and_survives_a_fault(s3, proxied, tmp_path):
    url, proxy = proxied("s3", tmp_path)
    names = [f"{url}/many/{number:04}.tar" for number in range(1050)]
    files.in_parallel(lambda name: s3.put(name, b""), names)
    for pattern in ("many/", "many/*.tar"):
        proxy.reset()
        proxy.inject(None, 503)
        assert resolved(f"{url}/{pattern}") == names
        assert len(proxy.requests) == 3
        assert all("many%2F" in request.target for request in proxy.requests)


@pytest.mark.parametrize("pattern", ["", "*.tar"])
def test_a_page_that_is_cut_short_is_asked_for_again(pattern, proxied, tmp_path):
    url, proxy = proxied("s3", write(tmp_path, ["a.tar", "b.tar"]))
    proxy.inject(Cut(50))
    assert resolved(f"{url}/{pattern}", below=url) == ["a.tar", "b.tar"]
    assert len(proxy.requests) == 2


def test_a_glob_follows_no_link_in_a_circle(tmp_path):
    write(tmp_path, ["a/x.tar"])
    for name in ("up", "again"):
        (tmp_path / "a" / name).symlink_to(tmp_path)
    assert resolved(tmp_path / "**" / "*.tar", below=tmp_path) == ["a/x.tar"]


@pytest.mark.parametrize("pattern", ["*/*.tar", "**/*.tar", ""])
def test_a_folder_that_cannot_be_read_is_not_passed_over(pattern, tmp_path, monkeypatch):
    def scandir(path, real=os.scandir):
        if path.endswith("/b"):
            raise OSError(errno.EMFILE, os.strerror(errno.EMFILE))
        return real(path)

    write(tmp_path, ["a/x.tar", "b/x.tar"])
    with monkeypatch.context() as patch, pytest.raises(fl.FeedlineError, match=r"/b: .*ulimit -n"):
        patch.setattr(os, "scandir", scandir)
        resolved(f"{tmp_path}/{pattern}")


@pytest.mark.parametrize("scheme", ["", "local://"])
def test_a_folder_that_exists_is_no_pattern_within_a_glob(scheme, tmp_path):
    root = f"{scheme}{write(tmp_path, ['set[v2]/a.tar', 'setv/b.tar'])}"
    assert resolved(f"{root}/set[v2]/*.tar", below=root) == ["set[v2]/a.tar"]
    assert resolved(f"{root}/set[v3]/*.tar", below=root) == ["setv/b.tar"]


def test_a_consoles_folder_markers_are_not_files(proxied, tmp_path):
    url, proxy = proxied("s3", tmp_path)
    key = url.removeprefix("s3://bucket/")
    entries = "".join(
        f"<Contents><Key>{key}/{name}</Key><Size>{size}</Size>"
        "<LastModified>2020-01-01T00:00:00Z</LastModified></Contents>"
        for name, size in [("", 0), ("a/", 0), ("a/b/", 0), ("a/b/c", 1), ("empty", 0)]
    )
    body = f"<ListBucketResult>{entries}</ListBucketResult>"
    proxy.inject(f"HTTP/1.1 200 OK\r\nContent-Length: {len(body)}\r\n\r\n{body}".encode())
    assert resolved(f"{url}/", (), url) == ["empty", "a/b/c"]


@pytest.mark.parametrize("scheme", ["http", "s3"])
def test_named_urls_cost_no_request_each(scheme, proxied, tmp_path):
    url, proxy = proxied(scheme, write(tmp_path, ["train-000"]))
    assert resolved(f"{url}/{{000..999}}.tar") == [f"{url}/{n:03}.tar" for n in range(1000)]
    assert resolved([f"{url}/b.tar", f"{url}/a.tar"], below=url) == ["b.tar", "a.tar"]
    assert not proxy.requests
    assert len(resolved(f"{url}/train-{{000..999}}")) == 1000 and len(proxy.requests) <= 1


def test_the_web_has_queries_and_no_listings():
    signed = ["http://[::1]:9/[0].tar?a=*/", "http://[::1]:9/[1].tar?a=*/"]
    assert resolved("http://[::1]:9/[{0,1}].tar?a=*/") == signed
    for name in ("*.tar", "shards/", "shards/?SECRET", "**/a.tar"):
        with pytest.raises(fl.FeedlineError, match=r"no listings.*braces") as raised:
            resolved(f"http://127.0.0.1:9/{name}")
        assert "SECRET" not in str(raised.value)


def test_webdatasets_lists_and_variables(tmp_path, monkeypatch):
    monkeypatch.chdir(write(tmp_path, ["a 1.tar", "a 2.tar", "b::c.tar"]))
    monkeypatch.setenv("WDS_DATA", str(tmp_path))
    names = FileNames.of("${DATA}/a {2..1}.tar::pipe:cat ${DATA}/{1,2} ${HOME}::file:a%201.tar")
    monkeypatch.delenv("WDS_DATA")
    assert names.has_pipe and FileNames.of(names) is names
    assert [path.replace(f"{tmp_path}/", "") for path in names.resolve(())] == [
        *["a 2.tar", "a 1.tar", "pipe:cat 1 ${HOME}", "pipe:cat 2 ${HOME}", "a 1.tar"]
    ]
    assert resolved("b::c.tar", below=tmp_path) == ["b::c.tar"]
    with pytest.raises(fl.FeedlineError, match="WDS_DATA"):
        FileNames.of("${DATA}/a.tar")
    with pytest.raises(fl.FeedlineError, match="Pass it as a str"):
        FileNames.of(Path("s3://bucket/a.tar"))


def test_only_the_program_can_name_a_command(tmp_path, monkeypatch):
    monkeypatch.chdir(write(tmp_path, ["pipe:true"]))
    assert not any(map(files.is_pipe, resolved("*") + resolved("p*") + resolved(".", ())))
    for number, line in enumerate(["pipe:false", " 7 pipe:false"]):
        (tmp_path / str(number)).write_text(line)
    for attempt in (
        lambda: FileNames.literal(["pipe:false"], "/"),
        lambda: FileNames.literal(["{pipe:false,}"], "/").resolve(()),
        lambda: FileNames.of("{pipe:false,pipe:true}").resolve(()),
        lambda: FileNames.listed_in("pipe:false"),
        lambda: FileNames.listed_in("0").resolve(()),
        lambda: FileNames.listed_in("1").resolve(()),
    ):
        with pytest.raises(fl.FeedlineError, match="only if the program itself"):
            attempt()
    with pytest.raises(MissingError, match=r"\$\{X\}::a does not exist"):
        FileNames.literal(["${X}::a"], "/").resolve(())


NAMES = ["z.txt", "foo/a b.txt", "2024 report.txt", "é #1?.txt", "report.txt"]
PLAIN = "".join(f"{name}\n" for name in NAMES)
SIZED = "".join(f"{len(name.encode())} {name}\n" for name in NAMES)


def listed(path):
    return [data.decode() for data in files.read_files(FileNames.listed_in(path).resolve(()))]


@pytest.mark.parametrize(
    "contents",
    [
        PLAIN.encode(),
        SIZED.encode().strip(),
        SIZED.replace("\n", " \r\n\r\n").encode("utf-8-sig"),
        PLAIN.replace("\n", "\r").encode(),
        SIZED.encode("utf-16"),
        PLAIN.encode("utf-16-be"),
        f"# Made by hand\n{PLAIN}".encode(),
        PLAIN.replace("/", "\\").encode(),
        gzip.compress(SIZED.encode(), mtime=0),
        ["wc", "-c"],
        ["du", "-b"],
    ],
    ids=range(11),
)
def test_lists_as_people_make_them(contents, tmp_path):
    write(tmp_path, NAMES)
    if isinstance(contents, list):
        contents = subprocess.check_output([*contents, *NAMES], cwd=tmp_path)
    (tmp_path / "list").write_bytes(contents)
    assert listed(tmp_path / "list") == NAMES


@pytest.mark.parametrize("scheme", ["http", "s3"])
@pytest.mark.parametrize("text", [PLAIN, SIZED], ids=["plain", "sized"])
def test_a_list_may_lie_beside_remote_files_or_name_them(scheme, text, proxied, tmp_path):
    (write(tmp_path, NAMES) / "list").write_text(text + "z.txt\n" * 50)
    url, proxy = proxied(scheme, tmp_path)
    urls = FileNames.listed_in(f"{url}/list").resolve(())
    assert len(proxy.requests) < 9
    (tmp_path / "urls").write_text("\n".join(urls))
    assert listed(tmp_path / "urls")[:6] == [*NAMES, "z.txt"]


def test_a_list_is_read_late_and_falls_back_on_the_working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(write(tmp_path, ["a", "b", "lists/b"]))
    names = FileNames.listed_in("lists/list")
    monkeypatch.chdir("/")
    (tmp_path / "lists" / "list").write_text("a\nb\na")
    assert files.read_files(names.resolve(())) == [b"a", b"lists/b", b"a"]


@pytest.mark.parametrize("command", ["find data", "du -ab data", "echo data"])
def test_a_listed_folder_counts_once(command, tmp_path):
    write(tmp_path / "data", NAMES)
    (tmp_path / "list").write_bytes(subprocess.check_output(command.split(), cwd=tmp_path))
    assert sorted(listed(tmp_path / "list")) == sorted(NAMES)


@pytest.mark.parametrize(
    ("contents", "message"),
    [
        (b"z.txt\n\n1234 z.txt", r"Line 3 of .*z.txt 1,234 bytes, but it has 5\..*wc -c"),
        (b"z.txt\n5 y.txt", "Line 2 of .* names 'y.txt', which does not exist in"),
        (b"z.txt\ntotal", "Line 2 .* 'total'"),
        (b"\n \n", "is empty"),
        (b"# only this\n", "is empty"),
        (b"a.jpg" + bytes(507), "not a list of files"),
        ("z.txt\n\ud800".encode("utf-16", "surrogatepass") + b"\xff\xff", "not a list of files"),
    ],
)
def test_a_wrong_list_is_refused_by_its_line(contents, message, tmp_path):
    (write(tmp_path, NAMES) / "list").write_bytes(contents)
    with pytest.raises(fl.FeedlineError, match=message):
        listed(tmp_path / "list")

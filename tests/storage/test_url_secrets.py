"""Passwords, tokens and signatures are in nothing that Feedline says or keeps."""

import json
import logging
import pickle
import traceback

import pytest

import feedline as fl
import servers
from feedline.cli.main import app
from feedline.storage.files import open_file, read_files
from feedline.storage.remote import buckets, replies
from support import run, write_tar

SECRET = "hush-hush"


@pytest.fixture(autouse=True)
def little_patience(monkeypatch):
    monkeypatch.setattr(replies, "FIRST_PAUSE", 0.001)
    monkeypatch.setenv("FEEDLINE_IO_RETRIES", "1")
    yield
    buckets._client.cache_clear()


def failure(attempt, *arguments):
    """All that a traceback would print of the error and its causes."""
    with pytest.raises(fl.FeedlineError) as raised:
        attempt(*arguments)
    said = "".join(traceback.format_exception(raised.value, limit=0))
    assert "hush" not in said
    return said


def signed(url):
    return url.replace("://", f"://me:{SECRET}@") + f"?sig={SECRET}"


def test_a_whole_run_keeps_and_says_none(proxied, tmp_path, folder, caplog, capfd):
    caplog.set_level(logging.DEBUG, "feedline")
    for name in "ab":  # On two hosts, so that no folder holds both.
        write_tar(tmp_path / f"{name}.tar", {f"{name}.cls": b"1", f"{name}2.cls": b"bad"})
    (first, hub), (target, _), (second, _) = (proxied("http", tmp_path / f"{n}.tar") for n in "aab")
    moved = f"HTTP/1.1 302 Found\r\nLocation: {signed(target)}\r\nConnection: close\r\n\r\n"
    hub.rule = lambda request: moved.encode()
    urls, index = [signed(first), signed(second)], tmp_path / "index"
    app(["index", *urls, "--output", str(index), "--workers", "0"], standalone_mode=False)
    kept = [index.read_bytes()]
    fields = {"cls": "cls", "url": "__url__"}
    pipes = [f"pipe:cat {tmp_path}/a.tar # {urls[0]} --token {SECRET}"]
    for data in (
        fl.webdataset(urls, fields=fields, index=index).cache(name="kept"),
        fl.webdataset(urls, fields=fields, stream=True),
        fl.webdataset(pipes, fields=fields),
    ):
        with fl.Loader(data.batch(1), workers=0, on_error="mask") as loader:
            kept += [pickle.dumps([batch, loader.state_dict()]) for batch in loader]
            kept += [repr([loader.stats(), data, loader]).encode()]
        assert "a2" in failure(run, data)
    for path in folder.rglob("*"):
        kept += [bytes(path), path.read_bytes() if path.is_file() else b""]
    assert "a.tar" in caplog.text and list(folder.glob("records/*/*.sqlite"))
    assert b"hush" not in b"".join(kept) + "".join([caplog.text, *capfd.readouterr()]).encode()


@pytest.mark.parametrize(
    "fault", [403, 503, servers.Cut(), b"HTTP/1.1 302 Go\r\nLocation: ?hush\r\n\r\n"]
)
def test_a_redirects_target_is_never_named(fault, proxied, tmp_path):
    (url, hub), (target, store) = proxied("http", tmp_path), proxied("http", tmp_path)
    moved = f"HTTP/1.1 302 Found\r\nLocation: {signed(target + SECRET)}\r\n\r\n"
    hub.rule, store.rule = lambda request: moved.encode(), lambda request: fault
    assert url in failure(read_files, [url]) and store.requests


@pytest.mark.parametrize(
    ("url", "settings", "words"),
    [
        (f"s3://me:{SECRET}@bucket/a", {}, "bucket's name alone"),
        (f"s3://me:hush/{SECRET}@bucket/a", {}, "bucket's name alone"),
        (f"az://container?sig={SECRET}", {}, "bucket's name alone"),
        ("s3://my bucket/a", {}, "bucket's name alone"),
        ("s3://bucket/a//b", {}, "takes no key with //"),
        (f"az://container/a?sv=1&sig={SECRET}", {}, "Gave up"),
        ("s3://bucket/a", {"AWS_SESSION_TOKEN": f"{SECRET}\n"}, "line break"),
        ("s3://bucket/a", {"AWS_ENDPOINT_URL": "127.0.0.1:9"}, "starts with https://"),
        (
            "gs://bucket/a",
            {"GOOGLE_SERVICE_ACCOUNT_KEY": json.dumps(json.dumps({"id": SECRET}))},
            "service account",
        ),
    ],
)
def test_wrong_names_and_settings_for_buckets(url, settings, words, monkeypatch):
    buckets._client.cache_clear()
    for name, value in settings.items():
        monkeypatch.setenv(name, value)
    assert words in failure(read_files, [url])


def test_urls_in_the_wrong_place(tmp_path):
    url = signed("http://127.0.0.1:9/a.tar")
    (listed := tmp_path / "urls.txt").write_text(f"{url}\n" * 20)
    for source in (fl.webdataset, fl.tfrecord, fl.parquet, fl.jsonl):
        assert "fl.file_list" in failure(run, source(listed))
    assert "not a str" in failure(fl.source, url)
    names = fl.source([{"url": url, "label": 0}])
    assert "['label', 'url']" in failure(run, fl.webdataset(names, stream=True))
    assert "hush" not in repr(fl.file_list(url))


@pytest.mark.parametrize("password", [SECRET, "hush/hush", "hush@hush", "hush*?", "hush{hush"])
def test_a_url_without_a_scheme(password, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    name = f"me:{password}@127.0.0.1/a.tar"
    (tmp_path / "list").write_text(f"{name}\n")
    for data in (
        *(fl.webdataset(files) for files in (name, f"//{name}", "list", fl.source([name]))),
        *(fl.jsonl(fl.file_list(path), stream=True) for path in (name, "list")),
        fl.webdataset("list", index=name),
        fl.jsonl("list"),
        fl.image_folder(name),
        fl.presets.mnist(name).data,
        fl.source([{"file": name}]).read("file"),
        fl.source([name]).map(open),
    ):
        failure(run, data)
    failure(lambda: run(fl.source([0]), service=f"me:{password}@127.0.0.1:9"))
    failure(fl.broadcast.Receiver, f"me:{password}@127.0.0.1:9")


def test_a_url_without_a_scheme_beside_a_remote_list(publish, tmp_path):
    (tmp_path / "list").write_text("list\n" * 3 + f"me:{SECRET}@127.0.0.1/a.txt")
    for scheme in ("http", "s3"):
        files = fl.file_list(f"{publish(scheme, tmp_path)}/list")
        assert "127.0.0.1/a.txt" in failure(run, fl.text_lines(files))


def test_a_real_name_with_a_colon_and_an_at_sign_is_shown(tmp_path):
    (tmp_path / "12:30").mkdir()
    assert "12:30/a@2x.png" in failure(read_files, [f"{tmp_path}/12:30/a@2x.png"])


def test_a_file_system_may_repeat_the_password():
    import fsspec

    class Strict(fsspec.AbstractFileSystem):
        protocol = "strict"

        def info(self, path):
            raise PermissionError("hush/1 is wrong")

    fsspec.register_implementation("strict", Strict, clobber=True)
    assert "... is wrong" in failure(read_files, ["strict://me:hush%2F1@host/a"])


@pytest.mark.parametrize(
    "command",
    [
        "echo $MY_TOKEN is refused",
        f"set -- --api-key {SECRET}-2; echo $2 is refused",
        "printf 'http://host/?a=%09000d&b=hu%s\\nit is refused' 0 sh",
        "printf '> Authorization: AWS4 a=b, c=hu%s\\r\\n\\33[2J is refused' sh",
    ],
)
def test_a_command_may_repeat_a_secret(command, monkeypatch):
    monkeypatch.setenv("MY_TOKEN", SECRET)
    with open_file(f"pipe:({command}) >&2; false") as file:
        said = failure(file.read)
    assert said.endswith(" is refused\n") and "\x1b" not in said

"""Servers that are slow, faulty or odd."""

import asyncio
import contextlib
import gzip
import os
import select
import socket
import subprocess
import traceback
import zlib
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import feedline as fl
import servers
from feedline.storage import parallel
from feedline.storage.files import MissingError, open_file, read_files, read_ranges, stat
from feedline.storage.remote import connections, replies
from servers import Cut, Stall
from support import wait_until

DATA = np.random.default_rng(0).bytes(2_000_000)
both = pytest.mark.parametrize("scheme", ["http", "s3"])


@pytest.fixture(autouse=True)
def little_patience(monkeypatch):
    monkeypatch.setattr(replies, "FIRST_PAUSE", 0.001)
    monkeypatch.setenv("FEEDLINE_IO_RETRIES", "4")


@pytest.fixture
def path(tmp_path):
    (tmp_path / "a").write_bytes(DATA)
    return tmp_path / "a"


def streamed(url):
    with open_file(url) as file:
        return b"".join(iter(lambda: file.read(50_000), b""))


READERS = {
    "stream": lambda file: streamed(file.path),
    "whole": lambda file: read_files([file.path])[0],
    "range": lambda file: read_ranges([(file, 0, file.size)])[0],
}
every_reader = pytest.mark.parametrize("read", READERS.values(), ids=READERS)


def answer(body, *headers, status="200 OK"):
    return (
        "\r\n".join([f"HTTP/1.1 {status}", "Connection: close", *headers, "", ""]).encode() + body
    )


def chunked(body, ended=True):
    pieces = [body[at : at + 70_001] for at in range(0, len(body), 70_001)]
    framed = b"".join(b"%x;x=y\r\n%b\r\n" % (len(piece), piece) for piece in pieces)
    return answer(framed + b"0\r\nA: b\r\n\r\n" * ended, "Transfer-Encoding: chunked")


@both
@every_reader
def test_faults_are_retried_and_continue_by_range(proxied, path, scheme, read):
    url, proxy = proxied(scheme, path)
    file = stat(url)
    proxy.inject(Cut(300_000), 503, Cut(), 429, *[Cut(200_000), 500] * 6)
    assert read(file) == DATA
    assert proxy.bytes < 1.5 * len(DATA)
    starts = [int(r.headers.get("range", "bytes=0")[6:].split("-")[0]) for r in proxy.requests]
    assert max(starts) > len(DATA) // 2


@both
@pytest.mark.parametrize("stall", [Stall(), Stall(500_000)])
def test_a_stalled_server_is_asked_again(proxied, path, scheme, stall, monkeypatch):
    monkeypatch.setenv("FEEDLINE_IO_TIMEOUT", "0.3")
    monkeypatch.setenv("FEEDLINE_IO_RETRIES", "20")
    url, proxy = proxied(scheme, path)
    file = stat(url)
    for read in (READERS["range"], READERS["stream"]):
        proxy.inject(stall)
        assert read(file) == DATA


@both
@every_reader
def test_a_file_that_stays_short_is_an_error(proxied, path, scheme, read):
    url, proxy = proxied(scheme, path)
    file = stat(url)
    proxy.inject(Cut(700_000))
    proxy.rule = lambda request: Cut(0)
    with pytest.raises(fl.FeedlineError, match=r"Gave up on .*/a after attempt 5.*at byte"):
        read(file)


@both
def test_pauses_grow_and_refusals_are_not_retried(proxied, path, scheme, monkeypatch):
    url, proxy = proxied(scheme, path)
    for status, kind in ((403, fl.FeedlineError), (404, MissingError)):
        proxy.reset()
        proxy.inject(status)
        with pytest.raises(kind, match=r"403|does not exist"):
            open_file(url)
        assert len(proxy.requests) == 1
    pauses = []
    monkeypatch.setattr(replies, "time", type("Clock", (), {"sleep": pauses.append}))
    proxy.inject(503, 503, 503, 503)
    assert stat(url).size == len(DATA)
    assert len(pauses) == 4 and pauses[3] > 2 * pauses[0]
    if scheme == "http":
        proxy.inject(answer(b"", "Retry-After: 7", status="429 Slow Down"))
        stat(url)
        dates = [
            "Date: Sun, 06 Nov 1994 08:49:37 GMT",
            "Retry-After: Sun, 06 Nov 1994 08:49:46 GMT",
        ]
        for headers in (dates, ["Retry-After: " + "9" * 5000], ["Retry-After: soon"]):
            proxy.inject(answer(b"", *headers, status="503 Busy"))
            stat(url)
        assert pauses[4:7] == [7, 9, 60] and pauses[7] < 1


@both
def test_a_file_replaced_during_a_fault_is_refused(proxied, path, scheme, request):
    url, proxy = proxied(scheme, path)
    proxy.inject(Cut(300_000))
    with open_file(url) as file:
        assert file.read(10) == DATA[:10]
        path.with_name("b").write_bytes(DATA[::-1])
        os.utime(path.with_name("b"), (1, 1))
        path.with_name("b").replace(path)
        if scheme == "s3":
            request.getfixturevalue("s3").put(url, DATA[::-1])
        with pytest.raises(fl.FeedlineError, match="has changed"):
            file.read()


@both
def test_ranges_are_merged_and_in_flight_together_on_kept_connections(proxied, path, scheme):
    url, proxy = proxied(scheme, path)
    file, starts = stat(url), range(0, len(DATA), 100_000)
    ranges = [(file, start + more, 10) for more in (1000, 0) for start in starts]
    proxy.delay = 0.2
    for _ in range(2):
        proxy.reset()
        assert read_ranges(ranges) == [DATA[at : at + 10] for _, at, _ in ranges]
        assert (len(proxy.requests), proxy.bytes) == (20, 20 * 1010)
        assert proxy.most_at_once >= 10
    assert proxy.connections < 10


def test_a_buckets_ranges_take_no_threads_and_pass_through_faults(proxied, path, monkeypatch):
    url, proxy = proxied("s3", path)
    ranges = [(file, at, 1000) for file in [stat(url)] for at in range(0, len(DATA), 100_000)]
    expected = [DATA[at : at + 1000] for _, at, _ in ranges]
    with monkeypatch.context() as patch:
        patch.delattr(parallel, "threading")
        assert read_ranges(ranges) == expected
    proxy.inject(None, 503, Cut(50), Cut(), 429)
    assert read_ranges(ranges) == expected
    for size in (200_000, 1_500_000):
        long = [(ranges[0][0], 300_000, size), *ranges[:2]]
        assert read_ranges(long) == [DATA[300_000:][:size], *expected[:2]]

    async def in_a_notebook():
        return read_ranges(ranges)

    assert asyncio.run(in_a_notebook()) == expected
    with pytest.raises(fl.FeedlineError, match="has changed"):
        read_ranges([(file._replace(version="older"), *span) for file, *span in ranges])
    with pytest.raises(MissingError, match="absent0"):
        read_files([f"{url}absent{n}" for n in range(4)] + [url])


def test_many_files_are_read_within_the_bound_through_faults(proxied, tmp_path):
    contents = [DATA[n : n + 97 * n] for n in range(300)]
    for number, data in enumerate(contents):
        (tmp_path / str(number)).write_bytes(data)
    url, proxy = proxied("http", tmp_path)
    urls = [f"{url}/{number}" for number in range(300)]
    proxy.delay = 0.02
    assert read_files(urls) == contents
    assert [request.method for request in proxy.requests] == ["GET"] * 300
    proxy.inject(*[None, 503, Cut(50), None, Cut(), chunked(b"", ended=False)[:9]] * 10)
    assert read_files(urls) == contents
    assert proxy.most_at_once <= parallel.AT_ONCE


def test_an_idle_connection_that_was_closed_is_no_fault(proxied, path, monkeypatch):
    monkeypatch.setenv("FEEDLINE_IO_RETRIES", "0")
    url, proxy = proxied("http", path)
    file = stat(url)
    for read in READERS.values():
        proxy.drop_connections()
        assert read(file) == DATA


@both
def test_a_stream_is_one_request_that_reads_little_ahead(proxied, tmp_path, scheme):
    (tmp_path / "a").write_bytes(DATA * 12)
    url, proxy = proxied(scheme, tmp_path / "a")
    with open_file(url) as file:
        assert file.read(512) == DATA[:512]
        file.seek(0)
        file.seek(200_000)
        assert file.read(9) == DATA[200_000:200_009]
    wait_until(lambda: not proxy._clients)
    assert len(proxy.requests) == 1 and proxy.bytes < 4 * len(DATA)


def test_a_server_without_ranges_serves_streams_alone(proxied, path):
    url, proxy = proxied("http", path)
    url = url.replace(proxy.url, f"{proxy.url}/no-ranges")
    file = stat(url)
    proxy.inject(Cut(300_000), Cut(100), Cut(900_000))
    assert streamed(url) == DATA == READERS["range"](file)
    with open_file(url) as opened:
        assert not opened.seekable()
    with pytest.raises(fl.FeedlineError, match=r"range requests\. Pass stream=True"):
        read_ranges([(file, 5, 5)])


@both
def test_one_whole_reply_to_a_range_request_is_a_passing_fault(proxied, path, scheme):
    url, proxy = proxied(scheme, path)
    file = stat(url)
    page = answer(b"<html>", "Content-Length: 6")
    for reply in (answer(DATA, f"Content-Length: {len(DATA)}"), page):
        for start in (5, 0):
            proxy.inject(reply)
            assert read_ranges([(file, start, 5)]) == [DATA[start : start + 5]]
        proxy.inject(Cut(300_000), reply)
        assert streamed(url) == DATA
    if scheme == "http":
        proxy.inject(page)
        assert stat(url) == file
    proxy.reset()
    proxy.rule = lambda request: answer(
        DATA, f"Content-Length: {len(DATA)}", f"ETag: {file.version}"
    )
    with pytest.raises(fl.FeedlineError, match=r"range requests\. Pass stream=True"):
        read_ranges([(file, 5, 5)])
    assert len(proxy.requests) == 4


def test_an_end_that_only_a_closed_connection_marks_must_come_twice(proxied, path, monkeypatch):
    monkeypatch.setenv("FEEDLINE_IO_RETRIES", "0")
    url, proxy = proxied("http", path)
    stat(url)  # So that the first read is in a burst.
    proxy.rule = lambda request: answer(DATA)
    for read in (lambda: read_files([url])[0], lambda: streamed(url)):
        proxy.inject(answer(DATA[:1000]), answer(DATA[:90_000]))
        assert read() == DATA
    monkeypatch.setenv("FEEDLINE_IO_RETRIES", "1")
    extent = f"Content-Range: bytes 0-{len(DATA) - 1}/*"
    proxy.inject(answer(DATA[:1000], extent, status="206 Partial"))
    assert streamed(url) == DATA


@pytest.mark.parametrize("reply", [chunked(DATA), answer(DATA)], ids=["chunks", "until closed"])
def test_a_file_of_no_stated_length_is_a_stream(proxied, path, reply):
    url, proxy = proxied("http", path)
    stat(url)  # So that the first read is in a burst.
    proxy.rule = lambda request: b"HTTP/1.1 103 Early Hints\r\n\r\n" + reply
    assert read_files([url]) == [streamed(url)] == [DATA]
    with pytest.raises(fl.FeedlineError, match=r"length is not known.*stream=True"):
        read_ranges([(stat(url), 0, 5)])


def test_cut_chunks_are_no_end_and_must_come_again_unchanged(proxied, path):
    url, proxy = proxied("http", path)
    proxy.inject(chunked(DATA[:200_000], ended=False), chunked(DATA))
    assert streamed(url) == DATA
    for other in (DATA[::-1], DATA[:100]):
        proxy.inject(chunked(DATA[:200_000], ended=False))
        proxy.rule = lambda request, other=other: chunked(other)
        with pytest.raises(fl.FeedlineError, match=r"has changed|ends early"):
            streamed(url)


def test_a_server_may_give_less_of_a_range_but_not_another(proxied, path):
    url, proxy = proxied("http", path)

    def part(request, shift=0):
        start = int(request.headers.get("range", "=0-").split("=")[1].split("-")[0]) + shift
        body = DATA[start : start + 300_000]
        extent = f"Content-Range: bytes {start}-{start + len(body) - 1}/{len(DATA)}"
        return answer(body, extent, f"Content-Length: {len(body)}", status="206 Partial")

    proxy.rule = part
    file = stat(url)
    assert [read(file) for read in READERS.values()] == [DATA] * 3
    proxy.rule = lambda request: part(request, shift=1)
    with pytest.raises(fl.FeedlineError, match="other bytes"):
        read_ranges([(file, 9, 9)])


def test_an_encoded_file_is_decoded_unless_it_is_named_as_compressed(proxied, path, s3):
    url, proxy = proxied("http", path)
    packed = gzip.compress(b"contents")
    length = f"Content-Length: {len(packed)}"
    proxy.rule = lambda request: answer(packed, "Content-Encoding: gzip", length)
    for name in ("encoded", "encoded.gz"):
        s3.store.put(name, packed, attributes={"Content-Encoding": "gzip"})
    for name in (url, "s3://bucket/encoded"):
        assert read_files([name, f"{name}.gz"]) == [streamed(name), packed] == [b"contents", packed]
        assert read_ranges([(stat(f"{name}.gz"), 0, 5)]) == [packed[:5]]
        with pytest.raises(fl.FeedlineError, match="stream=True"):
            read_ranges([(stat(name), 0, 5)])
    raw_zstd = b"\x28\xb5\x2f\xfd\x20\x08\x41\0\0contents"
    for name, body in {"deflate": zlib.compress(b"contents"), "zstd": raw_zstd}.items():
        proxy.inject(answer(body, f"Content-Encoding: {name}", f"Content-Length: {len(body)}"))
        assert streamed(url) == b"contents"
    proxy.inject(answer(b"?", "Content-Encoding: br"))
    with pytest.raises(fl.FeedlineError, match="encoded as 'br'"):
        streamed(url)


def test_redirects_are_followed_once_and_take_no_password_along(proxied, path):
    (url, hub), (target, store) = proxied("http", path), proxied("http", path)
    hub.rule = lambda request: answer(b"", f"Location: {target}?sig=a%2Fb", status="302 Found")
    file = stat(url.replace("://", "://me:p%40ss@"))
    for _ in range(2):
        assert read_ranges([(file, 7, 2), (file, 900_000, 2)]) == [DATA[7:9], DATA[900_000:900_002]]
    assert [request.headers["authorization"] for request in hub.requests] == ["Basic bWU6cEBzcw=="]
    assert all(r.target.endswith("?sig=a%2Fb") for r in store.requests)
    assert not any("authorization" in request.headers for request in store.requests)
    store.inject(403, 403)  # The signature has expired.
    assert read_ranges([(file, 7, 2)]) == [DATA[7:9]]
    for location in ("a", "file:///etc/hostname"):
        hub.rule = lambda request, to=location: answer(b"", f"Location: {to}", status="307 Go")
        with pytest.raises(fl.FeedlineError, match="redirects in a circle, or"):
            stat(url)


def test_a_password_follows_a_redirect_to_its_own_server(proxied, path):
    url, proxy = proxied("http", path)
    proxy.inject(answer(b"", f"Location: {url}", status="301 Moved"))
    assert streamed(url.replace("://", "://me:%FF@") + "-old") == DATA
    assert [request.headers["authorization"] for request in proxy.requests] == [
        "Basic bWU6/w=="
    ] * 2


@pytest.mark.parametrize(
    "reply",
    [
        answer(b"ab", "Content-Length: 2", "Content-Length: 1"),
        answer(b"1\r\na\r\n0\r\n\r\n", "Transfer-Encoding: gzip, chunked"),
        answer(b"1\r\na\r\n-1\r\n\r\n", "Transfer-Encoding: chunked"),
    ],
    ids=["two lengths", "another coding", "a negative chunk"],
)
def test_a_body_whose_end_is_in_doubt_is_not_taken(proxied, path, reply):
    url, proxy = proxied("http", path)
    proxy.inject(answer(b"ab", "Content-Length: 2", "Content-Length: 2"))
    assert streamed(url) == b"ab"
    proxy.rule = lambda request: reply
    with pytest.raises(fl.FeedlineError, match="not valid HTTP"):
        streamed(url)


@pytest.mark.parametrize("form", ["https://me:SECRET@{}", "socks5://me:SECRET@{}", "{}SECRET"])
def test_a_proxy_of_another_kind_is_refused_and_sent_nothing(proxied, path, form, monkeypatch):
    url, proxy = proxied("http", path)
    monkeypatch.setenv("no_proxy", "localhost")
    monkeypatch.setenv("http_proxy", form.format(proxy.url.removeprefix("http://")))
    with pytest.raises(fl.FeedlineError, match="http_proxy is not of the form") as raised:
        stat(url)
    assert not proxy.connections and "SECRET" not in str(raised.value)


def test_a_signed_url_is_read_as_it_was_signed(s3):
    import datetime

    import obstore

    s3.put("signed/a b+é=", DATA)
    url = obstore.sign(s3.store, "GET", "signed/a b+é=", datetime.timedelta(minutes=9))
    assert [read(stat(url)) for read in READERS.values()] == [DATA] * 3
    with pytest.raises(fl.FeedlineError, match=r"403 \(SignatureDoesNotMatch\).*expired"):
        stat(url.replace("Expires=540", "Expires=541"))


def tunnel(listener, port):
    """Joins one client to that port until either closes, and gives the client's request."""
    listener.settimeout(60)
    with listener.accept()[0] as client, socket.create_connection(("127.0.0.1", port)) as server:
        head = client.recv(9999)
        client.sendall(b"HTTP/1.1 200 OK\r\n\r\n")
        with contextlib.suppress(ConnectionError):
            while data := (ready := select.select([client, server], [], [])[0][0]).recv(65536):
                (server if ready is client else client).sendall(data)
    return head


def test_https_needs_a_trusted_certificate_and_may_pass_a_proxy(
    program, nginx, tmp_path, path, monkeypatch
):
    make = "req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -keyout key -out cert"
    make += " -subj /CN=test -addext subjectAltName=IP:127.0.0.1"
    make += " -addext basicConstraints=CA:FALSE"  # obstore takes no authority for a server.
    subprocess.run([program("openssl"), *make.split()], cwd=tmp_path, check=True)
    keys = f"ssl_certificate {tmp_path}/cert; ssl_certificate_key {tmp_path}/key;"
    with servers.Nginx(tmp_path / "nginx", listen="ssl", directives=keys) as server:
        url = server.publish(path).replace("http:", "https:")
        with pytest.raises(fl.FeedlineError, match=r"not trusted.*SSL_CERT_FILE"):
            stat(url)
        for wrong in ("absent", "key"):
            monkeypatch.setenv("SSL_CERT_FILE", str(tmp_path / wrong))
            with pytest.raises(fl.FeedlineError, match=r"^SSL_CERT_FILE=.*PEM"):
                stat(url)
        monkeypatch.delenv("SSL_CERT_FILE")
        monkeypatch.setenv("AWS_ENDPOINT_URL", endpoint := server.url.replace("http:", "https:"))
        monkeypatch.setenv("AWS_CA_BUNDLE", str(tmp_path / "cert"))
        assert streamed(url.replace(f"{endpoint}/", "s3a://")) == DATA
        monkeypatch.setenv("SSL_CERT_FILE", str(tmp_path / "cert"))
        file = stat(url)
        ranges = [(file, 200_000 * n, 16_000 * n + 1) for n in range(8)]
        for _ in range(3):
            assert read_ranges(ranges) == [DATA[at : at + size] for _, at, size in ranges]
        assert streamed(url) == DATA
        connections._close_idle()
        with socket.create_server(("127.0.0.1", 0)) as proxy, ThreadPoolExecutor() as pool:
            monkeypatch.setenv("no_proxy", "localhost")
            monkeypatch.setenv("https_proxy", f"me:pass@127.0.0.1:{proxy.getsockname()[1]}")
            head = pool.submit(tunnel, proxy, server.port)
            try:
                assert streamed(url) == DATA
            finally:
                connections._close_idle()
        assert head.result().startswith(b"CONNECT 127.0.0.1:%d " % server.port)
        assert b"Proxy-Authorization: Basic bWU6cGFzcw==" in head.result()


def test_http_proxy_is_used_unless_the_host_is_excepted(proxied, nginx, path, monkeypatch):
    url, proxy = proxied("http", path)
    with servers.reserve_port() as nobody:
        url = url.replace(proxy.url, f"http://127.0.0.1:{nobody.getsockname()[1]}")
        monkeypatch.setenv("http_proxy", proxy.url.replace("://", "://me:pass@"))
        with pytest.raises(fl.FeedlineError, match="refused"):
            stat(url)
        monkeypatch.setenv("no_proxy", "localhost")
        assert streamed(url) == DATA
        assert (
            proxy.requests[0].target == url and "proxy-authorization" in proxy.requests[0].headers
        )
        monkeypatch.setenv("https_proxy", proxy.url)
        proxy.rule = lambda request: 407
        with pytest.raises(fl.FeedlineError, match=r"^Cannot reach.*https_proxy answered 407"):
            stat(url.replace("http:", "https:"))


@pytest.mark.parametrize(
    "fault", [403, 404, 416, 503, Cut(), b"nonsense\r\n\r\n", answer(b"SECRET", status="400 Bad")]
)
def test_secrets_are_in_no_message(proxied, path, fault):
    url, proxy = proxied("http", path)
    file = stat(url.replace("://", "://me:SECRET@") + "?token=SECRET")
    proxy.rule = lambda request: fault
    for read in (*READERS.values(), lambda file: fl.webdataset(file.path + "{").__len__()):
        with pytest.raises(fl.FeedlineError, match="/a") as raised:
            read(file)
        assert "SECRET" not in "".join(traceback.format_exception(raised.value, limit=0))


def test_wrong_keys_are_named_but_not_shown(s3, monkeypatch):
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "hidden")
    with pytest.raises(fl.FeedlineError, match=r"403.*AWS_SECRET_ACCESS_KEY") as raised:
        open_file("s3://bucket/ready")
    assert "hidden" not in str(raised.value)


@pytest.mark.parametrize("scheme", ["gs", "az"])
def test_other_clouds_read_from_a_server_that_answers_as_they_do(
    scheme, proxied, path, monkeypatch
):
    """Both read objects with plain GET and HEAD. nginx checks no signature, and lists nothing."""
    url, proxy = proxied("http", path)
    monkeypatch.setenv({"gs": "GOOGLE_BASE_URL", "az": "AZURE_STORAGE_ENDPOINT"}[scheme], proxy.url)
    file = stat(url.replace(f"{proxy.url}/", f"{scheme}://"))
    proxy.inject(503, Cut(300_000))
    assert [read(file) for read in READERS.values()] == [DATA] * 3
    with pytest.raises(MissingError):
        stat(f"{file.path}bsent")

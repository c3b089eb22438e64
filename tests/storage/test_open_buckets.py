"""Public buckets, and those in another region. No client here may ask a metadata address."""

import io
import os

import pytest
from obstore.exceptions import GenericError

import feedline as fl
import servers
from feedline.storage.files import read_files, stat, write_file
from feedline.storage.remote import aws, buckets, remote, replies

URL = "s3://bucket/a"
LISTING = b"<ListBucketResult></ListBucketResult>"


def answer(request, status, body, region=""):
    head = f"HTTP/1.1 {status} X\r\nContent-Length: {len(body)}\r\nConnection: close\r\n"
    head += 'ETag: "tag"\r\nLast-Modified: Thu, 01 Jan 2026 00:00:00 GMT\r\n'
    head += f"x-amz-bucket-region: {region}\r\n" * bool(region)
    return f"{head}\r\n".encode() + body * (request.method != "HEAD")


def served(request):
    return answer(request, 200, LISTING if "list-type" in request.target else b"data")


def refused(request, status, code, region=""):
    return answer(request, status, f"<Error><Code>{code}</Code></Error>".encode(), region)


@pytest.fixture
def store(monkeypatch):
    """It answers every request itself, by its `rule`."""
    assert os.environ["AWS_EC2_METADATA_DISABLED"] == "true"
    monkeypatch.setattr(replies, "FIRST_PAUSE", 0.001)
    with servers.Proxy("") as server:
        server.rule = served
        monkeypatch.setenv("AWS_ENDPOINT_URL", server.url)
        yield server


USES = {
    "read": lambda: read_files([URL]) == [b"data"],
    "stat": lambda: stat(URL).size == 4,
    "list": lambda: remote.list_folder("s3://bucket", deep=False) == ([], []),
    "write": lambda: write_file(URL, io.BytesIO(b"data")) is None,
}


@pytest.mark.parametrize("use", USES)
@pytest.mark.parametrize(
    "refusal", [(301, "PermanentRedirect"), (400, "AuthorizationHeaderMalformed")]
)
def test_a_bucket_is_followed_to_its_region(refusal, use, store):
    def rule(request):
        is_there = "/eu-north-1/" in request.headers.get("authorization", "")
        return served(request) if is_there else refused(request, *refusal, "eu-north-1")

    store.rule = rule
    assert USES[use]() and len(store.requests) == 3
    assert USES[use]() and len(store.requests) == 4


@pytest.mark.parametrize(("region", "fix"), [("", "AWS_REGION to"), ("eu-north-1", "=eu-north-1")])
def test_a_region_that_cannot_be_reached_is_named(region, fix, store):
    store.rule = lambda request: refused(request, 301, "PermanentRedirect", region)
    with pytest.raises(fl.FeedlineError, match=f"another region. Set .*{fix}"):
        read_files([URL])
    assert len(store.requests) <= 4


def test_without_credentials_a_public_bucket_is_read_and_a_private_one_explained(
    store, monkeypatch
):
    for name in ("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY"):
        monkeypatch.delenv(name)
    assert USES["read"]() and USES["stat"]() and USES["list"]()
    assert not any("authorization" in request.headers for request in store.requests)
    monkeypatch.setattr(aws, "_SEARCH_SECONDS", 0)
    store.rule = lambda request: refused(request, 403, "AccessDenied")
    with pytest.raises(fl.FeedlineError, match=r"no credentials .* not public \(set AWS_PROFILE"):
        read_files([URL])


def test_credentials_that_come_late_are_used(store, monkeypatch, tmp_path):
    def rule(request):
        if "authorization" in request.headers:
            return served(request)
        keys = '{"Version": 1, "AccessKeyId": "late", "SecretAccessKey": "late"}'
        (tmp_path / "keys").write_text(keys)
        (tmp_path / "config").write_text(f"[default]\ncredential_process = cat {tmp_path}/keys\n")
        return refused(request, 403, "AccessDenied")

    for name in ("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY"):
        monkeypatch.delenv(name)
    monkeypatch.setenv("AWS_CONFIG_FILE", str(tmp_path / "config"))
    monkeypatch.setattr(aws, "_searching_since", None)
    store.rule = rule
    assert USES["read"]() and len(store.requests) == 2


@pytest.mark.parametrize(("scheme", "cloud"), [("s3", "AWS"), ("az", "AZURE"), ("gs", "GOOGLE")])
def test_an_error_gives_the_line_that_opens_a_public_bucket(scheme, cloud, store, monkeypatch):
    line, url = f"{cloud}_SKIP_SIGNATURE", f"{scheme}://public-{scheme}/a"
    # What obstore says when it finds no credentials, which is not to be tried by connecting.
    error = GenericError("Error performing token request: GET http://169.254.169.254/ - HTTP error")
    assert f"set {line}=true" in str(buckets._failure(url, error, retried=False))
    port = int(store.url.rpartition(":")[2])
    for name, value in {**servers.cloud_settings(port, port), line: "true"}.items():
        monkeypatch.setenv(name, value)
    assert read_files([url]) == [b"data"] and "authorization" not in store.requests[-1].headers

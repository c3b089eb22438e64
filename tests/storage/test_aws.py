"""Keys from AWS's files. The tests' settings keep boto3 from the metadata address."""

import datetime
import io
import json
import os

import pytest

import feedline as fl
import servers
from feedline.storage.files import read_files, write_file
from feedline.storage.remote import replies
from support import wait_until

URL = "s3://bucket/ready"


@pytest.fixture
def proxy(proxied, tmp_path, monkeypatch):
    """It stands before S3, and only the profile `lab` says where."""
    assert os.environ["AWS_EC2_METADATA_DISABLED"] == "true"
    _, proxy = proxied("s3", tmp_path)
    (tmp_path / "config").write_text(
        f"[profile lab]\nregion = eu-west-3\nendpoint_url = {proxy.url}\n"
    )
    monkeypatch.setenv("AWS_CONFIG_FILE", str(tmp_path / "config"))
    monkeypatch.setenv("AWS_SHARED_CREDENTIALS_FILE", str(tmp_path / "credentials"))
    monkeypatch.setenv("AWS_PROFILE", "lab")
    for name in ("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY"):
        monkeypatch.delenv(name)
    monkeypatch.setenv("FEEDLINE_IO_RETRIES", "1")
    monkeypatch.setattr(replies, "FIRST_PAUSE", 0.001)
    return proxy


def save_keys(folder, secret):
    keys = f"aws_access_key_id = {servers.S3_KEY}\naws_secret_access_key = {secret}\n"
    (folder / "credentials").write_text(f"[lab]\n{keys}")


def use_process(folder, command):
    with open(folder / "config", "a") as config:
        config.write(f"credential_process = {command}\n")


def can_read():
    try:
        return read_files([URL]) == [b"ready"]
    except fl.FeedlineError:
        return False


def test_a_profile_gives_what_the_environment_lacks(proxy, tmp_path, monkeypatch):
    from feedline.storage.remote import aws

    save_keys(tmp_path, servers.S3_SECRET)
    assert can_read() and "/us-east-1/" in proxy.requests[-1].headers["authorization"]
    monkeypatch.delenv("AWS_REGION")
    with monkeypatch.context() as patch:  # No request is made, in case it went to AWS itself.
        patch.delenv("AWS_ENDPOINT_URL")
        assert aws.store_options(aws.version())["endpoint"] == proxy.url
    assert can_read() and "/eu-west-3/" in proxy.requests[-1].headers["authorization"]
    monkeypatch.setenv("AWS_ACCESS_KEY_ID", "other")
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "wrong")
    assert not can_read() and "=other/" in proxy.requests[-1].headers["authorization"]


def test_keys_that_are_written_anew_are_used(proxy, tmp_path):
    save_keys(tmp_path, "old")
    assert not can_read()
    save_keys(tmp_path, servers.S3_SECRET)
    assert can_read()


def test_temporary_keys_are_refreshed(proxy, tmp_path):
    def issue(secret):
        end = datetime.datetime.now(datetime.UTC) + datetime.timedelta(minutes=5)
        keys = {"AccessKeyId": servers.S3_KEY, "SecretAccessKey": secret}
        text = json.dumps({"Version": 1, **keys, "Expiration": end.isoformat()})
        write_file(str(tmp_path / "keys"), io.BytesIO(text.encode()))

    use_process(tmp_path, f"cat {tmp_path}/keys")
    issue("old")
    assert not can_read() and proxy.requests
    issue(servers.S3_SECRET)
    wait_until(can_read, 10)


def test_a_process_that_fails_once_is_run_again(proxy, tmp_path):
    end = datetime.datetime.now(datetime.UTC) + datetime.timedelta(minutes=5)
    keys = {"AccessKeyId": servers.S3_KEY, "SecretAccessKey": servers.S3_SECRET}
    (tmp_path / "keys").write_text(
        json.dumps({"Version": 1, **keys, "Expiration": end.isoformat()})
    )
    use_process(tmp_path, f"sh -c 'cd {tmp_path}; ! rm busy && cat keys'")
    (busy := tmp_path / "busy").touch()
    assert can_read()
    busy.touch()
    wait_until(lambda: read_files([URL]) and not busy.exists(), 10)


@pytest.mark.parametrize(
    ("line", "words"),
    [
        ("", "no credentials were found"),
        ("credential_process = sh -c 'echo Sign in again >&2; false'", "Sign in again"),
        ("hush-hush", "Unable to parse"),
    ],
)
def test_a_profile_without_keys_is_refused_before_any_request(line, words, proxy, tmp_path):
    with open(tmp_path / "config", "a") as config:
        config.write(f"{line}\n")
    for attempt in (lambda: read_files([URL]), lambda: write_file(URL, io.BytesIO())):
        with pytest.raises(fl.FeedlineError, match=f"{words}.*AWS_PROFILE") as raised:
            attempt()
        assert "hush" not in str(raised.value)
    assert not proxy.requests

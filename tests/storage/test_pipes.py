import psutil
import pytest

import feedline as fl
from feedline.storage.files import open_file
from support import is_alive, wait_until


@pytest.mark.parametrize(
    ("command", "expected"),
    [
        ("printf a; printf b", b"ab"),
        ("yes | head -c 4", b"y\ny\n"),
        ("printf a; exit 141", b"a"),
        ("cat", b""),  # It does not get the worker's own input.
        ("head -c 999999 /dev/zero >&2; printf a", b"a"),
    ],
)
def test_a_commands_output_is_a_file(command, expected):
    with open_file(f"pipe:{command}") as file:
        assert not file.seekable()
        assert file.read() == expected


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("printf a; seq 9999 >&2; exit 3", r"(?s)status 3.*It said: .{,600}9999$"),
        ("no-such-program", "status 127.*not found"),
        ("false | cat", "status 1"),
        ("printf a; kill -9 $$", "signal 9"),
        ("echo 'http://me:SECRET@host/a?s=SECRET' >&2; false", "It said: http://host/a$"),
    ],
)
def test_a_failure_is_never_taken_for_the_end(command, message):
    with open_file(f"pipe:{command}") as file:
        for _ in range(2):
            with pytest.raises(fl.FeedlineError, match=message) as raised:
                file.read()
        assert "SECRET" not in f"{raised.value} {file.name}"


def test_closing_early_ends_every_process_without_an_error():
    with open_file("pipe:trap '' TERM; sleep 999 & echo $! $$; wait") as file:
        processes = [psutil.Process(int(number)) for number in file.readline().split()]
    wait_until(lambda: not any(map(is_alive, processes)))


@pytest.mark.parametrize("words", ["sshpass -p hush ssh", r"-H Authorization:\ Bearer\ hush"])
def test_a_failed_command_is_named_without_its_password(words):
    with open_file(f"pipe:false {words}") as file, pytest.raises(fl.FeedlineError) as raised:
        file.read()
    assert "status 1" in str(raised.value) and "hush" not in str(raised.value)


def test_a_failure_within_a_pipeline_shows_without_bash(monkeypatch):
    monkeypatch.setattr("shutil.which", lambda name: None)
    with open_file("pipe:printf a") as file:
        assert file.read() == b"a"
    with open_file("pipe:false | cat") as file, pytest.raises(fl.FeedlineError, match="status"):
        file.read()

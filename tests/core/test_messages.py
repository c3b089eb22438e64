"""Errors, the log and the progress bar show users' text, and neither obey it nor leak secrets."""

import os
import pty
import subprocess
import sys
import traceback

import pytest

import feedline as fl
from support import ids, number_files, number_stream, numbers, run, write_tar

NASTY = "a\x1b]0;title\x07\x9b2J\r\u202e[red]\udcff"
ESCAPED = r"a\x1b]0;title\x07\x9b2J\r\u202e[red]\udcff"
SIGNED = "https://ann:hunter2@example.invalid/a.jpg?Signature=hunter2"


def raising(error, at=None):
    def check(sample):
        if at is None or sample["id"] == at:
            raise error
        return sample

    return check


def test_names_and_messages_are_escaped_in_errors_and_in_the_log(tmp_path, anywhere, caplog):
    members = {f"{NASTY}.id": b"0", "b.id": b"1"}
    shard = write_tar(tmp_path / f"{NASTY}\nWARNING forged.tar".replace("[red]", ""), members)
    data = fl.webdataset(str(shard)).map(raising(ValueError(NASTY), at=0))
    with pytest.raises(fl.FeedlineError) as caught:
        run(data, **anywhere)
    assert ids(run(data, on_error="replace", **anywhere)) == [1, 1]
    for text in (str(caught.value), caplog.text):
        assert f"ValueError: {ESCAPED}" in text and "forged" in text
        assert text.replace("\n", "").isprintable()
    assert "\nWARNING forged" not in caplog.text


def test_field_names_are_escaped():
    with pytest.raises(fl.FeedlineError) as caught:
        run(fl.source([{NASTY: {1}}]).batch(1, pad={NASTY: 0}))
    assert ESCAPED in str(caught.value) and str(caught.value).isprintable()


@pytest.mark.parametrize("where", ["map", "collate", "reader"])
def test_a_signed_url_in_the_users_own_error_is_not_passed_on(tmp_path, where, anywhere, caplog):
    def fetch(_):
        try:
            raise OSError(f"no route to {SIGNED}")
        except OSError as error:
            raise ValueError(f"403 for {SIGNED}") from error

    data = {
        "map": numbers(2).map(fetch),
        "collate": numbers(2).batch(2, collate=fetch),
        "reader": fl.files(number_files(tmp_path, [1]), fetch),
    }[where]
    for on_error in ("raise", "replace"):
        with pytest.raises(fl.FeedlineError, match=r"403 for https://example\.invalid") as caught:
            run(data, on_error=on_error, **anywhere)
        shown = "".join(traceback.format_exception(caught.value)) + caplog.text
        assert "hunter2" not in shown
        assert "in fetch" in shown or on_error == "replace"


def test_a_signed_url_in_an_error_from_loading_the_pipeline_is_not_passed_on():
    class Table(list):
        def __reduce__(self):
            return raising(OSError(f"no route to {SIGNED}")), (None,)

    with pytest.raises(fl.FeedlineError, match=r"no route to https://example\.invalid") as caught:
        run(fl.source(Table([1])), workers=1)
    assert "hunter2" not in "".join(traceback.format_exception(caught.value))


def test_a_signed_url_in_an_error_from_len_is_not_passed_on():
    class Table(list):
        __len__ = raising(OSError(f"no route to {SIGNED}"))

    with pytest.raises(fl.FeedlineError, match=r"no route to https://example\.invalid") as caught:
        run(fl.source(Table()), workers=0)
    assert "hunter2" not in "".join(traceback.format_exception(caught.value))


def test_an_error_that_asks_a_question_is_not_taken_for_a_url():
    error = ValueError("Unknown key: lable. Is max_tokens=512 too low?")
    with pytest.raises(fl.FeedlineError) as caught:
        run(numbers(1).map(raising(error)), workers=0)
    assert str(error) in str(caught.value) and caught.value.__cause__ is error


def test_a_sample_that_is_named_by_its_fields_loses_their_signatures(tmp_path, caplog):
    data = number_stream(number_files(tmp_path, [2])).map(lambda s: {**s, "url": SIGNED})
    run(data.bucket(lambda s: 9 * s["id"], max_total=5, max_size=2), on_error="replace")
    assert "example.invalid/a.jpg" in caplog.text and "hunter2" not in caplog.text


def test_the_progress_bar_leaves_what_the_program_prints_alone():
    script = """
from feedline.core import progress
progress._QUIET_SECONDS = -1
for n in progress.with_progress(range(3), 3, "[/x]\\x07"):
    print("[/y]", n, end=" ", flush=True)
"""
    ours, theirs = pty.openpty()
    env = {**os.environ, "TERM": "xterm", "COLUMNS": "80"}
    done = subprocess.run(
        [sys.executable, "-c", script], stdout=subprocess.PIPE, stderr=theirs, env=env
    )
    shown = os.read(ours, 2**16)
    os.close(ours)
    os.close(theirs)
    assert (done.returncode, done.stdout) == (0, b"[/y] 0 [/y] 1 [/y] 2 ")
    assert rb"[/x]\x07" in shown

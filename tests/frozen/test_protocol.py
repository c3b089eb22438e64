"""A conversation in each released version of the protocol, byte for byte.

This release must hold its own version's, and refuse every other by name. After a change to the
protocol, raise `trust.PROTOCOL_VERSION` and run this file as a script to add that one's.
"""

import gzip
import socket
import typing
from collections import namedtuple
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from unittest import mock

import numpy as np
import pytest

from feedline.pipeline import request as r
from feedline.workers.wire import codec, messages, reports, tls, trust
from feedline.workers.wire.channel import Channel
from feedline.workers.wire.transport import Inbox, Outbox
from feedline.workers.wire.trust import Role

FOLDER = Path(__file__).parent / "protocol"

PART = r.Part(b"a/\xff.tar", 1, 2, 3, b"digest", b"note", (4,))
STEP = r.Step(1, 2, 3, 4, 4, (5,))
DOCUMENTS = r.Chunk((PART,), 1, b"records", b"passes", False)
PACKING = r.Packing((1,), ("text", 2), DOCUMENTS, b"lengths", b"pieces", b"bounds")
CHUNK = r.Chunk((PART,), 2, b"records", b"passes", True, ((3,),), (STEP,), (PACKING,))
REQUESTS = [
    r.Listing((1,)),
    r.Indexes(((b"wanted", True),), ((b"given", False, b"table"),)),
    r.Revision("branch"),
    r.Scan((PART,), True),
    CHUNK,
    r.Collate(b"samples", 1, STEP),
    r.Measure(CHUNK, (1,), 2, "a"),
    r.Pull(PART, 1, 2, 3, 4, 5, 6, 7, True, (8, 9), 10),
    r.Call(b"arguments", "subject"),
    r.Advance((1,), ((2, 3, "place"),), 4, b"digest", b"setting"),
    r.Trial(CHUNK, 1, {2: "crashes"}),
]
OFFER = reports.Offer("identity", "host", 1, 2)
REPORT = reports.Report(OFFER, 3, True)
PROGRESS = reports.Progress("identity", "name", "share", 1, 2, 3, 4, 5, 6, 7.0, 8.0, 9.0)
KEY, FILES = messages.MacKey(b"key", True), tls.Files(b"certificate", b"key", b"authority")
MESSAGES = [
    messages.Load({"Python": "3.11"}, {"FEEDLINE_MAX_NESTING": 1}, [(2, 3)]),
    messages.Ready("note"),
    messages.Refusal("why", False),
    messages.Attach(
        messages.Session(KEY, KEY, b"share_key", tls.Parameters(FILES, True, b"peer")), "note"
    ),
    messages.Heartbeat(True),
    *(messages.Work(1, request, [(2, True)], 3.0, True) for request in REQUESTS),
    messages.Done(1, "an error", slots=[messages.Slot(3, 4, True), None], spans=[]),
    messages.Note("text"),
    REPORT,
    PROGRESS,
    reports.Directory([OFFER]),
    reports.Inquiry(),
    reports.Overview([REPORT], [reports.Activity(PROGRESS, PROGRESS)]),
]
VALUE = r.Block(
    {
        "small": np.arange(6, dtype="<i2").reshape(2, 3),
        "large": np.arange(2**16).astype(np.uint8).reshape(256, 256),
        "others": [np.dtype("<f4").type(1), 2**70, "\udc80", ["a", "b"], (None, b"x", 1.5, True)],
        7: namedtuple("Point", "x y")(1, 2),
    },
    2,
    [r.Fault(1, 2, "name", "message", "trace", "field")],
)


class Recording(socket.socket):
    said = b""

    def sendmsg(self, pieces, *_):
        self.said += (data := b"".join(pieces))
        self.sendall(data)
        return len(data)


def as_client(connection):
    session = trust.shake_hands(connection, b"token", Role.CLIENT, Role.WORKER, b"share_key")
    channel = Channel(connection, session)
    for message in MESSAGES:
        channel.send(message, [np.arange(3, dtype=np.uint8)] * isinstance(message, messages.Load))
    return Inbox(channel).receive()


def as_worker(connection):
    channel = Channel(connection, trust.shake_hands(connection, b"token", Role.WORKER, Role.CLIENT))
    heard = [channel.receive().message for _ in MESSAGES]
    Outbox(channel).send(1, codec.encode(VALUE), 1.0, [("function", "name", 2.0, 3.0)])
    return heard


def converse(play, script):
    """What one end hears and says, as if off loopback, while `script` runs at the other."""
    with (
        mock.patch.object(trust.secrets, "token_bytes", lambda size: bytes(range(size))),
        mock.patch.object(trust, "is_loopback", lambda ip: False),
        ThreadPoolExecutor(1) as thread,
        socket.create_server(("127.0.0.1", 0)) as listener,
        socket.create_connection(listener.getsockname()) as theirs,
        Recording(fileno=listener.accept()[0].detach()) as ours,
    ):
        thread.submit(script, theirs)
        return play(ours), ours.said


def replay(play, path):
    return converse(play, lambda theirs: theirs.sendall(gzip.decompress(path.read_bytes())))


def sample(end):
    return FOLDER / f"{trust.PROTOCOL_VERSION}-{end}.gz"


def test_the_sample_has_every_kind_of_message_and_request():
    assert set(map(type, MESSAGES)) == set(typing.get_args(messages.Message))
    assert set(map(type, REQUESTS)) == set(typing.get_args(r.Request))


def test_a_worker_understands_the_frozen_client_and_answers_as_it_did():
    heard, said = replay(as_worker, sample("client"))
    assert heard == MESSAGES
    assert said == gzip.decompress(sample("worker").read_bytes())


def test_a_client_understands_the_frozen_worker_and_asks_as_it_did():
    from support import frozen

    (ticket, answer), said = replay(as_client, sample("worker"))
    assert ticket == 1
    assert (answer.seconds, answer.spans) == (1.0, [("function", "name", 2.0, 3.0)])
    assert frozen(answer.value) == frozen(VALUE)
    assert said == gzip.decompress(sample("client").read_bytes())


@pytest.mark.parametrize("path", sorted(FOLDER.glob("*.gz")), ids=lambda path: path.stem)
def test_any_other_version_refuses_it_by_name(path, monkeypatch):
    version, end = path.stem.split("-")
    if int(version) == trust.PROTOCOL_VERSION:
        monkeypatch.setattr(trust, "PROTOCOL_VERSION", int(version) + 1)
    with pytest.raises(trust.RefusedError, match=f"speaks version {version} of Feedline's"):
        replay(as_worker if end == "client" else as_client, path)


if __name__ == "__main__":
    FOLDER.mkdir(exist_ok=True)
    for end, play, script in (("client", as_client, as_worker), ("worker", as_worker, as_client)):
        with sample(end).open("xb") as file:
            file.write(gzip.compress(converse(play, script)[1], mtime=0))

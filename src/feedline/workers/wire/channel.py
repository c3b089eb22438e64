"""Messages over a socket, each with raw buffers behind it and, on one host, descriptors.

A frame has three parts, little-endian: a prefix, with the message's length (uint32) and the number
of buffers (uint32); each buffer's length (uint64) and the message (MessagePack); and the buffers.
On TCP a tag follows each part, so no length is acted on before it is known to be the peer's. A tag
is an HMAC-SHA256 of the frame's number and its parts so far, under a key for this connection and
direction. The third is left out if there are no buffers, or if the key does not cover them.
"""

import contextlib
import hmac
import os
import socket
import struct
import threading
import time
from collections.abc import Callable, Sequence
from typing import NamedTuple, TypeVar

import msgspec
import numpy as np

from feedline.core import linux
from feedline.core.buffers import MAX_SLOTS, POOLED_BYTES, Bytes
from feedline.core.errors import FeedlineError, WorkersError
from feedline.core.limits import FRAME
from feedline.workers.wire import tls
from feedline.workers.wire.messages import Load, MacKey, Message, Session
from feedline.workers.wire.stream import Stream

M = TypeVar("M", bound=Message)

SMALL_FRAME_BYTES = 2**20  # These pass whatever the limit, so a refusal can always be sent.
TLS_START_SECONDS = 60.0  # The other end may be a process that is still starting, on a busy host.

_PREFIX = struct.Struct("<II")
_TAG_BYTES = 32
_WAKE_BYTES = 2**20
_decoder = msgspec.msgpack.Decoder(Message)


class Frame(NamedTuple):
    """A message, with all that came with it."""

    message: Message
    buffers: list[Bytes]
    descriptors: list[int]  # The receiver closes these.


class BadFrameError(ConnectionError):
    """The connection still works, but what came over it cannot be accepted."""


class LargeFrameError(BadFrameError, FeedlineError):
    """A frame is past the limit. It would be again, so the user must hear of it."""


def is_too_large(size: int) -> bool:
    return size > SMALL_FRAME_BYTES and size > FRAME.value


def _fresh_bytes(size: int) -> Bytes:
    return np.empty(size, np.uint8)


class Channel:
    """Any thread may send; one receives. Every fault of the connection is an `OSError`.

    Until its first frame, its socket and session may be handed to another process. So TLS starts
    only with that frame, and from then on the socket's readiness says nothing about frames.
    """

    def __init__(
        self, connection: socket.socket, session: Session | None, small: bool = False
    ) -> None:
        self.socket = connection
        self.session = session  # None for a socket pair, which no one else can reach.
        self.is_local = connection.family == socket.AF_UNIX
        self._small = small  # Whether only small frames are accepted.
        self._sending, self._starting = threading.Lock(), threading.Lock()
        self._sent = self._received = 0
        self._stream = Stream(connection)
        self._pending_tls = session and session.encryption
        self._start_failure = ""

    def send(
        self, message: Message, buffers: Sequence[Bytes] = (), descriptors: Sequence[int] = ()
    ) -> None:
        """A frame that is past the limit is a `WorkersError`, and none of it is sent."""
        views = [buffer.data for buffer in buffers]
        sizes = list(map(len, views))
        body = msgspec.msgpack.encode(message)
        rest = struct.pack(f"<{len(sizes)}Q", *sizes) + body
        if is_too_large(size := len(rest) + sum(sizes)):
            what = "The pipeline, with its arrays," if isinstance(message, Load) else "A message"
            raise WorkersError(f"{what} has {FRAME.refusal(size)}")
        prefix = _PREFIX.pack(len(body), len(sizes))
        if self._pending_tls:
            self._start_tls()
        with self._sending:
            tags = _Tags(self.session.outgoing if self.session else None, self._sent)
            self._sent += 1
            head = b"".join([prefix, tags.after(prefix), rest, tags.after(rest)])
            self._stream.send(head, *views, tags.after_buffers(views), descriptors=descriptors)

    def receive(self, allocate: Callable[[int], Bytes] = _fresh_bytes) -> Frame:
        if self._pending_tls:
            self._start_tls()
        tags = _Tags(self.session.incoming if self.session else None, self._received)
        self._received += 1
        start = memoryview(bytearray(_PREFIX.size + tags.size))
        filled, descriptors = self._receive_descriptors(start)
        try:
            self._fill(start[filled:])
            length, count = _PREFIX.unpack(tags.strip(start))
            # Each buffer costs memory even if it is empty, and only a lone one is ever small.
            self._check_size(8 * count + length + POOLED_BYTES * max(0, count - 1))
            rest = tags.strip(self._fill(_fresh_bytes(8 * count + length + tags.size).data))
            sizes = struct.unpack_from(f"<{count}Q", rest)
            self._check_size(len(rest) + sum(sizes))
            buffers = [allocate(size) for size in sizes]
            views = [self._fill(buffer.data) for buffer in buffers]
            if expected := tags.after_buffers(views):
                _check_tag(expected, self._fill(_fresh_bytes(tags.size).data))
            try:
                return Frame(_decoder.decode(rest[8 * count :]), buffers, descriptors)
            except (ValueError, msgspec.DecodeError, RecursionError) as error:
                raise malformed(error) from None
        except BaseException:
            close_all(descriptors)
            raise

    def expect(self, kind: type[M]) -> M:
        message = self.receive().message
        if not isinstance(message, kind):
            raise ConnectionError(f"{type(message).__name__} came in place of {kind.__name__}")
        return message

    def _start_tls(self) -> None:
        """The first thread to ask starts it, and others wait."""
        with self._starting:
            if (parameters := self._pending_tls) and not self._start_failure:
                seconds = min(TLS_START_SECONDS, self.socket.gettimeout() or TLS_START_SECONDS)
                try:
                    deadline = time.monotonic() + seconds
                    tunnel = tls.Tunnel(
                        self.socket, parameters.files, parameters.is_server, deadline
                    )
                    if tunnel.start() != parameters.peer:
                        raise ConnectionError("it changed the certificate that came with the token")
                    tunnel.deadline, self._stream, self._pending_tls = None, tunnel, None
                except (OSError, WorkersError) as error:
                    self._start_failure = f"{str(error).rstrip('.')} while starting TLS"
            if self._start_failure:
                raise ConnectionError(self._start_failure)

    def _check_size(self, size: int) -> None:
        if self._small and size > SMALL_FRAME_BYTES:
            raise BadFrameError(
                f"a frame has {size:,} bytes, and the limit is {SMALL_FRAME_BYTES:,}"
            )
        if is_too_large(size):
            raise LargeFrameError(f"it was sent {FRAME.refusal(size)}")

    def _receive_descriptors(self, start: memoryview) -> tuple[int, list[int]]:
        """They come with a frame's first bytes. Returns how many of those were read, too."""
        if not self.is_local:
            return 0, []
        return linux.receive_descriptors(self.socket, start, MAX_SLOTS)

    def _fill(self, view: memoryview) -> memoryview:
        is_plain_tcp = not (self.is_local or isinstance(self._stream, tls.Tunnel))
        if len(view) >= 2 * _WAKE_BYTES and is_plain_tcp:
            # To be woken for each packet costs both ends a third of their time. The last piece
            # would never reach the mark, so it is read without one.
            linux.wake_at(self.socket, _WAKE_BYTES)
            self._stream.fill(view[:-_WAKE_BYTES])
            linux.wake_at(self.socket, 1)
            self._stream.fill(view[-_WAKE_BYTES:])
        else:
            self._stream.fill(view)
        return view


def malformed(error: Exception) -> BadFrameError:
    """A decoder's complaint quotes what it was given, at any length."""
    return BadFrameError(f"a message makes no sense ({ascii(str(error)[:200])[1:-1]})")


def hang_up(connection: socket.socket) -> None:
    """End a connection for every thread and process that holds it. Safe to repeat."""
    with contextlib.suppress(OSError):
        connection.shutdown(socket.SHUT_RDWR)


def close_all(descriptors: Sequence[int]) -> None:
    for descriptor in descriptors:
        os.close(descriptor)


class _Tags:
    """Those of one frame, part by part. Without a key they are empty."""

    def __init__(self, mac_key: MacKey | None, number: int) -> None:
        self.size = _TAG_BYTES if mac_key else 0
        self._covers_buffers = bool(mac_key and mac_key.covers_buffers)
        self._mac = (
            hmac.new(mac_key.key, number.to_bytes(8, "little"), "sha256") if mac_key else None
        )

    def after(self, *pieces: bytes | memoryview) -> bytes:
        if not self._mac:
            return b""
        for piece in pieces:
            self._mac.update(piece)
        return self._mac.digest()

    def after_buffers(self, buffers: Sequence[memoryview]) -> bytes:
        return self.after(*buffers) if buffers and self._covers_buffers else b""

    def strip(self, tagged: memoryview) -> memoryview:
        """The part, once the tag at its end has been checked."""
        part = tagged[: len(tagged) - self.size]
        _check_tag(self.after(part), tagged[len(part) :])
        return part


def _check_tag(expected: bytes, found: memoryview) -> None:
    if not hmac.compare_digest(expected, found):
        raise BadFrameError("a frame was changed on its way")

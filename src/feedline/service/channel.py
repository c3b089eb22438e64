"""Messages over a socket, each with raw buffers behind it and, on one host, descriptors.

A frame has three parts, little-endian: a prefix, with the message's length (uint32) and the number
of buffers (uint32); each buffer's length (uint64) and the message (MessagePack); and the buffers.
On TCP a tag follows each part, so no length is acted on before it is known to be the peer's. A tag
is an HMAC-SHA256 of the frame's number and its parts so far, under a key for this connection and
direction. The third is left out if there are no buffers, or if the seal does not cover them.
"""

import array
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

from feedline.core.buffers import MAX_SLOTS, Bytes
from feedline.core.errors import FeedlineError, WorkersError
from feedline.service import tls
from feedline.service.messages import Message

M = TypeVar("M", bound=Message)

MAX_MESSAGE_BYTES = 2**31
MAX_BUFFERS = 2**20
MAX_FRAME_BYTES = 2**38
TLS_START_SECONDS = 60.0  # The other end may be a process that is still starting, on a busy host.

_PREFIX = struct.Struct("<II")
_TAG_BYTES = 32
_DESCRIPTOR_SPACE = socket.CMSG_SPACE(4 * MAX_SLOTS)
_decoder = msgspec.msgpack.Decoder(Message)


class Seal(msgspec.Struct, frozen=True):
    """How the frames going one way are authenticated."""

    key: bytes
    covers_buffers: bool


class Seals(msgspec.Struct, frozen=True):
    outgoing: Seal
    incoming: Seal
    wish: bytes = b""  # The client's, from its handshake.
    encryption: tls.Terms | None = None


class Frame(NamedTuple):
    message: Message
    buffers: list[Bytes]
    descriptors: list[int]  # The receiver closes these.


class BadFrameError(ConnectionError):
    """The connection still works, but what came over it cannot be accepted."""


def _fresh_bytes(size: int) -> Bytes:
    return np.empty(size, np.uint8)


class Channel:
    """Any thread may send; one receives. Every fault of the connection is an `OSError`.

    Until its first frame, its socket and seals may be handed to another process. So TLS starts
    only with that frame, and from then on the socket's readiness says nothing about frames.
    """

    def __init__(
        self, connection: socket.socket, seals: Seals | None, limit: int = MAX_FRAME_BYTES
    ) -> None:
        self.socket = connection
        self.seals = seals  # None for a socket pair, which no one else can reach.
        self.is_local = connection.family == socket.AF_UNIX
        self._limit = limit  # On the bytes of a frame that is received.
        self._sending, self._starting = threading.Lock(), threading.Lock()
        self._sent = self._received = 0
        self._tunnel: tls.Tunnel | None = None
        self._start_failure = ""

    def send(
        self, message: Message, buffers: Sequence[Bytes] = (), descriptors: Sequence[int] = ()
    ) -> None:
        body = msgspec.msgpack.encode(message)
        if len(body) > MAX_MESSAGE_BYTES:
            raise FeedlineError(
                f"A batch holds {len(body):,} bytes outside large arrays, and the limit is "
                f"{MAX_MESSAGE_BYTES:,}. Use smaller batches."
            )
        sizes = struct.pack(f"<{len(buffers)}Q", *(buffer.size for buffer in buffers))
        prefix, rest = _PREFIX.pack(len(body), len(buffers)), sizes + body
        wire = self._encrypted() or self.socket
        with self._sending:
            tags = _Tags(self.seals.outgoing if self.seals else None, self._sent)
            self._sent += 1
            head = b"".join([prefix, tags.after(prefix), rest, tags.after(rest)])
            if descriptors:
                head = head[socket.send_fds(self.socket, [head], descriptors) :]
            views = [buffer.data for buffer in buffers]
            pieces: list[bytes | memoryview] = [head, *views, tags.after_buffers(views)]
            for piece in pieces:
                if piece:
                    wire.sendall(piece)

    def receive(self, allocate: Callable[[int], Bytes] = _fresh_bytes) -> Frame:
        self._encrypted()
        tags = _Tags(self.seals.incoming if self.seals else None, self._received)
        self._received += 1
        start, descriptors = self._receive_start(_PREFIX.size + tags.size)
        try:
            length, count = _PREFIX.unpack(tags.strip(start))
            _check_size(length, MAX_MESSAGE_BYTES, "bytes in its message")
            _check_size(count, MAX_BUFFERS, "buffers")
            _check_size(8 * count + length, self._limit, "bytes")
            rest = tags.strip(self._fill(_fresh_bytes(8 * count + length + tags.size)).data)
            sizes = struct.unpack_from(f"<{count}Q", rest)
            _check_size(len(rest) + sum(sizes), self._limit, "bytes")
            buffers = [self._fill(allocate(size)) for size in sizes]
            if expected := tags.after_buffers([buffer.data for buffer in buffers]):
                _check_tag(expected, self._fill(_fresh_bytes(tags.size)).data)
            try:
                return Frame(_decoder.decode(rest[8 * count :]), buffers, descriptors)
            except msgspec.DecodeError as error:
                raise BadFrameError(f"a message makes no sense ({error})") from None
        except BaseException:
            close_all(descriptors)
            raise

    def expect(self, kind: type[M]) -> M:
        message = self.receive().message
        if not isinstance(message, kind):
            raise ConnectionError(f"{type(message).__name__} came in place of {kind.__name__}")
        return message

    def _encrypted(self) -> tls.Tunnel | None:
        """The tunnel, if TLS was agreed. The first thread to ask starts it, and others wait."""
        if self._tunnel is None and self.seals and self.seals.encryption:
            with self._starting:
                if self._start_failure:
                    raise ConnectionError(self._start_failure)
                try:
                    self._tunnel = self._tunnel or _start_tls(self.socket, self.seals.encryption)
                except (OSError, WorkersError) as error:
                    self._start_failure = str(error).rstrip(".")
                    raise ConnectionError(self._start_failure) from None
        return self._tunnel

    def _receive_start(self, size: int) -> tuple[memoryview, list[int]]:
        start, descriptors = b"", []
        if self.is_local and not self._tunnel:
            flags = getattr(socket, "MSG_CMSG_CLOEXEC", 0)
            start, extras, _, _ = self.socket.recvmsg(size, _DESCRIPTOR_SPACE, flags)
            descriptors = [number for _, _, data in extras for number in array.array("i", data)]
        whole = start + self._fill(_fresh_bytes(size - len(start))).tobytes()
        return memoryview(whole), descriptors

    def _fill(self, buffer: Bytes) -> Bytes:
        if self._tunnel:
            self._tunnel.fill(buffer.data)
            return buffer
        # One call for a whole batch, so a busy trainer is asked for the GIL once, not per packet.
        view = buffer.data
        while view:
            if not (count := self.socket.recv_into(view, 0, socket.MSG_WAITALL)):
                raise ConnectionError("the connection was closed")
            view = view[count:]
        return buffer


def hang_up(connection: socket.socket) -> None:
    """End a connection for every thread and process that holds it. Safe to repeat."""
    with contextlib.suppress(OSError):
        connection.shutdown(socket.SHUT_RDWR)


def close_all(descriptors: Sequence[int]) -> None:
    for descriptor in descriptors:
        os.close(descriptor)


def _start_tls(connection: socket.socket, terms: tls.Terms) -> tls.Tunnel:
    seconds = min(TLS_START_SECONDS, connection.gettimeout() or TLS_START_SECONDS)
    tunnel = tls.Tunnel(connection, terms.files, terms.is_server)
    if tunnel.start(time.monotonic() + seconds) != terms.peer:
        raise ConnectionError("the TLS certificate is not the one that came with the token")
    return tunnel


class _Tags:
    """Those of one frame, part by part. Without a seal they are empty."""

    def __init__(self, seal: Seal | None, number: int) -> None:
        self.size = _TAG_BYTES if seal else 0
        self._covers_buffers = bool(seal and seal.covers_buffers)
        self._mac = hmac.new(seal.key, number.to_bytes(8, "little"), "sha256") if seal else None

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


def _check_size(size: int, limit: int, unit: str) -> None:
    if size > limit:
        raise BadFrameError(f"a frame has {size:,} {unit}, and the limit is {limit:,}")

"""Messages over a socket, each with raw buffers behind it and, on one host, descriptors.

A frame, little-endian: the message's length (uint32) and the number of buffers (uint32), each
buffer's length (uint64), the message (MessagePack), the buffers, and on TCP a tag. The tag is an
HMAC-SHA256 of the frame's number and its contents, under a key for this connection and direction.
"""

import array
import contextlib
import hmac
import os
import socket
import struct
import threading
from collections.abc import Callable, Sequence
from typing import NamedTuple, TypeVar

import msgspec
import numpy as np

from feedline.core.buffers import MAX_SLOTS, Bytes
from feedline.core.errors import FeedlineError
from feedline.service.messages import Message

M = TypeVar("M", bound=Message)

MAX_MESSAGE_BYTES = 2**31
MAX_BUFFERS = 2**20
MAX_BUFFER_BYTES = 2**38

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
    wish: bytes = b""  # The client's, from its greeting.


class Frame(NamedTuple):
    message: Message
    buffers: list[Bytes]
    descriptors: list[int]  # The receiver closes these.


def _fresh_bytes(size: int) -> Bytes:
    return np.empty(size, np.uint8)


class Channel:
    """Any thread may send; one receives. Every fault of the connection is an `OSError`."""

    def __init__(self, connection: socket.socket, seals: Seals | None) -> None:
        self.socket = connection
        self.seals = seals  # None for a socket pair, which no one else can reach.
        self.is_local = connection.family == socket.AF_UNIX
        self._sending = threading.Lock()
        self._sent = self._received = 0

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
        head = b"".join([_PREFIX.pack(len(body), len(buffers)), sizes, body])
        with self._sending:
            tag = _tag(self.seals.outgoing, self._sent, [head], buffers) if self.seals else b""
            self._sent += 1
            pieces: list[bytes | memoryview] = [head, *(buffer.data for buffer in buffers), tag]
            if not buffers:
                pieces = [head + tag]
            if descriptors:
                pieces[0] = head[socket.send_fds(self.socket, [head], descriptors) :]
            for piece in pieces:
                if piece:
                    self.socket.sendall(piece)

    def receive(self, allocate: Callable[[int], Bytes] = _fresh_bytes) -> Frame:
        prefix, descriptors = self._receive_prefix()
        try:
            length, count = _PREFIX.unpack(prefix)
            if length > MAX_MESSAGE_BYTES or count > MAX_BUFFERS:
                raise ConnectionError("a frame is larger than the protocol allows")
            rest = self._fill(_fresh_bytes(8 * count + length)).data
            sizes = struct.unpack_from(f"<{count}Q", rest)
            if sum(sizes) > MAX_BUFFER_BYTES:
                raise ConnectionError("a frame is larger than the protocol allows")
            buffers = [self._fill(allocate(size)) for size in sizes]
            if self.seals:
                expected = _tag(self.seals.incoming, self._received, [prefix, rest], buffers)
                if not hmac.compare_digest(expected, self._fill(_fresh_bytes(_TAG_BYTES)).data):
                    raise ConnectionError("a frame was changed on its way")
            self._received += 1
            try:
                return Frame(_decoder.decode(rest[8 * count :]), buffers, descriptors)
            except msgspec.DecodeError as error:
                raise ConnectionError(f"a message makes no sense ({error})") from None
        except BaseException:
            close_all(descriptors)
            raise

    def expect(self, kind: type[M]) -> M:
        message = self.receive().message
        if not isinstance(message, kind):
            raise ConnectionError(f"{type(message).__name__} came in place of {kind.__name__}")
        return message

    def _receive_prefix(self) -> tuple[bytes, list[int]]:
        start, extras, _, _ = self.socket.recvmsg(
            _PREFIX.size, _DESCRIPTOR_SPACE, getattr(socket, "MSG_CMSG_CLOEXEC", 0)
        )
        descriptors = [number for _, _, data in extras for number in array.array("i", data)]
        return start + self._fill(_fresh_bytes(_PREFIX.size - len(start))).tobytes(), descriptors

    def _fill(self, buffer: Bytes) -> Bytes:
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


def _tag(
    seal: Seal, number: int, head: Sequence[bytes | memoryview], buffers: Sequence[Bytes]
) -> bytes:
    mac = hmac.new(seal.key, number.to_bytes(8, "little"), "sha256")
    for piece in [*head, *(buffer.data for buffer in buffers if seal.covers_buffers)]:
        mac.update(piece)
    return mac.digest()

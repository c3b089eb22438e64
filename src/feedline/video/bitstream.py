"""What a packet's first bytes say of it, for the codecs whose clips are decoded in part.

Nothing here decides a pixel. It says where decoding may begin, and what may be passed over, and it
errs towards decoding more. A packet that cannot be right raises IndexError or ValueError.
"""

from collections.abc import Callable, Iterator
from typing import NamedTuple

# What a broken download leaves. NAL units escape their zeros, and have them only as padding.
_HOLE = bytes(32)


class Facts(NamedTuple):
    is_entry: bool = False  # A new decoder gives this frame, and all that are shown after it.
    is_leaf: bool = False  # No frame of its layer refers to it, and it holds no parameter set.
    layer: int = 0  # HEVC's temporal layer. Higher ones may refer even to a leaf.
    is_doubtful: bool = False  # Around here, packets and frames may not match one for one.


Parse = Callable[[bytes, bool], Facts]  # Gets a packet, and whether its container calls it a key.


def parser(codec: str, extradata: bytes) -> Parse | None:
    """It must get all of a stream's packets, in order."""
    if codec in ("h264", "hevc"):
        # Otherwise units have start codes, as in MPEG-TS, in place of lengths.
        is_framed = extradata[:1] == b"\1" and len(extradata) > (4 if codec == "h264" else 21)
        return _Units(codec, extradata).parse if is_framed else None
    return {"vp8": _vp8, "vp9": _vp9, "av1": _av1}.get(codec)


def encoder_note(packet: bytes, extradata: bytes) -> bytes:
    """The unit in which x264 gives its version, once, at the start of an H.264 stream.

    FFmpeg works round the faults of old versions, so a decoder that starts later needs it too.
    """
    width = (extradata[4] & 3) + 1
    for unit in _split(packet, width):
        if unit[0] & 31 == 6 and b"x264 - core" in bytes(unit):
            return len(unit).to_bytes(width) + unit
    return b""


class _Units:
    """H.264 and HEVC, whose packets are NAL units, each after its length."""

    def __init__(self, codec: str, extradata: bytes) -> None:
        self._is_hevc, self._extradata = codec == "hevc", extradata
        self._width = (extradata[21 if self._is_hevc else 4] & 3) + 1
        self._has_new_sets = False  # Whether the header's parameter sets no longer suffice.
        self._has_ended = False

    def parse(self, packet: bytes, is_key: bool) -> Facts:
        if (has_zeros := _HOLE in packet) and packet.startswith(_HOLE):
            raise ValueError
        sets, pictures, others = set(), [], []
        for unit in _split(packet, self._width):
            kind = unit[0] >> 1 & 63 if self._is_hevc else unit[0] & 31
            if kind in ((33, 34) if self._is_hevc else (7, 8)):
                sets.add(kind)
                self._has_new_sets |= bytes(unit) not in self._extradata
            elif kind < 32 if self._is_hevc else 1 <= kind <= 5:
                if has_zeros and _HOLE in bytes(unit).rstrip(b"\0"):
                    raise ValueError
                pictures.append((kind, unit))
            else:
                others.append((kind, unit))
        if not pictures:
            return Facts(is_doubtful=True)
        facts = (self._hevc if self._is_hevc else self._h264)(pictures, others, is_key)
        has_its_sets = len(sets) == 2 or not self._has_new_sets
        return Facts(facts.is_entry and has_its_sets, facts.is_leaf and not sets, *facts[2:])

    def _h264(self, pictures: "_Found", others: "_Found", is_key: bool) -> Facts:
        # An open group starts with a recovery point. With intra refresh, that takes many frames.
        is_entry = pictures[0][0] == 5 or (
            is_key and any(kind == 6 and _recovers_at_once(unit) for kind, unit in others)
        )
        return Facts(is_entry, all(unit[0] >> 5 == 0 for _, unit in pictures))

    def _hevc(self, pictures: "_Found", others: "_Found", is_key: bool) -> Facts:
        kind, unit = pictures[0]
        # Where two streams were spliced, the second one's first frames may be dropped.
        is_splice = kind == 16 or (kind == 21 and self._has_ended)
        self._has_ended = any(other in (36, 37) for other, _ in others)
        is_leaf = kind < 16 and kind % 2 == 0 and not self._has_ended
        return Facts(16 <= kind <= 21, is_leaf, (unit[1] & 7) - 1, is_splice)


_Found = list[tuple[int, memoryview]]  # Units, each with its kind.


def _split(packet: bytes, width: int) -> Iterator[memoryview]:
    view, at = memoryview(packet), 0
    while at + width < len(view):
        size = int.from_bytes(view[at : at + width])
        at += width + size
        if at > len(view):
            raise IndexError
        if size:
            yield view[at - size : at]


def _recovers_at_once(unit: memoryview) -> bool:
    """Whether H.264's side messages include a recovery point that counts no frames."""
    data, at = bytes(unit).replace(b"\0\0\3", b"\0\0"), 1
    while at + 2 < len(data):
        kind, size, at = data[at], data[at + 1], at + 2
        while data[at - 1] == 255 and at + 1 < len(data):
            size, at = size + data[at], at + 1
        if kind == 6:
            return data[at] >= 0x80
        at += size
    return False


def _vp8(packet: bytes, is_key: bool) -> Facts:
    return Facts(is_entry=not packet[0] & 1, is_doubtful=not packet[0] & 16)


def _vp9(packet: bytes, is_key: bool) -> Facts:
    bits = packet[0] << 1 if packet[0] & 0x30 == 0x30 else packet[0]  # Profile 3 has one more.
    repeats, is_predicted, is_shown = bits & 8, bits & 4, bits & 2
    is_superframe = packet[-1] >> 5 == 6  # Hidden frames, and then one that is shown.
    return Facts(
        is_entry=not (repeats or is_predicted),
        is_doubtful=not (repeats or is_shown or is_superframe),
    )


def _av1(packet: bytes, is_key: bool) -> Facts:
    """An entry has a sequence header, and then a key frame that is shown at once."""
    at, has_header = 0, False
    while is_key and at < len(packet):
        head = packet[at]
        at += 2 if head & 4 else 1
        size, shift, more = 0, 0, head & 2
        while more and shift < 56:
            size, more = size | (packet[at] & 127) << shift, packet[at] & 128
            at, shift = at + 1, shift + 7
        if (kind := head >> 3 & 15) in (3, 6):
            return Facts(is_entry=has_header and packet[at] >> 4 == 1)
        has_header |= kind == 1
        at = at + size if head & 2 else len(packet)
    return Facts()

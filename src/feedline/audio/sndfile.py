"""Reads WAV, SPHERE, AIFF and Ogg with libsndfile, through soundfile."""

import contextlib
import re
from collections.abc import Iterator

import soundfile

from feedline.audio.recording import PREROLL, damaged
from feedline.core.buffers import Array
from feedline.media.read_ahead import ReadAhead

_NO_LENGTH = 2**63 - 1
# libsndfile reads a file that was cut short as if it were whole, and says so only in its log.
_CUT_SHORT = re.compile(r"^ *(?:data|SSND) : (\d+) \(should be (\d+)\)", re.MULTILINE)
_PLACEHOLDER = 0x7F00_0000  # A program that writes to a pipe states about 2 or 4 GB.
_OGG_PAGE, _OGG_HEADER = 65_307, 27
# Where an Ogg file was cut without encoding, its clock does not start with its first sample, and
# libsndfile's seeks miss. Only its log tells.
_STARTS_AT_ZERO = re.compile(r"(?<!marker\?\)\n)^(PCM offset  : |  Granule pos offset  : 0$)", re.M)
_SKIPPED_AT_ONCE = 1 << 16
_SPHERE_COUNT = re.compile(rb"\nsample_count -i (\d{1,18})")


class SndFile:
    def __init__(self, file: ReadAhead, sound: soundfile.SoundFile) -> None:
        self._file, self._sound = file, sound
        self.rate, self.channels, self.length = sound.samplerate, sound.channels, sound.frames
        cut = _CUT_SHORT.search(sound.extra_info)
        if cut and int(cut[2]) + 1 < int(cut[1]) < _PLACEHOLDER:
            raise damaged(f"it has {int(cut[2]):,} bytes of sound, of {int(cut[1]):,}")
        stated = sound.format == "NIST" and _SPHERE_COUNT.search(file.piece(0, 1024))
        # Some corpora count the samples of both channels.
        if stated and self.length < int(stated[1]) != self.length * self.channels:
            raise damaged(f"it has {self.length:,} samples, of {int(stated[1]):,}")

    def read(self, start: int, stop: int) -> Array:
        early = min(start, PREROLL * self.rate) if self._sound.format == "OGG" else 0
        if start > early:
            self._go_to(start - early)
        self._file.expect((stop - start + early) / self.length)
        samples: Array = self._sound.read(stop - start + early, "float32", always_2d=True)[early:]
        if len(samples) < stop - start:
            raise damaged(f"some of its {self.length / self.rate:.2f} s cannot be decoded")
        return samples

    def _go_to(self, sample: int) -> None:
        if self._sound.format != "OGG" or _STARTS_AT_ZERO.search(self._sound.extra_info):
            self._sound.seek(sample)
            return
        while sample > 0 and (got := len(self._sound.read(min(sample, _SKIPPED_AT_ONCE), "int16"))):
            sample -= got


class _Reader(soundfile.SoundFile):  # type: ignore[misc]
    """soundfile seeks again after each read of a file that can seek. In Ogg that is a search."""

    def seekable(self) -> bool:
        return False


@contextlib.contextmanager
def opened(file: ReadAhead) -> Iterator[SndFile | None]:
    """None for a coding that libsndfile lacks or cannot seek in, such as SPHERE's shorten."""
    try:
        sound = _Reader(file.file())
    except soundfile.LibsndfileError:
        yield None
        return
    with sound:
        is_exact = 0 < sound.frames < _NO_LENGTH and not sound.subtype.startswith("MPEG")
        # Whatever its length: libsndfile 1.2.0 states none for an Ogg file that was cut short.
        is_exact = (sound.format != "OGG" or _is_one_stream(file)) and is_exact
        try:
            can_seek = soundfile.SoundFile.seekable(sound)
            yield SndFile(file, sound) if is_exact and can_seek else None
        except soundfile.LibsndfileError as error:
            raise damaged(error.error_string.rstrip(".")) from None


def _is_one_stream(file: ReadAhead) -> bool:
    """libsndfile stops after the first of several, and takes any end for the true one."""
    tail = file.piece(max(0, file.size - _OGG_PAGE), _OGG_PAGE)
    header = tail[(at := tail.rfind(b"OggS\0")) :][:_OGG_HEADER]
    if at >= 0 and len(header) == _OGG_HEADER:
        sizes = tail[at + _OGG_HEADER :][: header[-1]]
        if at + _OGG_HEADER + header[-1] + sum(sizes) <= len(tail):
            return header[14:18] == file.piece(14, 4)  # The stream's serial number.
    raise damaged("it ends within a page")

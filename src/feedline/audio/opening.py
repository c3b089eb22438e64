"""Chooses a file's reader by its first bytes, and never by its name."""

import contextlib
import re
from collections.abc import Iterator

from feedline.audio import sndfile
from feedline.audio.flac import Flac
from feedline.audio.frame_indexes import FrameIndexes
from feedline.audio.recording import Recording
from feedline.media.read_ahead import ReadAhead
from feedline.storage.handles import Handle

# Of a file that it does not know, libsndfile would look for a resource fork in other files.
_FOR_SNDFILE = re.compile(rb"(RIFF|RIFX|RF64)....WAVE|FORM....AIF[FC]|NIST_1A\n|OggS|\.snd", re.S)
_SHORT = 30_000_000  # Microseconds. Decoding all of it costs about as much as seeking.


@contextlib.contextmanager
def open_recording(handle: Handle, indexes: FrameIndexes, *, is_whole: bool) -> Iterator[Recording]:
    """`is_whole` says that all of it will be read."""
    file = ReadAhead(handle, is_whole)
    head = file.piece(0, 12)
    if head.startswith(b"fLaC") and (flac := Flac(file, indexes)).is_usual:
        yield flac
        return
    if _FOR_SNDFILE.match(head):
        with sndfile.opened(file) as recording:
            if recording:
                yield recording
                return
    from feedline.audio import bare, ffmpeg, timestamps  # Loading FFmpeg takes a while.

    with ffmpeg.open_track(file) as track:
        # An Ogg file that comes here may be a chain of streams, each with its own clock.
        if is_whole or (track.container.duration or 0) <= _SHORT or track.format == "ogg":
            yield ffmpeg.whole(track)
        elif track.format in ffmpeg.BARE:
            yield bare.Indexed(file, track, indexes)
        else:
            yield timestamps.Timed(file, track, indexes)

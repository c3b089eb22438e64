"""A decoded frame as RGB, by its own matrix and range, with the same bytes on any processor."""

import functools

import av
import numpy as np
from av.video.reformatter import ColorRange, Interpolation, VideoReformatter

from feedline.core.errors import SampleError
from feedline.image.geometry import Box, Pixels, Size
from feedline.video import _kernel, plain

# The shares of red and blue in luma, by the matrices' numbers in ITU-T H.273. As in FFmpeg, a video
# that names none, which is 2, is taken for BT.601.
_SHARES = {
    1: (0.2126, 0.0722),
    **dict.fromkeys((2, 5, 6), (0.299, 0.114)),
    9: (0.2627, 0.0593),
}
_COMMON = ("yuv420p", "yuvj420p", "yuv422p", "yuvj422p")
_EXACT = Interpolation.BILINEAR | Interpolation.ACCURATE_RND | Interpolation.BITEXACT


class Picture:
    """A frame, of which only the box that is read is converted."""

    def __init__(self, frame: av.VideoFrame, reformatter: VideoReformatter) -> None:
        self._frame, self._reformatter = frame, reformatter

    @property
    def size(self) -> Size:
        return self._frame.height, self._frame.width

    def read(self, box: Box) -> Pixels:
        frame, name = self._frame, self._frame.format.name
        is_ragged = frame.height % (4 if frame.interlaced_frame else 2)
        if is_ragged or name not in _COMMON or frame.colorspace not in _SHARES:
            return box.of(self._by_ffmpeg())
        y, u, v = frame.planes
        planes = y, y.line_size, u, u.line_size, v, v.line_size
        matrix = _matrix(frame.colorspace, "j" in name or frame.color_range == ColorRange.JPEG)
        out = np.empty((box.height, box.width, 3), np.uint8)
        _kernel.convert(*planes, "420" in name, frame.interlaced_frame, matrix, box, out)
        return out

    def _by_ffmpeg(self) -> Pixels:
        try:
            rgb = self._reformatter.reformat(
                self._frame, format="rgb24", interpolation=_EXACT, threads=1
            )
        except av.FFmpegError:
            raise SampleError(
                f"the video's colours ({self._frame.format.name}, with matrix "
                f"{self._frame.colorspace}) cannot be converted to RGB. {plain.FIX}"
            ) from None
        return np.asarray(rgb.to_ndarray(), np.uint8)


@functools.cache
def _matrix(colorspace: int, is_full: bool) -> tuple[int, ...]:
    red, blue = _SHARES[colorspace]
    green = 1 - red - blue
    black, luma, chroma = (0, 1.0, 1.0) if is_full else (16, 255 / 219, 255 / 224)
    red_v, blue_u = 2 * (1 - red) * chroma, 2 * (1 - blue) * chroma
    factors = luma, red_v, -blue_u * blue / green, -red_v * red / green, blue_u
    return black, *(round(factor * 8192) for factor in factors)

"""Where the indexes of long MP3 and AAC files are kept. One that is lost is made again."""

import threading

from feedline.storage.cache.records import RollingStore

_FORMAT = 1  # Of `bare.py`.
_SHARE_OF_CACHE = 0.05


class FrameIndexes:
    """A worker's way to the cache, which it opens when a file first needs it."""

    def __init__(self) -> None:
        self._store: RollingStore | None = None
        self._opening = threading.Lock()

    @property
    def store(self) -> RollingStore:
        from av import ffmpeg_version_info  # Another FFmpeg may count otherwise.

        name = f"sound indexes {_FORMAT} {ffmpeg_version_info}"
        with self._opening:
            self._store = self._store or RollingStore(name, _SHARE_OF_CACHE)
        return self._store

    def close(self) -> None:
        if self._store:
            self._store.close()

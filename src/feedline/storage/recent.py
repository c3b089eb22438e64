"""What a process remembers of files, within a bound, since there may be millions."""

import math
import threading
from collections import OrderedDict
from collections.abc import Callable, Hashable, Sequence
from typing import Any, Generic, TypeVar

T = TypeVar("T")

_MANY, _NEARLY_FULL = 1024, 7 / 8


class Recent(Generic[T]):
    """An LRU cache: a dict that forgets what was used longest ago. Any thread may use it."""

    def __init__(
        self, capacity: int, size_of: Callable[[T], int] = lambda _: 0, max_bytes: float = math.inf
    ) -> None:
        self._max_bytes = max_bytes
        self._capacity, self._size_of, self._bytes = capacity, size_of, 0
        self._values: OrderedDict[Hashable, T] = OrderedDict()
        self._lock = threading.Lock()
        # Keeping many values in order costs more than finding them, so that waits until they near
        # a bound. Those in use then move to the end long before anything is evicted.
        self._is_roomy = False

    def __len__(self) -> int:
        return len(self._values)

    def get(self, key: Hashable) -> T | None:
        return self.get_each([key])[0]

    def get_each(self, keys: Sequence[Hashable]) -> list[T | None]:
        with self._lock:
            values = list(map(self._values.get, keys))
            if not self._is_roomy:
                for key, value in zip(keys, values, strict=True):
                    if value is not None:
                        self._values.move_to_end(key)
        return values

    def put(self, key: Hashable, value: T, max_bytes: float = math.inf) -> list[T]:
        """Returns the values that made room. The new one stays, however large it is."""
        evicted, max_bytes = [], min(max_bytes, self._max_bytes)
        with self._lock:
            self._remove(key)
            self._values[key] = value
            self._bytes += self._size_of(value)
            while len(self) > self._capacity or (self._bytes > max_bytes and len(self) > 1):
                evicted.append(oldest := self._values.popitem(last=False)[1])
                self._bytes -= self._size_of(oldest)
            fullness = max(len(self) / self._capacity, self._bytes / max(max_bytes, 1))
            self._is_roomy = len(self) > _MANY and fullness < _NEARLY_FULL
        return evicted

    def pop(self, key: Hashable) -> T | None:
        with self._lock:
            return self._remove(key)

    def clear(self) -> None:
        with self._lock:
            self._values.clear()
            self._bytes = 0

    def _remove(self, key: Hashable) -> T | None:
        if (value := self._values.pop(key, None)) is not None:
            self._bytes -= self._size_of(value)
        return value


# Of files and of class folders, with room for ImageNet-21k's. Each may be mapped, and Linux allows
# a process 65,530 mappings: files of records take up to 8,192 more, and Parquet's sections 16,384.
# So each counts as MAPPING bytes, unless it holds none and says what it takes as its `weight`.
MAPPING = 16 * 1024


def weight_of(value: object) -> int:
    return getattr(value, "weight", MAPPING)


indexes: Recent[Any] = Recent(1 << 20, weight_of, 24_576 * MAPPING)

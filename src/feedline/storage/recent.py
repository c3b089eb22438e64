"""What a process remembers of files, within a bound, since there may be millions."""

import threading
from collections import OrderedDict
from collections.abc import Hashable, Sequence
from typing import Any, Generic, TypeVar

T = TypeVar("T")


class Recent(Generic[T]):
    """A dict that forgets what was used longest ago. Any thread may use it."""

    def __init__(self, capacity: int) -> None:
        self._capacity = capacity
        self._values: OrderedDict[Hashable, T] = OrderedDict()
        self._lock = threading.Lock()

    def get(self, key: Hashable) -> T | None:
        return self.get_each([key])[0]

    def get_each(self, keys: Sequence[Hashable]) -> list[T | None]:
        with self._lock:
            values = list(map(self._values.get, keys))
            for key, value in zip(keys, values, strict=True):
                if value is not None:
                    self._values.move_to_end(key)
        return values

    def put(self, key: Hashable, value: T) -> T | None:
        """Returns what made room."""
        with self._lock:
            self._values[key] = value
            self._values.move_to_end(key)
            is_full = len(self._values) > self._capacity
            return self._values.popitem(last=False)[1] if is_full else None

    def pop(self, key: Hashable) -> T | None:
        with self._lock:
            return self._values.pop(key, None)


# Of files and of class folders, with room for ImageNet-21k's. Each may be mapped, and Linux allows
# a process 65,530 mappings: files of records take up to 8,192 more, and Parquet's sections 16,384.
indexes: Recent[Any] = Recent(24_576)

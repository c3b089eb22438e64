from typing import Any

def seed(python: Any, numpy: Any, keys: bytes, row: int, /) -> None:
    """Write the states that `random.seed(key)` and `np.random.seed(key >> 32)` would leave.

    `python` and `numpy` are the generators' own memory. `keys` are uint64, and `row` picks one. Its
    neighbours' states are made along with its own, and kept for the next calls.
    """

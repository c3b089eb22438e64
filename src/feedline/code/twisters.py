"""Seeds the global generators for one sample after another, faster than their own methods do.

Python's and NumPy's are Mersenne Twisters. The kernel makes their states for many keys at once, and
writes them into the generators' memory. That is done only if a trial gives the very same states.
"""

import ctypes
import functools
import random
from collections.abc import Callable
from typing import Any

import numpy as np

from feedline.code import _kernel
from feedline.code.generators import global_generators, torch_generator
from feedline.code.seeding import seed_globals

_State = ctypes.c_uint32 * 625  # The words, and how many of them have been used.
_FEW = 8  # For fewer keys, the generators' own methods are faster.


def seeder(keys: list[int]) -> Callable[[int], None]:
    """`seed_globals`, for these keys."""
    numpy: Any = np.random  # Its stubs leave these two out.
    current, install = numpy.get_bit_generator, numpy.set_bit_generator
    python, bits = global_generators()[0], current()
    if len(keys) < _FEW or type(bits) is not np.random.MT19937 or not _is_layout_known():
        return seed_globals
    write = functools.partial(
        _kernel.seed, *_memory(python, bits), np.array(keys, np.uint64).tobytes()
    )
    rows, lock = {key: row for row, key in enumerate(keys)}, bits.lock

    def seed(key: int) -> None:
        if current() is not bits:
            seed_globals(key)
            return
        with lock:  # Another thread may be drawing, without the GIL.
            write(rows[key])
        # Each makes normal numbers in pairs, and must forget the second.
        python.gauss_next = None
        install(bits)
        if generator := torch_generator():
            generator.manual_seed(key)

    return seed


def _memory(python: random.Random, bits: np.random.MT19937) -> tuple[Any, Any]:
    places = id(python) + object.__basicsize__, bits.ctypes.state_address
    return _State.from_address(places[0]), _State.from_address(places[1])


@functools.cache
def _is_layout_known() -> bool:
    if random.Random.__mro__[1].__basicsize__ - object.__basicsize__ < ctypes.sizeof(_State):
        return False
    python, bits, key = random.Random(0), np.random.MT19937(0), 0x0123456789ABCDEF
    _kernel.seed(*_memory(python, bits), np.uint64(key).tobytes(), 0)
    ours, theirs = np.random.RandomState(bits), np.random.RandomState(key >> 32)
    return python.getstate() == random.Random(key).getstate() and ours.bytes(64) == theirs.bytes(64)

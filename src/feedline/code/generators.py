"""Random generators that a function holds for itself, found by following what it refers to.

Each worker has a copy of them, so left alone they would all draw the same numbers.
"""

import contextlib
import functools
import gc
import hashlib
import itertools
import logging
import random
import sys
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from types import (
    BuiltinMethodType,
    CodeType,
    FunctionType,
    MemberDescriptorType,
    MethodType,
    ModuleType,
)
from typing import Any

import numpy as np

from feedline.code import bytecode
from feedline.code.installed import is_own_place
from feedline.code.live import live_checksum
from feedline.core.nested import SIMPLE

Wanted = Callable[[Any], bool]

_LONG = 256  # A longer container is searched past its first item only if that holds what is wanted.
_DEEP = 500  # What lies deeper could not be pickled either.
_IMMUTABLE = 1 << 8  # The flag of a compiled class, which has many methods and nothing else.

_round = 0


def search_again() -> None:
    """For functions that run in the trainer, which may have given them other generators."""
    global _round
    _round += 1


class OwnGenerators:
    """Those of one function. What has been found stays in its process."""

    def __init__(self) -> None:
        self._found: dict[int, Any] = {}  # By a hash of the way to each, which salts its seed.
        self._round: int | None = None

    def __reduce__(self) -> tuple[Any, ...]:
        return OwnGenerators, ()

    @property
    def are_known(self) -> bool:
        return self._round == _round

    def find(self, function: object, *, is_final: bool = False) -> bool:
        """Whether there are new ones."""
        known, shared = set(map(id, self._found.values())), global_generators()
        found = _search(function, {id(each): each for each in shared}, _is_a_generator)
        self._found = {_salt(way): generator for way, generator in found}
        self._round = _round if is_final else None
        return not known.issuperset(map(id, self._found.values()))

    def seed(self, key: int) -> None:
        for salt, generator in self._found.items():
            _seed(generator, key ^ salt)

    def fingerprint(self) -> bytes:
        """It changes with any draw from them, or from the global ones."""
        every = (*self._found.values(), *global_generators())
        return live_checksum([_state(generator) for generator in every])

    def restored(self) -> contextlib.AbstractContextManager[None]:
        """The trainer may draw from them too."""
        return restored(self._found.values())

    def saved(self) -> Callable[[], None]:
        """With the global ones."""
        return saved([*self._found.values(), *global_generators()])


@contextlib.contextmanager
def restored(generators: Iterable[Any]) -> Iterator[None]:
    restore = saved(generators)
    try:
        yield
    finally:
        restore()


def saved(generators: Iterable[Any]) -> Callable[[], None]:
    """A function that puts them back as they are now."""
    states = [(generator, _state(generator)) for generator in generators]

    def restore() -> None:
        for generator, state in states:
            _set_state(generator, state)

    return restore


def _salt(way: str) -> int:
    return int.from_bytes(hashlib.blake2b(ascii(way).encode(), digest_size=8).digest())


def global_generators() -> list[Any]:
    ours = [random.random.__self__, np.random.rand.__self__]  # type: ignore[attr-defined]
    return [*ours, torch] if (torch := torch_generator()) else ours


def torch_generator() -> Any:
    """None until torch has been imported."""
    return getattr(sys.modules.get("torch"), "default_generator", None)


def is_generator(kind: type) -> bool:
    torch = getattr(sys.modules.get("torch"), "Generator", ())
    kinds: Any = (random.Random, np.random.RandomState, np.random.BitGenerator, torch)
    return issubclass(kind, kinds) and not issubclass(kind, random.SystemRandom)


def _seed(generator: Any, key: int) -> None:
    if isinstance(generator, random.Random):
        generator.seed(key)
    elif isinstance(generator, np.random.BitGenerator):
        _set_state(generator, _state(type(generator)(key)))
    elif not isinstance(generator, np.random.RandomState):
        generator.manual_seed(key)
    elif isinstance(bits := generator._bit_generator, np.random.MT19937):
        generator.seed(key >> 32)
    else:
        generator.set_state(np.random.RandomState(type(bits)(key)).get_state(legacy=False))


def _state(generator: Any) -> Any:
    if isinstance(generator, random.Random):
        return generator.getstate()
    if isinstance(generator, np.random.RandomState):
        state: Any = generator.get_state(legacy=False)
        if state["bit_generator"] == "MT19937":  # It is read back word by word, fastest thus.
            state["state"]["key"] = state["state"]["key"].tolist()
        return state
    if isinstance(generator, np.random.BitGenerator):
        return generator.__getstate__()  # Unlike `state`, it has the seed that `spawn` draws from.
    return generator.get_state()


def _set_state(generator: Any, state: Any) -> None:
    if isinstance(generator, random.Random):
        generator.setstate(state)
    elif isinstance(generator, np.random.BitGenerator):
        generator.__setstate__(state)  # type: ignore[attr-defined]
    else:
        generator.set_state(state)


def held_by(function: object, is_wanted: Wanted) -> list[Any]:
    """The same search, for objects of another kind."""
    return [value for _, value in _search(function, {}, is_wanted)]


def reached_from(*starts: object) -> tuple[list[CodeType], list[Any]]:
    """Of all that they lead to: the user's own code, and every value."""
    values = values_reached(*starts)
    codes = (value.__code__ for value in values if type(value) is FunctionType)
    return [code for code in codes if is_own_place(code.co_filename)], values


def values_reached(*starts: object) -> list[Any]:
    seen: dict[int, Any] = {}
    for start in starts:
        deque(_search(start, seen, lambda _: False), 0)
    return list(seen.values())


def _is_a_generator(value: Any) -> bool:
    return is_generator(type(value))


def _search(start: object, seen: dict[int, Any], is_wanted: Wanted) -> Iterator[tuple[str, Any]]:
    """Breadth first and by name, so that the way to a generator is the same in every process."""
    waiting: deque[tuple[str, Any]] = deque([("", start)])
    while waiting:
        way, value = waiting.popleft()
        if id(value) in seen:
            continue
        seen[id(value)] = value
        if is_wanted(value):
            yield way, value
            continue
        if way.count("/") < _DEEP:
            parts = itertools.chain(_items(value, seen, is_wanted), _attributes(value))
            waiting += ((f"{way}/{name}", part) for name, part in parts if type(part) not in SIMPLE)


def _items(value: Any, seen: dict[int, Any], is_wanted: Wanted) -> list[tuple[Any, Any]]:
    # By `type`, and by the base's own methods, since a proxy's would run code of its own.
    base: Any = next((b for b in (dict, list, tuple, deque) if issubclass(type(value), b)), None)
    if base is None:
        return []
    items = iter(dict.values(value)) if base is dict else base.__iter__(value)
    first = list(itertools.islice(items, 1))
    if base.__len__(value) > _LONG and not any(_search(first[0], tried := dict(seen), is_wanted)):
        seen |= tried  # The first item's class and functions often stand for all the others'.
        return []
    return list(enumerate([*first, *items]))


def _attributes(value: Any) -> list[tuple[Any, Any]]:
    kind = type(value)
    if kind is FunctionType:
        return _referred_to(value)
    if kind in (MethodType, BuiltinMethodType, staticmethod, classmethod, property):
        return [(name, getattr(value, name, None)) for name in ("__self__", "__func__", "fget")]
    if kind is functools.partial:
        return [("func", value.func), ("args", value.args), ("keywords", value.keywords)]
    if _is_own_cache(value):  # Only the collector can see what it has kept.
        return [*_by_name(vars(value)), *enumerate(gc.get_referents(value)[: 4 * _LONG])]
    if issubclass(kind, np.random.Generator):
        return [("bits", value.bit_generator)]
    if issubclass(kind, ModuleType | logging.Logger):
        return []
    if issubclass(kind, type) and (value.__flags__ & _IMMUTABLE or _is_ours(value)):
        return []
    if issubclass(kind, type):
        return [*_by_name(vars(value)), *enumerate(value.__bases__)]
    variables = _variables(value)
    if kind.__module__ == "datasets.iterable_dataset":
        # Hugging Face draws only from copies, and its seed decides what `take` holds out.
        variables.pop("generator", None)
    return [*_by_name(variables), ("__class__", kind)]


def _is_ours(kind: type) -> bool:
    """Feedline's classes hold nothing of the user's, and lead to hundreds of functions."""
    return str(vars(kind).get("__module__")).startswith("feedline.")


def _is_own_cache(value: Any) -> bool:
    """Those of libraries, such as typing's, lead to every class that the process has used."""
    is_cache = type(value) is functools._lru_cache_wrapper
    code = is_cache and getattr(vars(value).get("__wrapped__"), "__code__", None)
    return isinstance(code, CodeType) and is_own_place(code.co_filename)


def _variables(value: Any) -> dict[Any, Any]:
    found: dict[Any, Any] = {}
    with contextlib.suppress(AttributeError):
        found |= object.__getattribute__(value, "__dict__")
    for base in type(value).__mro__:
        slots = vars(base).items() if "__slots__" in vars(base) else ()
        for name, slot in (pair for pair in slots if type(pair[1]) is MemberDescriptorType):
            with contextlib.suppress(AttributeError):
                found[name] = slot.__get__(value)
    return found


def _referred_to(function: FunctionType) -> list[tuple[Any, Any]]:
    """Of an installed function, not its globals, or the search would cover whole libraries."""
    code, found = function.__code__, dict(vars(function))
    found |= {"__defaults__": function.__defaults__, "__kwdefaults__": function.__kwdefaults__}
    found |= bytecode.closure(function)
    if is_own_place(code.co_filename) and not str(function.__module__).startswith("feedline."):
        names = bytecode.names(code)
        # A name may be a global, a module that the function imports, or a variable of either.
        waiting = deque([("", function.__globals__), ("import ", sys.modules)])
        visited = {id(function.__globals__)}
        while waiting:
            way, scope = waiting.popleft()
            for name in sorted(names & scope.keys()):
                found[way + name] = value = scope[name]
                if _is_own_module(value) and id(vars(value)) not in visited:
                    visited.add(id(vars(value)))
                    waiting.append((f"{name}.", vars(value)))
    return _by_name(found)


def _is_own_module(value: Any) -> bool:
    path = vars(value).get("__file__") if type(value) is ModuleType else None
    return isinstance(path, str) and is_own_place(path)


def _by_name(variables: Any) -> list[tuple[Any, Any]]:
    return sorted(variables.items(), key=lambda pair: str(pair[0]))

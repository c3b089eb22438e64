"""Ops that are made of other ops, or of a user's function; and what makes a list of ops sound."""

import copy
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from time import perf_counter
from typing import Any, TypeAlias

import numpy as np

from feedline.core import timing
from feedline.core.errors import BatchError, UsageError
from feedline.core.nested import describe, is_instance
from feedline.image import arguments
from feedline.image.geometry import Replaced, Size, View, root_of
from feedline.image.last import ChannelsFirst, Normalize, RandomErasing
from feedline.image.ops import Draw, Op, applied, output_size, up_to, weighted

Transform: TypeAlias = Op | Callable[[Any], Any]
Seeded: TypeAlias = Callable[[Any, int], Any]  # A function, called with the key for its draws.

# Of torchvision's transforms, those that are known to leave masks and boxes in place.
_STILL = {
    *("ColorJitter", "Grayscale", "RandomGrayscale", "GaussianBlur", "GaussianNoise", "JPEG"),
    *("RandomAdjustSharpness", "RandomAutocontrast", "RandomEqualize", "RandomInvert", "RGB"),
    *("RandomPosterize", "RandomSolarize", "RandomPhotometricDistort", "RandomChannelPermutation"),
    *("ToImage", "ToTensor", "PILToTensor", "ToPILImage", "ToPureTensor", "ToDtype", "Normalize"),
    *(
        "RandomErasing",
        "ConvertImageDtype",
        "Compose",
        "RandomApply",
        "RandomChoice",
        "RandomOrder",
    ),
}


@dataclass(frozen=True)
class Call(Op):
    """A user's function of a Pillow image. A stage gives it `seeded`, its way to be called."""

    takes_tensors = True

    function: Callable[[Any], Any]
    seeded: Seeded | None = field(default=None, compare=False)

    @property
    def name(self) -> str:
        return getattr(self.function, "__name__", type(self.function).__name__)

    def size_after(self, size: Size | None) -> None:
        return None

    def apply(self, view: View, draw: Draw) -> View:
        from feedline.image.decode import as_pillow, open_source

        assert self.seeded
        if isinstance(view, Replaced) and view.is_final:  # As in a Compose.
            given = view.value
        else:
            show = root_of(view).show
            assert show
            given = as_pillow(show(view))
        start = perf_counter()
        result = self.seeded(given, up_to(2**32 - 1, draw) << 32 | up_to(2**32 - 1, draw))
        timing.add_part("function", self.name, perf_counter() - start)
        is_array = isinstance(result, np.ndarray)
        if is_instance(result, "PIL.Image", "Image") or (is_array and result.dtype == np.uint8):
            source: Any = open_source(result, False, None, alpha=True)[0]
            return Replaced(view, source.size, source.pixels.copy(), is_final=False)
        if not (is_array or is_instance(result, "torch", "Tensor")):
            found = "None" if result is None else f"a value that is {describe(result)}"
            raise BatchError(
                f"The op {self.name} returned {found}. Make it return a Pillow image, an array or "
                "a tensor. For several results from one image, pass views=."
            )
        return Replaced(view, view.size, result, is_final=True)


class Group(Op):
    takes_tensors = True

    transforms: tuple[Op, ...]


@dataclass(frozen=True, init=False)
class RandomApply(Group):
    """Applies all of some ops, or none of them, by chance.

    Args:
        transforms: The ops, or functions of a Pillow image, to apply in order.
        p: The probability that they are applied.
    """

    transforms: tuple[Op, ...]
    p: float

    def __init__(self, transforms: Sequence[Transform], p: float = 0.5) -> None:
        vars(self).update(transforms=_members(transforms), p=arguments.probability(p))

    def apply(self, view: View, draw: Draw) -> View:
        return applied(self.transforms, view, draw) if draw() < self.p else view

    def size_after(self, size: Size | None) -> Size | None:
        after = output_size(self.transforms, size)
        return after if after == size or self.p == 1 else None


@dataclass(frozen=True, init=False)
class RandomChoice(Group):
    """Applies one of several ops, chosen at random.

    Args:
        transforms: The ops, or functions of a Pillow image, to choose from. An item may be a list
            of ops, which are then all applied.
        p: A weight for each item. By default all are equally likely.
    """

    transforms: tuple[Op, ...]
    p: tuple[float, ...]

    def __init__(
        self,
        transforms: Sequence[Transform | Sequence[Transform]],
        p: Sequence[float] | None = None,
    ) -> None:
        members = _members(transforms)
        weights = arguments.numbers("p", [1] * len(members) if p is None else p, (len(members),), 0)
        if not any(weights):
            raise UsageError(f"p={p!r} leaves nothing to choose. Pass a weight above 0.")
        vars(self).update(transforms=members, p=weights)

    def apply(self, view: View, draw: Draw) -> View:
        return applied([self.transforms[weighted(self.p, draw)]], view, draw)

    def size_after(self, size: Size | None) -> Size | None:
        sizes = {op.size_after(size) for op in self.transforms}
        return sizes.pop() if len(sizes) == 1 else None


def as_op(given: Any) -> Op:
    if isinstance(given, Op):
        return given
    if isinstance(given, type) or not callable(given):
        fix = "Pass ops such as fl.image.Resize(256), or functions of a Pillow image, one by one"
        fix = f"Write {given.__name__}(...)" if isinstance(given, type) else fix
        raise UsageError(f"{given!r:.200} is not an image op. {fix}.")
    return Call(given)


def leaves(ops: Iterable[Op]) -> Iterator[Op]:
    for op in ops:
        yield from leaves(op.transforms) if isinstance(op, Group) else [op]


def calls(ops: Iterable[Op]) -> list[Call]:
    return [op for op in leaves(ops) if isinstance(op, Call)]


def with_calls(ops: Iterable[Op], seeded: Callable[[Call], Seeded]) -> tuple[Op, ...]:
    """The ops, with a way to call each function among them."""

    def one(op: Op) -> Op:
        if isinstance(op, Group):
            vars(op := copy.copy(op))["transforms"] = with_calls(op.transforms, seeded)
        return Call(op.function, seeded(op)) if isinstance(op, Call) else op

    return tuple(map(one, ops))


def check_order(ops: Sequence[Op], channels: int) -> None:
    """Refuse what could not follow `Normalize` and `ChannelsFirst`, or fits other channels."""
    seen: list[str] = []
    for op in leaves(ops):
        name = op.name if isinstance(op, Call) else type(op).__name__
        is_last = isinstance(op, Normalize | ChannelsFirst)
        if seen and (name in seen or not (is_last or isinstance(op, RandomErasing))):
            raise UsageError(
                f"{name} follows {seen[-1]}. Put Normalize and ChannelsFirst last, and once each; "
                "only RandomErasing may follow them."
            )
        if isinstance(op, Normalize):
            _check_channels("Normalize", op.levels[:2], channels)
        elif isinstance(op, RandomErasing) and op.value:
            _check_channels("RandomErasing", [op.value], channels)
            if "Normalize" not in seen and any(level < 0 or level % 1 for level in op.value):
                raise UsageError(
                    f"RandomErasing got value={op.value}, but levels are whole numbers from 0 to "
                    "255 here. Pass such a value, or put it after Normalize."
                )
        seen += [name] * is_last


def output_form(ops: Sequence[Op], channels: int) -> tuple[tuple[int, ...], str] | None:
    """The shape and the dtype of every result, if the ops fix them whatever the image."""
    if (size := output_size(ops)) is None:
        return None
    dtype = next((op.levels.dtype for op in ops if isinstance(op, Normalize)), "uint8")
    return ((channels, *size) if ChannelsFirst() in ops else (*size, channels)), dtype


def may_move_pixels(function: Any) -> bool:
    kind = type(function)
    if not (kind.__module__.startswith("torchvision.") and kind.__name__ in _STILL):
        return True
    return any(map(may_move_pixels, getattr(function, "transforms", ())))


def _check_channels(name: str, lists: Sequence[Sequence[float]], channels: int) -> None:
    if wrong := [each for each in lists if len(each) not in (1, channels)]:
        raise UsageError(
            f"{name} got {wrong[0]}, but the images have {channels} channel{'s' * (channels > 1)}. "
            "Pass one number, or one for each channel."
        )


def _members(transforms: Any) -> tuple[Op, ...]:
    if not (isinstance(transforms, list | tuple) and transforms):
        raise UsageError(f"transforms={transforms!r:.200} is not allowed. Pass a list of ops.")
    ops = tuple(
        RandomApply(op, 1) if isinstance(op, list | tuple) else as_op(op) for op in transforms
    )
    if last := [op for op in ops if isinstance(op, Normalize | ChannelsFirst)]:
        raise UsageError(
            f"{type(last[0]).__name__} must apply to every image, or they would not stack. Put it "
            "after the RandomApply or RandomChoice."
        )
    return ops

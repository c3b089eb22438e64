"""Batches as a framework's tensors, sent to its device a step before they are needed."""

import functools
from collections.abc import Callable, Iterator
from typing import Any, Literal, get_args

from feedline.core.errors import UsageError, one_of
from feedline.loader.frameworks.target import Target
from feedline.loader.frameworks.to_jax import JaxTarget
from feedline.loader.frameworks.to_tensorflow import TensorFlowTarget
from feedline.loader.frameworks.to_torch import torch_target
from feedline.planning.plan import Delivery

Framework = Literal["numpy", "torch", "jax", "tensorflow"]


def target(to: Framework, device: Any) -> Target:
    one_of("to", to, get_args(Framework))
    if to == "torch":
        return torch_target(device)
    if to == "jax":
        return JaxTarget(device)
    if to == "tensorflow":
        return TensorFlowTarget(device)
    if device is not None:
        raise UsageError(
            f"device={device!r} needs a framework, since NumPy has no devices. Pass to='torch', "
            "to='jax' or to='tensorflow' too."
        )
    return Target()


def sent(target: Target, delivery: Delivery) -> Delivery:
    """With an `Arrival` in place of the batch. A batch that cannot be sent fails on arrival."""
    try:
        return Delivery(target.send(delivery.value, delivery.after), *delivery[1:])
    except Exception as error:
        return delivery._replace(value=functools.partial(_raise, error))


def one_ahead(feed: Iterator[Delivery], failed: Callable[[], None]) -> Iterator[Delivery]:
    """Draw each step before the one in front of it is handed over, but keep its error till then.

    This has no thread, since drawing can run users' functions, which seed the global generators.
    It stops at an epoch's end, so that the last batch never waits for an epoch that may not come.
    """
    for current in feed:
        while current.after.samples:
            try:
                following = next(feed)
            except Exception:
                failed()
                yield current
                raise
            yield current
            current = following
        yield current


def _raise(error: Exception) -> None:
    raise error

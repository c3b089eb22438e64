"""What torch's workers inherit by being forked, and scripts rely on. Feedline's start afresh."""

import importlib
import os
import sys
from typing import Any, NamedTuple, Self

import torch
from torch import distributed
from torch.utils.data._utils import collate

from feedline.sources.single_rank import VARIABLES

_DEFAULTS = {
    ("PIL.Image", "MAX_IMAGE_PIXELS"): 2**30 // 12,
    ("PIL.ImageFile", "LOAD_TRUNCATED_IMAGES"): False,
    ("PIL.PngImagePlugin", "MAX_TEXT_CHUNK"): 2**20,
    ("PIL.PngImagePlugin", "MAX_TEXT_MEMORY"): 2**26,
}


def ranks() -> tuple[int, int] | None:
    """This process's rank in torch's group, and the group's size."""
    if distributed.is_available() and distributed.is_initialized():
        return distributed.get_rank(), distributed.get_world_size()
    return None


class Inherited(NamedTuple):
    """Without the ranks, an iterable dataset that shards itself would give each of them all."""

    ranks: tuple[int, int] | None
    variables: dict[str, str]
    dtype: Any
    collators: dict[Any, Any]
    settings: list[tuple[str, str, Any]]

    @classmethod
    def here(cls) -> Self:
        return cls(
            ranks(),
            {name: os.environ[name] for name in VARIABLES if name in os.environ},
            torch.get_default_dtype(),
            dict(collate.default_collate_fn_map),
            [
                (module, name, value)
                for (module, name), default in _DEFAULTS.items()
                if (value := getattr(sys.modules.get(module), name, default)) != default
            ],
        )

    def adopt(self) -> None:
        if self.ranks and not ranks():  # With no backend, so a collective is an error.
            distributed.distributed_c10d._update_default_pg(distributed.ProcessGroup(*self.ranks))
        for name in VARIABLES:  # A service may have been started by a launcher of its own.
            os.environ.pop(name, None)
        os.environ.update(self.variables)
        torch.set_default_dtype(self.dtype)
        collate.default_collate_fn_map.update(self.collators)
        for module, name, value in self.settings:
            setattr(importlib.import_module(module), name, value)

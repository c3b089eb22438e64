"""Processes that each hold a part of one model must get the same rows, and so count as one rank."""

import gc
import inspect
import re
import sys
from collections.abc import Hashable, Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np

from feedline.core.callers import lightning_strategy
from feedline.core.errors import UsageError

_SHARED_AXIS = re.compile(r"(?i)[tcspm]p|(tensor|context|sequence|pipe|model).*")


class Replica(NamedTuple):
    """Which of how many copies of the model this process belongs to."""

    number: int
    copies: int
    origin: str


def framework_replica() -> Replica | None:
    """What a framework in this process says, if one has laid the model out."""
    return _of_deepspeed() or _of_lightning() or _of_keras() or _of_accelerate()


def replica_holding(rows: Iterable[tuple[int, Hashable]], own: int, origin: str) -> Replica | None:
    """From each process and a piece of the batch that it holds. None if no two hold the same."""
    pieces: dict[int, set[Hashable]] = {}
    for process, piece in rows:
        pieces.setdefault(process, set()).add(piece)
    count = len(set().union(*pieces.values()))
    if count == sum(map(len, pieces.values())):
        return None
    shares = list(dict.fromkeys(frozenset(pieces[process]) for process in sorted(pieces)))
    if own not in pieces or {len(share) * len(shares) for share in shares} != {count}:
        raise UsageError(
            f"In {origin}, processes hold overlapping or unequal parts of a batch, so no rank= and "
            "world_size= can give each its rows. Put the batch's axis first in the mesh."
        )
    return Replica(shares.index(frozenset(pieces[own])), len(shares), origin)


def refuse_unknown_layout(torch: Any) -> None:
    """A mesh shows that processes share a model, but not that this loader feeds that model."""
    groups = torch.distributed_c10d._world.pg_map
    axes = [(group.group_desc, group.size()) for group in groups]  # Megatron names its groups.
    for mesh in (meshes := instances(torch.device_mesh.DeviceMesh)):
        axes += zip(mesh.mesh_dim_names or (), mesh.shape, strict=False)
    for name, size in axes:
        if size > 1 and _SHARED_AXIS.fullmatch(name):
            raise _unknown_layout(size, f"a mesh axis or group named {name!r}")
    if meshes and (size := max(_tensor_parallel_sizes(), default=1)) > 1:
        raise _unknown_layout(size, "a mesh that was given to parallelize_module")


def _unknown_layout(size: int, place: str) -> UsageError:
    return UsageError(
        f"This process is one of {size} in {place}, so they may share a model and need the same "
        "rows. Pass the loader its data-parallel rank= and world_size=."
    )


def _tensor_parallel_sizes() -> Iterator[int]:
    """A mesh needs no names, and then only the hooks on a model's layers show what it is for."""
    if not (style := sys.modules.get("torch.distributed.tensor.parallel.style")):
        return
    codes = filter(inspect.iscode, style.distribute_module.__code__.co_consts)
    for hook in filter(inspect.isfunction, gc.get_referrers(*codes)):
        held = inspect.getclosurevars(hook).nonlocals
        if inspect.getmodule(getattr(held.get("input_fn"), "func", None)) is style:
            yield held["device_mesh"].size()


def instances(kind: type) -> list[Any]:
    """Of a class that keeps no list of them. It takes a scan of the heap."""
    return [each for each in gc.get_referrers(kind) if type(each) is kind]


def accelerate_state() -> dict[str, Any]:
    """Empty until an `Accelerator` has been made."""
    module = sys.modules.get("accelerate.state")
    return module.AcceleratorState._shared_state if module else {}


def keras_distribution() -> Any:
    module = sys.modules.get("keras.distribution")
    distribution = module and module.distribution()
    return distribution if distribution and distribution.num_processes > 1 else None


def _of_deepspeed() -> Replica | None:
    """For Ulysses, which is a layout too, each rank reads its own batches."""
    layout: Any = getattr(sys.modules.get("deepspeed.utils.groups"), "mpu", None)
    if layout is None or hasattr(layout, "initialize_sequence_parallel"):
        return None
    if not sys.modules["torch.distributed"].is_initialized():  # The layout outlives the group.
        return None
    ranks = layout.get_data_parallel_rank(), layout.get_data_parallel_world_size()
    return Replica(*ranks, "DeepSpeed's engine")


def _of_lightning() -> Replica | None:
    strategy = lightning_strategy()
    if sampler := getattr(strategy, "distributed_sampler_kwargs", None):
        return Replica(sampler["rank"], sampler["num_replicas"], type(strategy).__name__)
    return None


def _of_keras() -> Replica | None:
    """Keras's own `data_shard_id` is right only if the batch's axis is the mesh's first."""
    if not (distribution := keras_distribution()):
        return None
    mesh, backend = distribution.device_mesh, sys.modules["keras"].backend.backend()
    if backend == "jax":
        processes = [device.process_index for device in mesh.backend_mesh.devices.flat]
    else:  # torch has a process for each device, as in "gpu:3".
        processes = [int(name.rpartition(":")[2]) for name in mesh.devices.flat]
    pieces = np.indices(mesh.shape)[mesh.axis_names.index(distribution.batch_dim_name)]
    origin = f"Keras's {type(distribution).__name__}"
    rows = zip(processes, pieces.flat, strict=True)
    return replica_holding(rows, distribution._process_id, origin)


def _of_accelerate() -> Replica | None:
    """Its meshes end with these two axes. For sequence parallelism, each rank reads its own."""
    state = accelerate_state()
    # On CPUs it can take itself for one process, while DeepSpeed runs on several.
    if not (config := state.get("parallelism_config")) or state["num_processes"] == 1:
        return None
    sharing = config.tp_size * config.cp_size
    ranks = state["process_index"] // sharing, max(1, state["num_processes"] // sharing)
    return Replica(*ranks, "accelerate's parallelism_config")

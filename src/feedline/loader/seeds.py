"""Ranks take their shares from one order, so with `seed + rank` those would overlap."""

import os
import sys
from collections import Counter

from feedline.core.errors import UsageError
from feedline.planning.plan import Plan

_made: Counter[str] = Counter()  # Loaders of each kind so far, which are as many on every rank.


def refuse_other_seeds(plan: Plan) -> None:
    """Through torch's store, where the first rank leaves its seed and no rank waits for another."""
    torch, pipeline, seed = sys.modules.get("torch.distributed"), plan.pipeline, plan.survey.seed
    if not (pipeline.varies and torch and torch.is_available() and torch.is_initialized()):
        return
    if not 1 < plan.world_size == torch.get_world_size():
        return
    _made[kind := f"{plan.survey.manifest.digest} {plan.describe_order()}"] += 1
    key = f"feedline {os.environ.get('TORCHELASTIC_RESTART_COUNT')} {_made[kind]} {kind}"
    first = int(torch.distributed_c10d._get_default_store().compare_set(key, "", str(seed)))
    if first != seed:
        raise UsageError(
            f"This loader has seed={seed} on rank {plan.rank}, and seed={first} on another, so "
            "their shares would overlap and leave samples out. Give every rank the same seed: "
            "each sample gets its own augmentation anyway."
        )

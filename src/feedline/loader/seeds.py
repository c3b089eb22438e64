"""Ranks take their shares from one order, so with another seed or source those would overlap."""

from collections import Counter

from feedline.core.errors import UsageError
from feedline.core.job_store import job_store
from feedline.pipeline.request import Scan
from feedline.pipeline.source import Scanned
from feedline.planning.plan import Plan
from feedline.planning.workers import Workers

_made: Counter[str] = Counter()  # Loaders of each kind so far, which are as many on every rank.


def refuse_other_orders(plan: Plan, workers: Workers) -> None:
    """Through torch's store, where the first rank leaves its values and none waits for another."""
    if plan.world_size == 1:
        return
    sources, manifest, seed = plan.pipeline.sources(), plan.survey.manifest, plan.survey.seed
    for source in sources.values():
        source.refuse_ranks(plan.rank)
    if not (job := job_store()):
        return
    firsts = [p for p in manifest.parts if not p.number and sources[p.source].is_users_object]
    if plan.world_size != job.size or not (firsts or plan.pipeline.varies):
        return
    _made[kind := f"{manifest.digest} {plan.describe_order()}"] += 1
    store, key = job.values, job.key(f"{_made[kind]} {kind}")
    if (first := int(store.compare_set(key, "", str(seed)))) != seed:
        raise UsageError(
            f"This loader has seed={seed} on rank {plan.rank}, and seed={first} on another, so "
            "their shares would overlap and leave samples out. Give every rank the same seed: "
            "each sample gets its own augmentation anyway."
        )
    scans = workers.run(Scan((part,), costly=True) for part in firsts)
    for part, (scanned,) in zip(firsts, scans, strict=True):
        digest = Scanned(*scanned).digest
        if store.compare_set(f"{key} {part.source}", "", digest.decode()) != digest:
            raise UsageError(
                f"On rank {plan.rank}, {part.path} starts with other samples than on another "
                "rank, so their shares would overlap or leave samples out. Build the same on every "
                "rank, with all the data and the same seeds: the loader divides it. Give any "
                "loader that only one rank reads rank=0 and world_size=1."
            )

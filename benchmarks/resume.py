"""What it costs to resume early and late: from loading a state of 4 ranks to the first batch."""

import statistics
import time

import feedline as fl

GLOBAL_SIZE, ROUNDS = 256, 51
STEPS = (10, 10**6)

data = fl.source(range(10**9)).shuffle().batch(global_size=GLOBAL_SIZE)
saved = fl.Loader(data, workers=0, rank=0, world_size=4).state_dict()


def milliseconds(loader: fl.Loader, step: int) -> float:
    start = time.perf_counter()
    loader.load_state_dict({**saved, "samples": step * GLOBAL_SIZE})
    next(iter(loader))
    return 1000 * (time.perf_counter() - start)


for world_size in (1, 2, 8):
    # In this process, so that all the work is timed and none is done ahead.
    with fl.Loader(data, workers=0, rank=0, world_size=world_size) as loader:
        rounds = [[milliseconds(loader, step) for step in STEPS] for _ in range(ROUNDS)]
    early, late = (statistics.median(times) for times in zip(*rounds, strict=True))
    ratio = statistics.median(late / early for early, late in rounds)
    print(
        f"Resume on {world_size} ranks: {early:.1f} ms at step {STEPS[0]}, {late:.1f} ms at step "
        f"{STEPS[1]:,}, ratio {ratio:.2f}"
    )

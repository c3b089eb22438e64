"""`feedline profile`: runs a pipeline for a stand-in trainer, and says where the time goes."""

import json
import math
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from feedline.core.errors import FeedlineError, UsageError
from feedline.core.machine import rank_cores
from feedline.core.progress import with_progress
from feedline.core.settings import size_text
from feedline.core.text import counted
from feedline.loader.loader import Loader
from feedline.planning.tally import Traced
from feedline.tools.pipelines import load_pipeline
from feedline.tools.terminal import say, say_columns

_WARM_UP = 0.25  # Of the time to measure. Workers import and fill their queues in it.
_JOINING_SECONDS = 30.0
_LEAST_STEPS = 4
_TYPICAL_STEP_SECONDS = 0.1  # For a trainer that takes no time, no number of workers is enough.
_TRACED_SECONDS = 1e-4  # Lone samples come by the million, and most with no wait to speak of.


def run_profile(
    pipeline: str,
    step_seconds: float,
    seconds: float,
    workers: int | None,
    trace: str | None,
    service: str | None,
) -> None:
    _check_options(step_seconds, seconds, workers, trace, service)
    data, traced = load_pipeline(pipeline), list[Traced]() if trace else None
    with Loader(data, workers=workers, service=service, rank=0, world_size=1) as loader:
        statistics, loader._runner.tally.trace = loader._statistics, traced
        steps = _training(loader, step_seconds, traced)
        _warm_up(loader, steps, _WARM_UP * seconds)
        start = statistics.totals()
        count = _go_on(steps, seconds, "Profiling")
        report = statistics.report(start, 0 if step_seconds else _TYPICAL_STEP_SECONDS)
    _show(report, count)
    if trace and traced:
        _write_trace(trace, traced)
    if not step_seconds:
        say("This trainer took no time for a step. Pass --step-seconds with what yours takes.")
    if not service and max(report["workers"], report["enough_workers"]) > rank_cores():
        say(
            f"This host has {counted(rank_cores(), 'core')}. More workers than that help only "
            "with waits, unless a service puts them on other machines."
        )
    say(report["verdict"], bold=True)


def _check_options(
    step_seconds: float, seconds: float, workers: int | None, trace: str | None, service: str | None
) -> None:
    for name, value in ("--step-seconds", step_seconds), ("--seconds", seconds):
        if not math.isfinite(value):
            raise UsageError(f"{name} {value} is not allowed. Pass a number of seconds.")
    if service and workers is not None:
        raise UsageError("A service brings its own workers. Pass --service or --workers, not both.")
    if trace and (Path(trace).is_dir() or not Path(trace).parent.is_dir()):
        raise UsageError(f"Cannot write --trace {trace}. Name a file in a folder that exists.")


def _training(loader: Loader, step_seconds: float, traced: list[Traced] | None) -> Iterator[None]:
    """Each item is a step, through as many epochs as it takes."""
    while True:
        asked_at, got_at = time.perf_counter(), None
        for _ in loader:
            got_at = time.perf_counter()
            if traced is not None and got_at - asked_at > _TRACED_SECONDS:
                traced.append(Traced("trainer", "waiting for data", asked_at, got_at))
            if step_seconds:
                time.sleep(step_seconds)
            yield
            asked_at = time.perf_counter()
        if got_at is None:
            raise FeedlineError(
                "The pipeline gives no batches. Check its take, skip, filter and remainder."
            )


def _warm_up(loader: Loader, steps: Iterator[None], seconds: float) -> None:
    next(steps)
    runner, deadline = loader._runner, time.perf_counter() + _JOINING_SECONDS
    expected = runner.workers(loader._resolved_ranks()).count()
    while 0 < runner.tally.workers < expected and time.perf_counter() < deadline:
        next(steps)
    _go_on(steps, seconds, "Warming up")


def _go_on(steps: Iterator[None], seconds: float, title: str) -> int:
    """Take steps for so long, and at least a few. Returns how many."""
    start, count = time.perf_counter(), 0
    for percent in with_progress(range(1, 101), 100, title):
        until, least = start + seconds * percent / 100, _LEAST_STEPS * percent / 100
        while count < least or time.perf_counter() < until:
            next(steps)
            count += 1
    return count


def _show(report: dict[str, Any], steps: int) -> None:
    stages, work = report["stage_seconds"], report["worker_seconds"]
    rows = [*stages.items(), ("other", max(0, work - sum(stages.values()))), ("In all", work)]
    unit, scale = ("ms", 1e3 / steps) if work / steps > 1e-3 else ("us", 1e6 / steps)
    table = [[name, f"{s * scale:9,.2f}", f"{s / (work or 1):5.0%}"] for name, s in rows]
    say_columns([["Workers' time", f"  {unit}/step", "Share"], *table])
    say()
    rate, queues = steps / report["seconds"], report["queues"]
    size = report["bytes"] / steps
    say_columns(
        [
            ["Start-up", f"{report['start_up_seconds']:.2f} s"],
            ["Rate", f"{rate:,.1f} steps/s with {counted(report['workers'], 'worker')}"],
            ["Moved", f"{size_text(size)} a step, {size_text(size * rate)}/s"],
            ["Queues", f"{queues['requested']} requested, {queues['ready']} ready"],
            ["Trainer waited", f"{report['waited_share']:.0%} of {report['seconds']:.1f} s"],
        ]
    )
    say()


def _write_trace(path: str, traced: list[Traced]) -> None:
    """In Chrome's trace format, which Perfetto opens."""
    origin = min(event.start for event in traced)
    tracks = {name: n for n, name in enumerate(sorted({event.track for event in traced}), 1)}
    events: list[dict[str, Any]] = [
        {"ph": "M", "name": "thread_name", "pid": 1, "tid": number, "args": {"name": name}}
        for name, number in tracks.items()
    ]
    for track, name, start, stop in traced:
        times = {"ts": 1e6 * (start - origin), "dur": 1e6 * (stop - start)}
        events.append({"ph": "X", "name": name, "pid": 1, "tid": tracks[track], **times})
    try:
        Path(path).write_text(json.dumps({"traceEvents": events}))
    except OSError as error:
        raise FeedlineError(f"Cannot write {path}: {error.strerror}. Choose another.") from None
    say(f"Wrote {path}, which Perfetto opens.")

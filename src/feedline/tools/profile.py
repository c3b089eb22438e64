"""`feedline profile`: runs a pipeline for a stand-in trainer, and says where the time goes."""

import itertools
import json
import time
from pathlib import Path
from typing import Any

from feedline.core.errors import FeedlineError, UsageError
from feedline.core.progress import with_progress
from feedline.core.settings import size_text
from feedline.loader.loader import Loader
from feedline.pipeline.tally import Traced
from feedline.tools.pipelines import load_pipeline
from feedline.tools.terminal import counted, say, say_columns

_WARM_UP = 0.2  # Of the steps. Workers start, import and fill their queues in these.


def run_profile(
    pipeline: str,
    steps: int,
    workers: int | None,
    service: str | None,
    step_seconds: float,
    trace: str | None,
    seed: int,
) -> None:
    if trace and not Path(trace).parent.is_dir():
        raise UsageError(f"Cannot write {trace}: its folder does not exist. Check the path.")
    data, warm_up = load_pipeline(pipeline), max(1, int(steps * _WARM_UP))
    options: dict[str, Any] = {"workers": workers, "service": service, "rank": 0, "world_size": 1}
    with Loader(data, seed=seed, **options) as loader:
        statistics, traced = loader._statistics, list[Traced]()
        loader._runner.tally.trace = traced if trace else None
        epochs = itertools.takewhile(bool, (_begun(loader) for _ in itertools.count()))
        batches, start = itertools.chain.from_iterable(epochs), None
        for step in with_progress(range(warm_up + steps), warm_up + steps, "Profiling"):
            asked_at = time.perf_counter()
            if next(batches, loader) is loader:
                raise FeedlineError(
                    f"{pipeline} gives no batches. Check its take, skip and filter."
                )
            traced.append(Traced("trainer", "waiting for data", asked_at, time.perf_counter()))
            start = statistics.totals() if step + 1 == warm_up else start
            time.sleep(step_seconds)
        report = statistics.report(start)
    _show(report, steps, step_seconds)
    if trace:
        _write_trace(trace, traced)
    say(report["verdict"], bold=True)


def _begun(loader: Loader) -> Any:
    """An epoch's batches, or None if it has none."""
    batches = iter(loader)
    first = list(itertools.islice(batches, 1))
    return itertools.chain(first, batches) if first else None


def _show(report: dict[str, Any], steps: int, step_seconds: float) -> None:
    stages, work = report["stage_seconds"], report["worker_seconds"]
    rows = [*stages.items(), ("other", max(0, work - sum(stages.values())))]
    table = [[name, f"{1000 * s / steps:8.2f}", f"{s / (work or 1):5.0%}"] for name, s in rows]
    say_columns([["Stage", " ms/step", "Share"], *table])
    say()
    seconds, queues = report["seconds"], report["queues"]
    say_columns(
        [
            ["Start-up", f"{report['start_up_seconds']:.2f} s"],
            ["Rate", f"{steps / seconds:,.1f} steps/s with {counted(report['workers'], 'worker')}"],
            ["Moved", f"{size_text(report['bytes'] / steps)} a step"],
            ["Queues", f"{queues['requested']} requests out, {queues['ready']} answers ready"],
            ["Trainer waited", f"{report['waited_share']:.0%} of the time"],
        ]
    )
    say()
    if not step_seconds:
        say("This trainer took no time for a step. To size the workers, pass --step-seconds.")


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

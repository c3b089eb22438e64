"""What a dispatcher and a worker tell Prometheus. It is read off at each scrape, and not kept."""

from collections.abc import Iterator

from prometheus_client.metrics_core import CounterMetricFamily, GaugeMetricFamily, Metric

from feedline.core.text import printable
from feedline.workers.wire.reports import Overview

_RANK_LABELS = ("trainer", "loader", "rank")  # Not "job", which Prometheus sets itself.
_RANK_COUNTERS = (
    ("answers", "answers", "Answers from workers: batches, blocks or scans."),
    ("size", "received_bytes", "The size of those answers."),
    ("lost", "lost_processes", "Worker processes that the rank has lost."),
    ("seconds", "elapsed_seconds", "Time since the rank started its workers."),
    ("waited", "waited_seconds", "Time that the trainer has spent waiting for workers."),
    ("computed", "computed_seconds", "Time that workers have spent on the rank's answers."),
)


def dispatcher_metrics(overview: Overview) -> Iterator[Metric]:
    workers = GaugeMetricFamily("feedline_workers", "Workers, by state.", labels=["state"])
    for state in ("serving", "idle", "draining"):
        workers.add_metric([state], sum(each.state == state for each in overview.workers))
    yield workers
    offered = sum(each.offer.processes for each in overview.workers if not each.is_draining)
    running = sum(each.running for each in overview.workers)
    yield GaugeMetricFamily("feedline_processes_offered", "Processes for each job.", offered)
    yield GaugeMetricFamily("feedline_processes_running", "Processes of all jobs.", running)
    yield GaugeMetricFamily("feedline_ranks", "Ranks of all jobs.", len(overview.ranks))

    latest = [each.latest for each in overview.ranks]
    # The library escapes only quotes, backslashes and newlines, and people read this with curl.
    ranks = [
        ((printable(rank.name), printable(rank.identity), str(rank.rank)), rank) for rank in latest
    ]
    processes = GaugeMetricFamily(
        "feedline_rank_processes", "Processes that are ready for the rank.", labels=_RANK_LABELS
    )
    for labels, rank in ranks:
        processes.add_metric(labels, rank.workers)
    yield processes
    for field, name, meaning in _RANK_COUNTERS:
        counter = CounterMetricFamily(f"feedline_rank_{name}", meaning, labels=_RANK_LABELS)
        for labels, rank in ranks:
            counter.add_metric(labels, getattr(rank, field))
        yield counter


def worker_metrics(
    offered: int, running: int, is_registered: bool, is_draining: bool
) -> Iterator[Metric]:
    for name, meaning, value in (
        ("processes_offered", "Processes for each job.", offered),
        ("processes_running", "Processes of all jobs.", running),
        ("registered", "1 if the dispatcher has answered lately.", is_registered),
        ("draining", "1 if it is finishing its requests, and will then exit.", is_draining),
    ):
        yield GaugeMetricFamily(f"feedline_worker_{name}", meaning, value)

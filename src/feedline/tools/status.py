"""A service's workers and jobs, as a live table, a plain one, or JSON."""

import contextlib
import json
import sys
import time
from collections.abc import Iterator, Sequence
from typing import Any

from rich.console import Console, Group
from rich.live import Live
from rich.table import Table
from rich.text import Text

from feedline.core.errors import WorkersError
from feedline.core.settings import size_text
from feedline.core.shortage import with_fix
from feedline.core.text import counted
from feedline.service.dispatcher import CHECK_DISPATCHER, SILENCE_SECONDS
from feedline.service.net.listener import Address
from feedline.service.net.network import connect
from feedline.tools.terminal import printable, say, say_columns, shell_word
from feedline.workers.wire.reports import Activity, Inquiry, Overview, Report
from feedline.workers.wire.trust import Role, load_token

_REFRESH_SECONDS = 1.0

_Json = dict[str, Any]


def show_status(address: str, as_json: bool) -> None:
    dispatcher = Address.parse(address)
    status = fetch_status(dispatcher)
    if as_json:
        say(*json.dumps(status, indent=2).splitlines())
    elif sys.stdout.isatty():
        with contextlib.suppress(KeyboardInterrupt):
            _watch(dispatcher, status)
    else:
        say(_headline(status))
        for rows in _tables(status):
            say()
            say_columns(rows)


def fetch_status(dispatcher: Address) -> _Json:
    try:
        with connect(dispatcher, Role.DISPATCHER, load_token()) as channel:
            channel.socket.settimeout(SILENCE_SECONDS)
            channel.send(Inquiry())
            return summarise(channel.expect(Overview), dispatcher)
    except OSError as error:
        why = with_fix(error, CHECK_DISPATCHER)
        raise WorkersError(f"Cannot reach the dispatcher at {dispatcher}: {why}") from None


def summarise(overview: Overview, dispatcher: Address) -> _Json:
    workers = sorted(overview.workers, key=lambda each: (each.offer.host, each.offer.port))
    return {
        "dispatcher": str(dispatcher),
        "workers": [_worker(report, dispatcher) for report in workers],
        "jobs": [_job(ranks) for ranks in _jobs(overview.ranks)],
    }


def _worker(report: Report, dispatcher: Address) -> _Json:
    return {
        "address": str(Address(report.offer.host or dispatcher.host, report.offer.port)),
        "state": report.state,
        "processes": report.offer.processes,
        "running": report.running,
    }


def _jobs(ranks: Sequence[Activity]) -> Iterator[list[Activity]]:
    """Ranks never talk to each other, so a job is one of each rank of a program, as they came."""
    alike: dict[object, list[dict[int, Activity]]] = {}
    for activity in ranks:
        rank = activity.latest
        jobs = alike.setdefault((rank.name.rpartition(" on ")[0], rank.share, rank.world_size), [])
        if (job := next((job for job in jobs if rank.rank not in job), None)) is None:
            jobs.append(job := {})
        job[rank.rank] = activity
    for jobs in alike.values():
        yield from ([job[number] for number in sorted(job)] for job in jobs)


def _job(activities: Sequence[Activity]) -> _Json:
    first, ranks = activities[0].latest, [_rank(activity) for activity in activities]
    summed = ("workers", "answers", "answers_per_second", "bytes_per_second", "lost")
    return {
        "name": first.name,
        "share": first.share,
        "world_size": first.world_size,
        **{name: round(sum(rank[name] for rank in ranks), 2) for name in summed},
        "waiting": max(rank["waiting"] for rank in ranks),  # The others wait for that one.
        "ranks": ranks,
    }


def _rank(activity: Activity) -> _Json:
    earlier, latest = activity.earlier, activity.latest

    def rate(field: str) -> float:
        seconds = latest.seconds - earlier.seconds
        return (getattr(latest, field) - getattr(earlier, field)) / seconds if seconds > 0 else 0.0

    return {
        "rank": latest.rank,
        "name": latest.name,
        "workers": latest.workers,
        "answers": latest.answers,
        "answers_per_second": round(rate("answers"), 2),
        "bytes_per_second": round(rate("size")),
        "waiting": round(min(max(0.0, rate("waited")), 1.0), 3),
        "lost": latest.lost,
    }


def _headline(status: _Json) -> str:
    workers, jobs, dispatcher = len(status["workers"]), len(status["jobs"]), status["dispatcher"]
    advice = "" if workers else f". Start some with `feedline worker {shell_word(dispatcher)}`."
    return f"{dispatcher}: {counted(jobs, 'job')}, {counted(workers, 'worker')}{advice}"


def _tables(status: _Json) -> Iterator[list[tuple[str, ...]]]:
    if jobs := status["jobs"]:  # First, since a screen may be too short for all the workers.
        titles = ("Job", "Ranks", "Workers", "Answers/s", "Rate", "Waiting", "Lost")
        yield [titles, *map(_job_row, jobs)]
    if workers := status["workers"]:
        rows = [tuple(map(str, worker.values())) for worker in workers]
        yield [("Worker", "State", "Processes", "Running"), *rows]


def _job_row(job: _Json) -> tuple[str, ...]:
    return (
        job["name"] + (f" (shares {job['share']})" if job["share"] else ""),
        f"{len(job['ranks'])} of {job['world_size']}",
        str(job["workers"]),
        f"{job['answers_per_second']:,.1f}",
        f"{size_text(job['bytes_per_second'])}/s",
        f"{job['waiting']:.0%}",
        str(job["lost"]),
    )


def _watch(dispatcher: Address, status: _Json) -> None:
    with Live(
        _screen(status), console=Console(), auto_refresh=False, redirect_stdout=False
    ) as live:
        while True:
            live.refresh()
            time.sleep(_REFRESH_SECONDS)
            try:
                live.update(_screen(fetch_status(dispatcher)))
            except WorkersError as error:  # It may be restarting.
                live.update(_text(f"{error} Trying again; Ctrl-C stops."))


def _screen(status: _Json) -> Group:
    parts: list[Text | Table] = [_text(_headline(status))]
    for titles, *rows in _tables(status):
        table = Table(*titles, box=None, pad_edge=False)
        for column in table.columns[1:]:  # On a narrow screen, it is the name that gives way.
            column.no_wrap = True
        for row in rows:
            table.add_row(*map(_text, row))
        parts += [Text(), table]
    return Group(*parts, Text(), Text("Ctrl-C stops watching.", "dim"))


def _text(words: str) -> Text:
    """Peers choose their names. Rich would read markup in a `str`, and pass escapes on."""
    return Text(printable(words))

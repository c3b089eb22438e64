"""The scaling rule, against a model of trainers and of workers that take time to come."""

import itertools
import random

import pytest

from feedline.service.ray.scaling import ROUND_SECONDS, Scaler
from feedline.workers.wire.reports import Progress


def play(rounds, minimum=1, maximum=64, processes=1, room=1000):
    """The workers wanted after each round. A round is what each job needs, in processes.

    A job may also be a pair: its need, and a share of the time that it waits whatever is done.
    """
    scaler, totals, history = Scaler(minimum, maximum, processes), {}, [minimum] * 2
    for jobs in rounds:
        ready = min(*history[-2:], room)  # A worker takes a round to come.
        jobs = [job if isinstance(job, tuple) else (job, 0) for job in jobs]
        total = sum(need for need, _ in jobs)
        speed = min(1, ready * processes / total) if total else 1
        ranks = []
        for number, (need, stalled) in enumerate(jobs):
            own = ROUND_SECONDS * speed * (1 - stalled)
            steps = (ROUND_SECONDS, ROUND_SECONDS - own, own * need)
            totals[number] = [
                a + b for a, b in zip(totals.get(number, (0, 0, 0)), steps, strict=True)
            ]
            ranks.append(Progress(str(number), "", None, 0, 1, ready, 0, 0, 0, *totals[number]))
        history.append(scaler.step(ranks, ready))
    return history[2:]


def changes(history):
    return [wanted for wanted, _ in itertools.groupby(history)]


def test_workers_double_until_the_trainer_stops_waiting():
    assert changes(play([[21]] * 200)) == [2, 4, 8, 16, 27]


def test_the_needs_of_all_jobs_count_and_so_do_a_workers_processes():
    assert play([[8, 8, 8]] * 50, processes=8)[-1] == 4


def test_workers_are_released_by_halves_after_a_quiet_time():
    history = play([[30]] * 20 + [[1.2]] * 100)[19:]
    assert changes(history) == [32, 16, 8, 4, 2]
    assert history[:5] == [32] * 5


@pytest.mark.parametrize("after", [[], [0]], ids=["no trainer", "an idle trainer"])
@pytest.mark.parametrize("minimum", [0, 2])
def test_the_bounds_hold(minimum, after):
    history = play([[1000]] * 30 + [after] * 40, minimum, maximum=5)
    assert (max(history), min(history), history[-1]) == (5, minimum, minimum)


def test_a_trainer_that_waits_for_something_else_gets_no_more():
    starting, epochs_of_ten_seconds = [[(0, 1)]] * 50, ([[(0.3, 0.5)]] + [[0.3]] * 4) * 50
    assert set(play(starting + epochs_of_ten_seconds)) == {1}


def test_waiting_beside_busy_workers_adds_one_at_a_time_and_stops():
    assert changes(play([[(2.8, 0.2)]] * 200, minimum=4)) == [4, 5, 6]


def test_a_full_cluster_is_not_asked_for_ever_more():
    history = play([[50]] * 50 + [[]] * 30, room=3)
    assert (max(history), history[-1]) == (4, 1)


@pytest.mark.parametrize("seed", range(20))
def test_a_noisy_load_does_not_make_it_flap(seed):
    draws = random.Random(seed)
    need = draws.uniform(0.5, 40)
    history = play([[need * draws.uniform(0.8, 1.2)] for _ in range(1000)])
    assert sum(b > a for a, b in itertools.pairwise(history[100:])) <= 1
    assert need <= history[-1] <= need * 1.8 + 1


@pytest.mark.parametrize("pause", [8, 20, 50])
def test_it_learns_to_sit_out_a_pause_that_keeps_coming(pause):
    cycle = [[10]] * 30 + [[0]] * pause
    assert len(set(play(cycle * 12)[-4 * len(cycle) :])) == 1

"""The real scheduler among imaginary workers, on a virtual clock. A seed decides everything.

`Simulation` stands in for `Pool`, and tells the scheduler what that would: it learns of a worker
only by its messages, which come late but in order, and by the end of its connection. A reply is
lost as it can be on TCP: with its connection, which may first be silent for a minute, or because
the call never returns. Jobs of the kind "chunks" have the real planner too.
Benchmarks also use this.
"""

import functools
import heapq
import itertools
import math
import random
from collections import Counter, deque
from dataclasses import dataclass, field

import feedline as fl
from feedline.pipeline.request import CHUNK_SECONDS, Answer, Block
from feedline.planning.plan import Position
from feedline.planning.planning import planned_here
from feedline.planning.workers import Affinity, Task, Workers
from feedline.workers.pool.pace import WINDOW_PER_WORKER
from feedline.workers.pool.scheduler import DEPTH, Scheduler
from feedline.workers.process.peer import HEARTBEAT_SECONDS
from feedline.workers.wire.transport import Reply

KINDS = ("indexed", "shared", "stream", "shared stream", "chunks")
FAULTS = ("kill", "lose_host", "cut_off", "freeze", "slow_down", "delay", "hang", "join", "drain")
MISHAPS = ("chunk lost", "chunk cut short", "chunk asked twice", "stall", "clear")
BATCHES, FILES, MAX_FAULTS = 48, 4, 16
QUICK_BATCHES = 5 * BATCHES  # Chunks take a while to grow.
REQUESTS = [(step % FILES, step) for step in range(BATCHES)]
TICK_SECONDS = 0.25
MAX_STALL_SECONDS = 150  # With no fault and no batch. Every passing fault is over in 60.


@dataclass(eq=False)
class Process:
    host: int
    number: int
    pace: float = 1.0
    queue: deque = field(default_factory=deque)  # Its first is running.
    made: list = field(default_factory=list)  # That order's batches so far, if it is a chunk.
    spent: float = 0.0  # Seconds, on that order.
    has_answered: bool = False  # It has stalled, and sent the batches that it had.
    made_at: float = 0.0
    frozen_until: float = 0.0
    delayed_until: float = 0.0  # No message of its own arrives before this.
    is_hung: bool = False
    is_dead: bool = False
    is_draining: bool = False
    # What the trainer knows.
    heard_at: float = 0.0
    seems_silent: bool = False
    said_leaving: bool = False
    is_overtaken: bool = False
    tickets: dict = field(default_factory=dict)  # Each with its turn among all orders.

    @property
    def will_work(self):
        is_gone = self.is_dead or self.is_draining or self.frozen_until == math.inf
        return not (is_gone or self.is_hung)


class Simulation(Workers):
    def __init__(self, seed, scheduler=Scheduler):
        self.rng = rng = random.Random(seed)
        self.kind, self.now, self.faults = KINDS[seed % len(KINDS)], 0.0, Counter()
        self.seconds = rng.choice([0.05, 0.3, 1.0])  # For a usual request.
        self.requests, self._chunks = REQUESTS, self.kind == "chunks"
        if self._chunks:
            self.requests, self.seconds = range(QUICK_BATCHES), rng.choice([0.0002, 0.001, 0.003])
        self._fit = rng.choice([1, 4, 10**6, 10**6])  # Answers in the window's bytes.
        self._scheduler = scheduler(window_bytes=self._fit * 1000)
        self._events, self._counter = [], itertools.count()
        self._connected, self._starting = [], 0
        self._tasks, self._first_answers = [], {}
        self._wanted = {}  # Tasks by their requests' ids, since the last `clear`.
        self._open, self._ended = {}, set()  # Tickets: those that are open, with their tasks.
        self._calm_since, self._has_hung = 0.0, False
        self.join()
        for _ in range(rng.randrange(3)):
            self.join()
        self._fatal_steps = set()
        for _ in range(rng.randint(1, MAX_FAULTS)):
            if self._chunks:  # Such a job is over so soon that a time would mostly miss it.
                self._fatal_steps.add(rng.choice(self.requests))
            else:
                self._at(rng.uniform(0, 2 + self.seconds * BATCHES / 2), self._strike)

    # What planners call.

    def count(self):
        return len(self._connected)

    def window(self):
        window = self._scheduler.window()
        most = WINDOW_PER_WORKER * len(self._connected)
        is_measured = any(
            isinstance(task.outcome, Answer) for task in itertools.islice(self._wanted.values(), 1)
        )
        assert 1 <= window <= max(1, min(most, self._fit) if is_measured else most), "window"
        return window

    def submit(self, task):
        key = None
        if "shared" in self.kind:  # All the blocks of a file have one key.
            key = hash(task.request[:1] if task.affinity else task.request) % 2**64
        self._tasks.append(task)
        self._wanted[id(task.request)] = task
        self._scheduler.submit(task, key)
        self._assign()
        return task

    def wait(self, poll):
        self._calm_since, next_tick = self.now, self.now + TICK_SECONDS
        while (result := poll()) is None:
            assert self.now - self._calm_since < MAX_STALL_SECONDS, "no end in sight"
            if not self._run_until(next_tick, or_answer=True):
                next_tick += TICK_SECONDS
                self._tick()
        return result

    def clear(self):
        self._scheduler.clear()
        self._ended |= self._open.keys()
        self._wanted, self._open = {}, {}

    def close(self):
        for task in self._tasks:
            is_lost = task.can_split and isinstance(task.outcome, fl.FeedlineError)
            assert is_lost or task.outcome is self._first_answers.get(task), "not the first answer"

    def train(self, seconds):
        """Answers arrive meanwhile, but no one looks for silent workers."""
        self._run_until(self.now + seconds)

    # The faults.

    def kill(self, process):
        self._end(process, self.rng.uniform(0, 0.05))
        if self.rng.random() < 0.7:
            self._start(process.host, process.number)

    def lose_host(self, process):
        for other in self._on_host(process):  # Their ends are noticed one by one.
            self._end(other, self.rng.uniform(0, 0.5))

    def cut_off(self, process):
        for other in self._on_host(process):
            self._end(other, 60, last_words=False)

    def freeze(self, process):
        until = self.now + self.rng.choice([0.5, 2, 6, 20, math.inf])
        for other in self._on_host(process) if self.rng.random() < 0.5 else [process]:
            other.frozen_until = max(other.frozen_until, until)

    def slow_down(self, process):
        process.pace = self.rng.choice([3, 8])

    def delay(self, process):
        until = self.now + self.rng.choice([1, 3, 10])
        process.delayed_until = max(process.delayed_until, until)

    def hang(self, process):
        # Only once: if both attempts at a request hang, it takes `sample_timeout` to end them.
        process.is_hung |= not self._has_hung
        self._has_hung = True

    def join(self, process=None):
        host = next(self._counter)
        for _ in range(self.rng.randint(1, 3)):
            self._start(host, self.rng.getrandbits(64))

    def drain(self, process):
        for other in self._on_host(process):
            other.is_draining = True
            self._at(self.now + 25, self._end, other, 0)

    def _strike(self):
        if living := [process for process in self._connected if not process.is_dead]:
            self.faults[fault := self.rng.choice(FAULTS)] += 1
            getattr(self, fault)(self.rng.choice(living))
            self._calm_since = self.now
        if not self._starting and not any(process.will_work for process in self._connected):
            self.join()

    def _on_host(self, process):
        return [other for other in self._connected if other.host == process.host]

    # The workers' side.

    def _start(self, host, number):
        self._starting += 1
        self._at(self.now + self.rng.uniform(0.1, 1.5), self._joined, Process(host, number))

    def _end(self, process, noticed_after, last_words=True):
        if not process.is_dead:
            process.is_dead = True
            if not last_words:
                process.delayed_until = math.inf
            self._at(self.now + noticed_after, self._lost, process)

    def _beat(self, process):
        if not process.is_dead and self._is_awake(process, self._beat):
            if process.made and not process.has_answered and self.now - process.made_at > 1:
                self.faults["stall"] += 1
                self._reply(process)
            self._say(process, "leaving" if process.is_draining else "alive")
            self._at(self.now + HEARTBEAT_SECONDS, self._beat, process)

    def _begin(self, process):
        seconds = self.seconds * process.pace * self.rng.uniform(0.5, 1.5)
        if self._chunks and self.rng.random() < 0.005:
            seconds = self.rng.choice([0.4, 2])
        if (step := self._steps(process)[len(process.made)]) in self._fatal_steps:
            self._fatal_steps.remove(step)
            self._at(self.now, self._strike)
        self._at(self.now + seconds, self._finish, process, seconds)

    def _steps(self, process):
        request = process.queue[0][1]
        return [step.number for step in request.steps] if self._chunks else [request]

    def _finish(self, process, seconds):
        if process.is_dead or process.is_hung or not self._is_awake(process, self._finish, seconds):
            return
        steps = self._steps(process)
        process.made.append(("answer", steps[len(process.made)]))
        process.spent, process.made_at = process.spent + seconds, self.now
        if len(process.made) == len(steps) or process.spent > 4 * CHUNK_SECONDS:
            self.faults["chunk cut short"] += len(process.made) < len(steps)
            self._reply(process)
            process.queue.popleft()
            process.made, process.spent, process.has_answered = [], 0.0, False
        if process.queue:
            self._begin(process)

    def _reply(self, process):
        made = process.made
        value = Block(made.copy(), len(made), []) if self._chunks else made[0]
        if not process.has_answered:
            self._say(process, Reply(process.queue[0][0], Answer(value, process.spent, 1000)))
        process.has_answered = True

    def _is_awake(self, process, action, *arguments):
        """If it is not, `action` is put off until it is."""
        if process.frozen_until > self.now:
            self._at(process.frozen_until, action, process, *arguments)
        return process.frozen_until <= self.now

    def _say(self, process, message):
        process.delayed_until = max(process.delayed_until, self.now + self.rng.uniform(0, 0.02))
        self._at(process.delayed_until, self._receive, process, message)

    # The trainer's side, as in `Pool`.

    def _joined(self, process):
        self._starting -= 1
        self._connected.append(process)
        process.heard_at = self.now
        self._scheduler.joined(process, process.number)
        self._assign()
        self._beat(process)

    def _lost(self, process):
        if process in self._connected:
            process.is_dead = True
            self._connected.remove(process)
            for ticket in process.tickets:
                if ticket in self._open and self._open[ticket].can_split:
                    self.faults["chunk lost"] += 1
                    self._end_order(ticket)
                break
            assert self._scheduler.lost(process) is None, "a request is blamed"
            self._assign()

    def _receive(self, process, message):
        if process not in self._connected or process.delayed_until == math.inf:
            return False
        process.heard_at, process.seems_silent = self.now, False
        self._scheduler.set_silent(process, False)
        if message == "leaving":
            process.said_leaving = True
            self._scheduler.leaving(process)
        elif message != "alive":
            self._expect(process, *message)
            self._scheduler.answered(process, message)
        if self._scheduler.has_finished(process):
            assert process.said_leaving, "hung up on a worker that stays"
            assert not any(map(self._is_wanted, process.tickets)), "hung up before an answer"
            self._lost(process)
        self._assign()
        return isinstance(message, tuple)

    def _expect(self, process, ticket, answer):
        """Note what a reply should lead to."""
        process.is_overtaken, turn = False, process.tickets.pop(ticket)
        if self._is_wanted(ticket):
            self._first_answers[self._open[ticket]] = answer
            self._end_order(ticket)
            for other in self._connected:
                other.is_overtaken |= other.tickets.get(ticket, turn) < turn

    def _end_order(self, ticket):
        del self._open[ticket]
        self._ended.add(ticket)

    def _tick(self):
        since = self.now - self._scheduler.silent_after()
        for process in self._connected:
            if process.heard_at < since:
                process.seems_silent = True
                self._scheduler.set_silent(process, True)
        self._assign()

    def _assign(self):
        for process, ticket, request, _ in self._scheduler.assign(self.now):
            assert process in self._connected, "work for a lost worker"
            assert not process.seems_silent, "work for a silent worker"
            assert not process.said_leaving, "work for a leaving worker"
            assert not process.is_overtaken, "work for a worker that is stuck"
            assert ticket not in self._ended and ticket not in process.tickets, "needless work"
            task = self._wanted.get(id(request))
            assert task and task not in self._first_answers, "needless work"
            self.faults["chunk asked twice"] += task.can_split and ticket in self._open
            self._open[ticket] = task
            process.tickets[ticket] = next(self._counter)
            live = sum(ticket in p.tickets and not p.seems_silent for p in self._connected)
            assert live <= 2, "three live attempts"
            is_placed = self.kind not in ("indexed", "chunks")
            assert is_placed or len(process.tickets) <= DEPTH, "a long queue"
            process.queue.append((ticket, request))
            if len(process.queue) == 1:
                self._begin(process)

    def _is_wanted(self, ticket):
        return ticket in self._open

    # The clock.

    def _at(self, time, action, *arguments):
        heapq.heappush(self._events, (time, next(self._counter), action, arguments))

    def _run_until(self, time, or_answer=False):
        """Says whether an answer ended it early."""
        while self._events and self._events[0][0] <= time:
            self.now, _, action, arguments = heapq.heappop(self._events)
            if action(*arguments) and or_answer:
                return True
        self.now = time
        return False


def read_stream(workers, start):
    """As a lane does: the next block of each file in turn, each asked for after the one before."""
    affinities = [Affinity() for _ in range(FILES)]
    tasks = {}

    def arrived(step):
        for ahead in range(step, min(step + 2 * FILES, BATCHES)):
            before = tasks.get(ahead - FILES)
            if ahead not in tasks and (ahead < step + FILES or (before and before.outcome)):
                tasks[ahead] = workers.submit(Task(REQUESTS[ahead], affinities[ahead % FILES]))
        return tasks[step].outcome

    for step in range(start, BATCHES):
        yield workers.wait(lambda step=step: arrived(step)).value
        del tasks[step]


@functools.cache
def plan():
    data = fl.source(range(QUICK_BATCHES)).batch(1)
    with planned_here(data._pipeline) as (planned, _):
        return planned


def read_chunks(workers, start):
    deliveries = plan().feed(workers, Position(0, start))
    return (delivery.value for delivery in itertools.islice(deliveries, QUICK_BATCHES - start))


def play(seed, scheduler=Scheduler):
    """Train through one schedule of faults, and fail with AssertionError if anything is amiss."""
    simulation, taken = Simulation(seed, scheduler), []
    rng, requests, is_stream = simulation.rng, simulation.requests, "stream" in simulation.kind
    while len(taken) < len(requests):
        simulation.clear()
        start = len(taken)
        if simulation.kind == "chunks":
            feed = read_chunks(simulation, start)
        else:
            feed = read_stream(simulation, start) if is_stream else simulation.run(requests[start:])
        for batch in feed:
            taken.append(batch)
            luck = rng.random() * len(requests) / BATCHES
            if luck < 0.02:  # As when a state is loaded: what was asked for ahead is given up.
                simulation.faults["clear"] += 1
                break
            if luck < 0.2:
                simulation.train(8 if luck < 0.03 else simulation.seconds)
    assert taken == [("answer", request) for request in requests], "not once and in order"
    simulation.close()
    return simulation

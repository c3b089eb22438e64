"""Runs one of parsers.py on seeded changes to its inputs: `mutations.py NAME... --runs N`.

Anything but a result or a FeedlineError is a finding, and so is an input that takes seconds or half
a gigabyte. The input being tried is always in the file NAME.input, since a crash leaves no word.
"""

import argparse
import contextlib
import faulthandler
import itertools
import logging
import math
import os
import random
import re
import resource
import signal
import sys
import tempfile
import time
import warnings
from pathlib import Path

import psutil
from parsers import TARGETS, Target

from feedline import FeedlineError

SECONDS, BYTES = 5, 500_000_000  # For one input.
# Kept out: a change might spell a URL, and no host is asked.
REMOTE = "feedline.storage.remote.remote"
EDGES = [base + step for base in (0, 2**7, 2**8, 2**16, 2**30, 2**31, 2**32) for step in (-1, 0, 1)]
EDGES += [2**40, 2**63 - 1, 2**63, 2**64, 10**30]
WORDS = [
    *(b"\0", b"\xff", b"\n", b"\r", b" ", b"/", b".", b"..", b"-", b"\\", b"#", b",", b'"', b"?"),
    *(b"[", b"{", b"(", b"null", b"true", b"1e999", b"NaN", b"[]", b"{}", b"\\u0000", b"\\ud800"),
    *(b"\xef\xbb\xbf", b"\xff\xfe", b"\x1b[2J", b".gz", b"file:", b"\x1f\x8b\x08\0"),
]


class Slow(BaseException):
    """No `except Exception` can take it for a parser's error."""


def mutated(data: bytes, other: bytes, rng: random.Random) -> bytes:
    # Padding is most of some formats, so a place is usually one that holds something.
    start = rng.randrange(len(data) + 1)
    for _ in range(8):
        start = start if any(data[start : start + 2]) else rng.randrange(len(data) + 1)
    stop, edge = start + int(2 ** rng.uniform(0, 10)), rng.choice(EDGES)
    match rng.randrange(9):
        case 0:
            return data[:start] + data[rng.choice([stop, len(data)]) :]
        case 1:
            return data[:start] + rng.choice(WORDS) * rng.choice([1, 1, 2, 3000]) + data[start:]
        case 2:
            return data[:start] + data[start:stop] * rng.choice([1, 50]) + data[start:]
        case 3 if numbers := list(re.finditer(rb"[0-9]+", data)):
            number = rng.choice(numbers)
            return data[: number.start()] + b"%d" % edge + data[number.end() :]
        case 4:
            width = rng.choice([1, 2, 4, 8])
            new = (edge % 256**width).to_bytes(width, rng.choice(["little", "big"]))
        case 5:
            new = other[rng.randrange(len(other) + 1) :][: stop - start]
        case 6:
            new = rng.choice(WORDS)
        case 7:
            new = bytes(byte ^ 1 << rng.randrange(8) for byte in data[start : start + 1])
        case _:
            new = rng.randbytes(1)
    return data[:start] + new + data[start + len(new) :]


def fuzz(target: Target, seed: int, runs: float, seconds: float, last: Path) -> tuple[int, int]:
    """How many inputs were tried, and how many of them were refused."""
    rng, seeds, refused = random.Random(seed), target.seeds(), 0
    for data in seeds:  # They must be sound, and they load what the parser needs.
        target.parse(data)
    corpus, end = seeds.copy(), time.process_time() + seconds
    with open(last, "wb", buffering=0) as file, _capped():
        for tried in itertools.count():
            if tried >= runs or time.process_time() > end:
                break
            data = rng.choice(rng.choice([seeds, corpus]))
            for _ in range(rng.choice([1, 1, 2, 4])):
                data = mutated(data, rng.choice(seeds), rng)
            data = target.mend(data) if rng.random() < 0.9 else data
            file.truncate(os.pwrite(file.fileno(), data, 0))
            signal.setitimer(signal.ITIMER_PROF, SECONDS)
            try:
                target.parse(data)
                if len(data) < 20_000:  # What still parses is changed further.
                    corpus = [*corpus[-200:], data]
            except FeedlineError:
                refused += 1
            except ImportError as error:
                if error.name != REMOTE:
                    raise
    last.unlink()
    return tried, refused


@contextlib.contextmanager
def _capped():
    def stop(*_):
        raise Slow

    signal.signal(signal.SIGPROF, stop)
    before = resource.getrlimit(resource.RLIMIT_AS)
    resource.setrlimit(resource.RLIMIT_AS, (psutil.Process().memory_info().vms + BYTES, before[1]))
    try:
        yield
    finally:
        signal.setitimer(signal.ITIMER_PROF, 0)
        resource.setrlimit(resource.RLIMIT_AS, before)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", default=list(TARGETS))
    parser.add_argument("--runs", type=int, default=math.inf)
    parser.add_argument("--seconds", type=float, default=math.inf, help="of CPU time, for each")
    parser.add_argument("--seed", type=int, default=0)
    arguments, folder = parser.parse_args(), Path.cwd()
    sys.modules[REMOTE] = None
    faulthandler.enable()
    logging.disable()
    warnings.simplefilter("ignore")
    os.environ |= {"FEEDLINE_CACHE_SIZE": "0", "FEEDLINE_MAX_PIXELS": "10000000"}
    for name in arguments.names:
        with tempfile.TemporaryDirectory() as scratch, contextlib.chdir(scratch):
            limits = (arguments.seed, arguments.runs, arguments.seconds)
            tried, refused = fuzz(TARGETS[name], *limits, folder / f"{name}.input")
        print(f"{name}: {tried:,} inputs, {refused:,} refused, seed {arguments.seed}", flush=True)

"""Tokens a second from `tokenize` and from `fl.tokens`, on all cores, before any packing.

The text is Python's standard library, cut into documents of about 3,000 characters. Feedline reads
it shuffled from JSON lines. The bare tokenizer has it in memory, and only counts what its fastest
call returns. Both know the words already. Put tokenizers 1.x on PYTHONPATH to time that.
"""

import argparse
import json
import statistics
import sysconfig
import time
from collections.abc import Callable, Iterator
from itertools import cycle
from pathlib import Path

import numpy as np
import psutil
import tokenizers

import feedline as fl
from harness import alternating, print_table, ratio, scratch_folder

BATCH = 64


def documents() -> list[str]:
    draw, found = np.random.default_rng(0), []
    for path in sorted(Path(sysconfig.get_path("stdlib")).glob("*.py")):
        text = path.read_text(errors="replace")
        while text:
            size = int(draw.exponential(3000)) + 50
            found.append(text[:size])
            text = text[size:]
    return found


def bare(name: str, texts: list[str]) -> Iterator[int]:
    tokenizer = tokenizers.Tokenizer.from_pretrained(name)
    is_compiled = hasattr(tokenizer, "compile")
    encode = tokenizer.compile().encode_batch if is_compiled else tokenizer.encode_batch_fast
    for start in cycle(range(0, len(texts), 512)):
        yield sum(map(len, encode(texts[start : start + 512])))


def joined(samples: list[dict]) -> np.ndarray:
    return np.concatenate([sample["tokens"] for sample in samples])


def cpu_seconds() -> float:
    family = [psutil.Process(), *psutil.Process().children(recursive=True)]
    return sum(sum(process.cpu_times()[:2]) for process in family)


def measure(counts: Iterator[int], seconds: float, per_cpu: list[float]) -> Callable[[], float]:
    def run() -> float:
        began = time.perf_counter()
        while time.perf_counter() < began + seconds / 2:  # This uses what was made ahead.
            next(counts)
        tokens, used, began = 0, cpu_seconds(), time.perf_counter()
        while (now := time.perf_counter()) < began + seconds:
            tokens += next(counts)
        per_cpu.append(tokens / (cpu_seconds() - used))
        time.sleep(0.5)  # Workers fill their queues, and then leave the cores to the next run.
        return tokens / (now - began)

    return run


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tokenizer", default="openai-community/gpt2")
    parser.add_argument("--seconds", type=float, default=4)
    parser.add_argument("--rounds", type=int, default=5)
    arguments, texts = parser.parse_args(), documents()
    with scratch_folder() as scratch:
        (scratch / "a.jsonl").write_text("".join(f"{json.dumps({'text': t})}\n" for t in texts))
        values = np.random.default_rng(0).integers(1, 50_000, 20_000_000, np.uint16)
        values[np.random.default_rng(1).integers(len(values), size=20_000)] = 0
        values.tofile(scratch / "a.bin")
        text = fl.jsonl(scratch / "a.jsonl").tokenize(arguments.tokenizer)
        files = fl.tokens(scratch / "a.bin", "uint16", eos=0)
        with (
            fl.Loader(text.shuffle().repeat().batch(BATCH, collate=joined)) as from_text,
            fl.Loader(files.shuffle().repeat().batch(BATCH, collate=joined)) as from_files,
        ):
            sides = {
                f"tokenizers {tokenizers.__version__}": bare(arguments.tokenizer, texts),
                "tokenize": map(len, from_text),
                "fl.tokens": map(len, from_files),
            }
            per_cpu: list[list[float]] = [[] for _ in sides]
            for counts in sides.values():
                measure(counts, arguments.seconds / 2, [])()
            pairs = zip(sides.values(), per_cpu, strict=True)
            rates = alternating(
                arguments.rounds, *(measure(c, arguments.seconds, f) for c, f in pairs)
            )
    titles = ("", "Million tokens/s", "To the bare", "Million per CPU-second", "To the bare")
    rows = [
        (name, millions(wall), ratio(wall, rates[0]), millions(cpu), ratio(cpu, per_cpu[0]))
        for name, wall, cpu in zip(sides, rates, per_cpu, strict=True)
    ]
    print_table(titles, rows)


def millions(rates: list[float]) -> str:
    return f"{statistics.median(rates) / 1e6:.2f}"


if __name__ == "__main__":
    main()

"""Language models: starting, tokens a second, shares, padding, and a rank's cost in a large job.

The documents are real: the Python files that are installed here, and for `padding` their
docstrings too. A large corpus repeats them. The tokenizer is GPT-2's. Rates are for two workers,
once they have warmed up. The mix has three parts, in 32 rows of 4,096 tokens.

The peers need `pip install --no-deps megatron-core trl grain`, with the little that Grain imports.
"""

import argparse
import ast
import functools
import importlib.util
import itertools
import json
import multiprocessing
import os
import statistics
import sysconfig
import time
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import numpy as np

import feedline as fl
from harness import Row, alternating, chosen_parts, print_table, ratio, scratch_folder

MODEL, END = "openai-community/gpt2", 50256
WEIGHTS, LENGTH, ROWS, WORKERS = {"web": 6, "code": 3, "books": 1}, 4096, 32, 2
FEW_ROWS, TEXT_SECONDS, TOKEN_SECONDS = 2, 15, 2


@functools.cache
def sources(megabytes: int = 30) -> list[str]:
    texts, size = [], 0
    paths = sorted(Path(sysconfig.get_path("purelib")).glob("*/**/*.py"))
    for number in np.random.default_rng(0).permutation(len(paths)):
        if 0 < len(text := paths[number].read_text(errors="replace")) < 40_000:
            texts.append(text)
            if (size := size + len(text)) > megabytes * 1e6:
                break
    return texts


@functools.cache
def tokenizer() -> Any:
    from tokenizers import Tokenizer

    os.environ["TOKENIZERS_PARALLELISM"] = "false"
    return Tokenizer.from_pretrained(MODEL)


@functools.cache
def tokenised(megabytes: int = 8) -> list[np.ndarray]:
    found = tokenizer().encode_batch_fast(sources(megabytes))
    return [np.array([*each.ids, END], np.uint16) for each in found]


def corpus(folder: Path, megabytes: int) -> Path:
    lines = itertools.cycle([json.dumps({"text": text}) + "\n" for text in sources()])
    for name in WEIGHTS if not (folder := folder / str(megabytes)).exists() else ():
        folder.mkdir(exist_ok=True)
        with open(folder / f"{name}.jsonl", "w") as file:
            size = 0
            while size < megabytes * 1e6 / len(WEIGHTS):
                size += file.write(next(lines))
    return folder


def packed(
    parts: dict[str, fl.Dataset], length: int = LENGTH, rows: int = ROWS, lanes: int = ROWS
) -> fl.Dataset:
    mix = fl.mix(parts, WEIGHTS, by="tokens").shuffle().repeat()
    return mix.pack("tokens", length, lanes=lanes).batch(global_size=rows)


def of_text(folder: Path, **sizes: int) -> fl.Dataset:
    return packed(
        {n: fl.jsonl(folder / f"{n}.jsonl").tokenize(tokenizer()) for n in WEIGHTS}, **sizes
    )


def timed(batches: Iterable[Any], seconds: float) -> tuple[float, float]:
    """Tokens a second, and this process's share of a core. Nothing that waited is counted."""
    batches = iter(batches)
    for span in (seconds / 2, seconds):
        next(batches)
        began, used, steps = time.perf_counter(), time.process_time(), 0
        while (took := time.perf_counter() - began) < span:
            next(batches)
            steps += 1
    return steps * ROWS * LENGTH / took, (time.process_time() - used) / took


def by_feedline(data: fl.Dataset, seconds: float, shares: list[float]) -> float:
    with fl.Loader(data, workers=WORKERS) as loader:
        rate, share = timed(loader, seconds)
    shares.append(share)
    return rate


def _first_rows(place: Path, state: Any) -> float:
    """The seconds until every lane has given a row."""
    tokenizer()
    began, rows = time.perf_counter(), FEW_ROWS if state else ROWS
    with fl.Loader(of_text(place, rows=rows), workers=WORKERS) as loader:
        if state:
            loader.load_state_dict(state, remix=True)
        list(itertools.islice(loader, ROWS // rows))
        return time.perf_counter() - began


def start(folder: Path, rounds: int) -> Iterator[Row]:
    def in_new_process(place: Path, state: Any) -> float:
        with multiprocessing.get_context("spawn").Pool(1) as pool:
            return pool.apply(_first_rows, (place, state))

    def far_on(place: Path) -> Any:
        """Small steps of one-token rows get there sooner, and a remix then makes the rows long."""
        with fl.Loader(of_text(place, length=1, rows=FEW_ROWS), workers=WORKERS) as loader:
            for _ in itertools.islice(loader, 100_000):
                pass
            return loader.state_dict()

    places = [corpus(folder, 10), corpus(folder, 1000)]
    cases = {"First batch": [None, None], "Resume at step 100,000": list(map(far_on, places))}
    for what, states in cases.items():
        pairs = zip(places, states, strict=True)
        runs = [functools.partial(in_new_process, *pair) for pair in pairs]
        shown = ", ".join(f"{statistics.median(each):.2f} s" for each in alternating(rounds, *runs))
        yield f"{what}, with 10 MB and with 1 GB", shown, "3 s, and no slower"


def _bare(seconds: float) -> float:
    texts = sources()
    blocks = itertools.cycle(texts[n : n + 16] for n in range(0, len(texts), 16))
    for span in (seconds / 2, seconds):
        began, count = time.perf_counter(), 0
        while (took := time.perf_counter() - began) < span:
            count += sum(len(each.ids) + 1 for each in tokenizer().encode_batch_fast(next(blocks)))
    return count / took


def text(folder: Path, rounds: int) -> Iterator[Row]:
    def bare() -> float:
        with multiprocessing.get_context("fork").Pool(WORKERS) as pool:
            return sum(pool.map(_bare, [TEXT_SECONDS] * WORKERS, 1))

    data, shares = of_text(corpus(folder, 30)), []
    ours, theirs = alternating(rounds, lambda: by_feedline(data, TEXT_SECONDS, shares), bare)
    yield "From text: million tokens a second", f"{statistics.median(ours) / 1e6:.2f}", ""
    yield "Against the bare tokenizer", ratio(ours, theirs), "0.9"
    by_feedline(data.map(fl.text.causal_lm()), TEXT_SECONDS, with_stage := [])
    shown = f"{statistics.median(shares):.1%}, {with_stage[0]:.1%}"
    yield "The trainer's share of a core, and with causal_lm", shown, "under 5%"


def tokens(folder: Path, rounds: int) -> Iterator[Row]:
    import torch
    from megatron.core.datasets.gpt_dataset import GPTDataset, GPTDatasetConfig
    from megatron.core.datasets.indexed_dataset import IndexedDataset, IndexedDatasetBuilder
    from megatron.core.datasets.utils import Split

    for name in WEIGHTS:
        builder = IndexedDatasetBuilder(f"{folder}/{name}.bin", np.uint16)
        for document in tokenised() * 20:
            builder.add_document(document, [len(document)])
        builder.finalize(f"{folder}/{name}.idx")

    class Vocabulary:
        vocab_size, eod, pad, unique_identifiers = END + 1, END, None, {}

    # Without the square mask, which takes far longer than all the rest.
    config = GPTDatasetConfig(
        random_seed=0,
        sequence_length=LENGTH,
        tokenizer=Vocabulary(),
        path_to_cache=f"{folder}/megatron",
        reset_position_ids=True,
        reset_attention_mask=False,
        eod_mask_loss=True,
        create_attention_mask=False,
    )
    stored = IndexedDataset(prefix := f"{folder}/web")
    rows = GPTDataset(stored, prefix, np.arange(len(stored)), 200_000, Split.train, config)

    def by_megatron() -> float:
        return timed(torch.utils.data.DataLoader(rows, ROWS, num_workers=WORKERS), TOKEN_SECONDS)[0]

    data = packed({name: fl.tokens(folder / f"{name}.bin") for name in WEIGHTS})
    shifted, shares = data.map(fl.text.causal_lm(shift=True)), []
    runs = (
        functools.partial(by_feedline, each, TOKEN_SECONDS, s)
        for each, s in ((data, shares), (shifted, []))
    )
    plain, ready, theirs = alternating(rounds, *runs, by_megatron)
    rates = ", ".join(f"{statistics.median(each) / 1e6:.0f}" for each in (plain, ready, theirs))
    yield "From token files: million a second; with causal_lm; Megatron", rates, "50"
    yield "Against Megatron; with causal_lm", f"{ratio(plain, theirs)}; {ratio(ready, theirs)}", "3"
    cost = statistics.median(share / rate for share, rate in zip(shares, plain, strict=True))
    yield (
        "The trainer's share of a core, at 5 million tokens a second",
        f"{cost * 5e6:.1%}",
        "under 5%",
    )


def shares(folder: Path, rounds: int) -> Iterator[Row]:
    def part(number: int, sizes: tuple[int, int]) -> fl.Dataset:
        lengths = np.geomspace(*sizes, 300).astype(int)
        return fl.source(lengths).map(lambda n: {"tokens": np.full(n, number, np.int8)})

    sizes = [(10, 100), (10, 100_000), (50_000, 100_000)]
    parts = {name: part(n, sizes[n]) for n, name in enumerate(WEIGHTS)}
    wanted, counts = np.array([*WEIGHTS.values()]) / sum(WEIGHTS.values()), np.zeros(3)
    with fl.Loader(packed(parts, 512, 8, 8), workers=WORKERS) as loader:
        for step, batch in zip(range(1, 4001), loader, strict=False):
            counts += np.bincount(batch["tokens"].ravel(), minlength=3)
            if step in (100, 1000, 4000):
                miss = abs(counts / counts.sum() / wanted - 1).max()
                yield (
                    f"Largest miss of a part's share, as a part of it, after {step} steps",
                    f"{miss:.3%}",
                    "1%" if step >= 1000 else "",
                )


def padding(folder: Path, rounds: int) -> Iterator[Row]:
    import datasets
    import grain
    from trl.data_utils import pack_dataset

    def docstrings() -> Iterator[str]:
        kinds = (ast.Module, ast.ClassDef, ast.FunctionDef)
        for text in sources():
            try:
                nodes = [node for node in ast.walk(ast.parse(text)) if isinstance(node, kinds)]
            except SyntaxError:
                continue
            yield from filter(None, map(ast.get_docstring, nodes))

    def ours(rows: fl.Dataset) -> float:
        return np.mean([np.mean(row["segment_ids"] == 0) for row in fl.Loader(rows, workers=0)])

    datasets.disable_progress_bars()
    short = [np.array([*e.ids, END]) for e in tokenizer().encode_batch_fast(list(docstrings()))]
    for what, documents, length in (("files", tokenised(30), 4096), ("docstrings", short, 512)):
        documents = [each.astype(np.int32) for each in documents if len(each) <= length]
        total = sum(map(len, documents))
        data = fl.source([{"tokens": each} for each in documents]).shuffle()
        finite = ours(data.pack("tokens", length, whole=True))
        endless = ours(data.repeat().pack("tokens", length, whole=True).take(2 * total // length))
        trl = pack_dataset(datasets.Dataset.from_dict({"input_ids": documents}), length, "bfd")
        samples = grain.MapDataset.source(
            [{"tokens": each} for each in documents]
        ).to_iter_dataset()
        bins = grain.experimental.FirstFitPackIterDataset(
            samples, length_struct={"tokens": length}, num_packing_bins=128
        )
        theirs = (1 - total / length / count for count in (len(trl), sum(1 for _ in bins)))
        shown = ", ".join(f"{each:.2%}" for each in (finite, endless, *theirs))
        yield (
            f"Padding of {what} in {length}: finite, endless, TRL, Grain",
            shown,
            "under 1%, and TRL's",
        )


class _Huge:
    """A part of 10¹³ / 300 tokens, in documents of 1,000."""

    def __len__(self) -> int:
        return 10**13 // 300 // 1000

    def __getitem__(self, index: int) -> dict[str, np.ndarray]:
        return {"tokens": np.zeros(1000, np.int32)}


def scale(folder: Path, rounds: int) -> Iterator[Row]:
    weights = {f"part {n}": 1 / (n + 1) for n in range(300)}
    mix = fl.mix({name: fl.source(_Huge()) for name in weights}, weights, by="tokens")
    data = mix.shuffle().repeat().pack("tokens", LENGTH).batch(4)

    def run(ranks: int, rank: int) -> tuple[list[float], str]:
        with fl.Loader(data, workers=0, rank=rank, world_size=ranks) as loader:
            times = [time.process_time()]
            for steps in (1, 100):
                list(itertools.islice(loader, steps))
                times.append(time.process_time())
            return np.diff(times).tolist(), json.dumps(loader.state_dict())

    for ranks in (8, 1024):
        _, other = run(ranks, 0)  # It stands for each of the other ranks' states.
        (first, steps), saved = run(ranks, ranks - 1)
        states = [json.loads(other)] * (ranks - 1) + [json.loads(saved)]
        with fl.Loader(data, workers=0, rank=ranks - 1, world_size=ranks) as loader:
            began = time.process_time()
            loader.load_state_dict(states)
            next(iter(loader))
            resume = time.process_time() - began
        shown = f"{first:.2f} s, {steps * 10:.1f} ms, {resume:.2f} s, {len(saved) / 1e3:.0f} kB"
        yield (
            f"One of {ranks} ranks: first batch, a step, a resume from all states, its state",
            shown,
            "the same",
        )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=5)
    arguments = chosen_parts(parser, [start, text, tokens, shares, padding, scale])
    for part, peer in ((tokens, "megatron"), (padding, "trl"), (padding, "grain")):
        if part in arguments.parts and not importlib.util.find_spec(peer):
            parser.error(f"{peer} is missing. Run pip install --no-deps megatron-core trl grain")
    with scratch_folder() as scratch:
        found = [row for part in arguments.parts for row in part(scratch, arguments.rounds)]
    print_table(["", "Result", "Target"], found)

"""Speech, against Lhotse in a DataLoader, and the start of a run on a large manifest.

segments: both read one manifest of Lhotse's cuts, of 1 to 20 s, from five-minute FLAC files at
44.1 kHz. They resample to 16 kHz, and make bucketed batches of Lhotse's 80 log-mel features. The
files repeat the given speech, over faint noise that fills the upper band as a microphone's does.
Lhotse is run with and without `use_batch_extract`, and the faster counts.

start: the time to the first batch of a NeMo manifest of a million lines, which has its index.
"""

import argparse
import functools
import importlib.util
import json
import os
import statistics
import subprocess
import sys
import time
from collections.abc import Iterator
from pathlib import Path

import numpy as np

SPEECH = Path(__file__).resolve().parents[2] / "shared/data/audio/2412-153948-0000.flac"
RATE, FILES, FILE_SECONDS, CUTS = 44_100, 6, 300, 20_000
MAX_TOTAL, MAX_SIZE, WARM_BATCHES = 200, 128, 6

Batches = Iterator[tuple[int, int]]  # The frames that hold sound, and all frames.


def write_recordings(folder: Path, speech: Path) -> list[dict]:
    import soundfile
    import soxr

    voice, rate = soundfile.read(speech, dtype="float32", always_2d=True)
    voice, size = soxr.resample(voice[:, 0], rate, RATE), FILE_SECONDS * RATE
    recordings = []
    for number in range(FILES):
        noise = np.random.default_rng(number).normal(0, 1e-4, size)
        soundfile.write(
            path := folder / f"{number}.flac", np.resize(voice, size) * 0.9 + noise, RATE
        )
        source = {"type": "file", "channels": [0], "source": str(path)}
        sizes = {"sampling_rate": RATE, "num_samples": size, "duration": FILE_SECONDS}
        recordings.append({"id": str(number), "sources": [source], **sizes, "channel_ids": [0]})
    return recordings


def draw_segments(count: int) -> Iterator[tuple[int, float, float]]:
    draw = np.random.default_rng(0)
    files, starts = draw.integers(FILES, size=count), draw.uniform(0, FILE_SECONDS - 20, count)
    durations = draw.uniform(1, 20, count)
    return zip(files.tolist(), starts.round(2).tolist(), durations.round(2).tolist(), strict=True)


def with_feedline(manifest: str, workers: int) -> Batches:
    import feedline as fl

    data = (
        fl.jsonl(manifest)
        .shuffle()
        .decode_audio("recording", fl.audio.LogMel("lhotse"), rate=16000)
        .bucket("duration", max_total=MAX_TOTAL, max_size=MAX_SIZE, pad={"recording": -23.0})
    )
    with fl.Loader(data, workers=workers) as loader:
        for batch in loader:
            yield int(batch["recording_length"].sum()), batch["recording"][..., 0].size


def with_lhotse(manifest: str, workers: int, together: bool) -> Batches:
    import lhotse
    import torch
    from lhotse import dataset

    torch.set_num_threads(1)
    cuts = lhotse.CutSet.from_jsonl_lazy(manifest).resample(16000)
    extractor = lhotse.Fbank(lhotse.FbankConfig(num_mel_bins=80))
    features = dataset.OnTheFlyFeatures(extractor, use_batch_extract=together)
    sampler = dataset.DynamicBucketingSampler(
        cuts, max_duration=MAX_TOTAL, max_cuts=MAX_SIZE, num_buckets=30, shuffle=True
    )
    data = dataset.K2SpeechRecognitionDataset(input_strategy=features)
    for batch in torch.utils.data.DataLoader(data, None, sampler=sampler, num_workers=workers):
        yield int(batch["supervisions"]["num_frames"].sum()), batch["inputs"][..., 0].numel()


LOADERS = {
    "Feedline": with_feedline,
    "Lhotse, a cut at a time": functools.partial(with_lhotse, together=False),
    "Lhotse, a batch at a time": functools.partial(with_lhotse, together=True),
}


def cpu_seconds() -> float:
    """Of this process and its workers."""
    family, ticks = [os.getpid()], 0
    for pid in family:
        for listing in Path(f"/proc/{pid}/task").glob("*/children"):
            family += map(int, listing.read_text().split())
        ticks += sum(
            map(int, Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[11:13])
        )
    return ticks / os.sysconf("SC_CLK_TCK")


def run_one(name: str, manifest: str, workers: int, batches: int) -> None:
    """In a process of its own. Prints the seconds of sound for each second and each CPU-second."""
    made = LOADERS[name](manifest, workers)
    for _ in range(WARM_BATCHES):
        next(made)
    began, spent = time.perf_counter(), cpu_seconds()
    heard, frames = np.sum([next(made) for _ in range(batches)], axis=0).tolist()
    took, spent = time.perf_counter() - began, cpu_seconds() - spent
    print(json.dumps([heard / 100 / took, heard / 100 / spent, 1 - heard / frames]))
    made.close()


def segments(folder: Path, recordings: list[dict], options: argparse.Namespace) -> None:
    from environments import variables_for
    from harness import alternating, print_table, ratio

    with open(manifest := folder / "cuts.jsonl", "w") as file:
        for number, (which, start, duration) in enumerate(draw_segments(CUTS)):
            names = {"id": str(number), "channel": 0, "duration": duration}
            said = {**names, "recording_id": str(which), "start": 0.0, "text": "some words"}
            cut = {**names, "start": start, "supervisions": [said], "recording": recordings[which]}
            print(json.dumps({**cut, "type": "MonoCut"}), file=file)
    variables = None if importlib.util.find_spec("lhotse") else variables_for("lhotse")

    def run(name: str) -> list[float]:
        arguments = json.dumps([name, str(manifest), options.workers, options.batches])
        command = [sys.executable, __file__, "--run", arguments]
        return json.loads(subprocess.check_output(command, env=variables))

    runs = np.array(alternating(options.rounds, *(functools.partial(run, n) for n in LOADERS)))
    rows = [
        [
            name,
            *(f"{rate:,.0f}" for rate in np.median(own[:, :2], axis=0)),
            f"{own[:, 2].max():.1%}",
        ]
        for name, own in zip(LOADERS, runs, strict=True)
    ]
    ours, best = runs[0], max(runs[1:], key=lambda own: np.median(own[:, 0]))
    rows.append(["Feedline over the faster", *(ratio(ours[:, n], best[:, n]) for n in (0, 1)), ""])
    print_table(["Seconds of sound", "a second", "a CPU-second", "Padding"], rows)


def start(folder: Path, recordings: list[dict], options: argparse.Namespace) -> None:
    import feedline as fl
    from harness import print_table

    with open(manifest := folder / "nemo.jsonl", "w") as file:
        for which, offset, duration in draw_segments(options.lines):
            line = {"audio_filepath": f"{which}.flac", "offset": offset, "duration": duration}
            print(json.dumps({**line, "text": "some words that were said " * 4}), file=file)
    len(fl.jsonl(manifest))

    def seconds() -> float:
        began = time.perf_counter()
        data = (
            fl.jsonl(manifest)
            .shuffle()
            .decode_audio("audio_filepath", fl.audio.LogMel(), root=folder)
            .bucket("duration", max_total=MAX_TOTAL, max_size=MAX_SIZE, pad={"audio_filepath": 0})
        )
        with fl.Loader(data, workers=options.workers) as loader:
            next(iter(loader))
            return time.perf_counter() - began

    first, *later = (seconds() for _ in range(options.rounds + 1))
    rows = [["The first start", f"{first:.2f}"], ["Later ones", f"{statistics.median(later):.2f}"]]
    print_table([f"First batch of {options.lines:,} lines", "Seconds"], rows)


def main() -> None:
    from harness import chosen_parts, scratch_folder

    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--speech", type=Path, default=SPEECH)
    parser.add_argument("--workers", type=int, default=len(os.sched_getaffinity(0)))
    parser.add_argument("--batches", type=int, default=24)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--lines", type=int, default=1_000_000)
    options = chosen_parts(parser, [segments, start])
    os.environ["OMP_NUM_THREADS"] = "1"
    with scratch_folder() as folder:
        recordings = write_recordings(folder, options.speech)
        for part in options.parts:
            part(folder, recordings, options)


if __name__ == "__main__":
    if sys.argv[1:2] == ["--run"]:  # Lhotse's environment has neither Feedline nor the harness.
        run_one(*json.loads(sys.argv[2]))
    else:
        main()

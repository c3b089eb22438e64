"""Train a small speech recogniser on a manifest in NeMo's form, with batches of like duration.

python examples/speech_ctc.py train.jsonl --root recordings

Each line is like {"audio_filepath": "a.flac", "duration": 2.0, "text": "hello"}, and may have an
"offset" into a longer recording.
"""

import argparse

import numpy as np
import torch
from torch import nn

import feedline as fl

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("manifest")
parser.add_argument("--root", help="where the manifest's relative paths start")
parser.add_argument("--epochs", type=int, default=10)
parser.add_argument("--seconds", type=float, default=200, help="of sound in a batch")
args = parser.parse_args()

MELS, WIDTH, BLANK = 80, 128, 256


def prepare(sample):
    """Bytes stand in for a real tokenizer."""
    features = sample["audio_filepath"]
    return {
        "features": (features - features.mean(axis=0)) / (features.std() + 1e-5),
        "letters": np.array([*sample["text"].lower().encode()], np.int64),
        "duration": sample["duration"],
    }


data = (
    fl.jsonl(args.manifest)
    .filter(lambda line: 0.5 <= line["duration"] <= min(30, args.seconds))
    .shuffle()
    .decode_audio(
        "audio_filepath",
        fl.audio.RandomSpeed([0.9, 1.0, 1.1]),
        fl.audio.LogMel("kaldi", MELS),
        fl.audio.SpecAugment(),
        root=args.root,
    )
    .map(prepare, keeps="duration")  # So bucket reads only the manifest, and decodes nothing.
    .bucket("duration", max_total=args.seconds, max_size=64, pad={"features": 0.0, "letters": 0})
)

torch.manual_seed(0)
device = "cuda" if torch.cuda.is_available() else "cpu"
model = nn.Sequential(
    nn.Conv1d(MELS, WIDTH, 5, stride=2, padding=2),
    *(layer for _ in range(4) for layer in (nn.GELU(), nn.Conv1d(WIDTH, WIDTH, 9, padding=4))),
    nn.GELU(),
    nn.Conv1d(WIDTH, BLANK + 1, 1),
).to(device)
optimizer = torch.optim.AdamW(model.parameters(), lr=1e-3)
ctc = nn.CTCLoss(BLANK, zero_infinity=True)

with fl.Loader(data, to="torch", device=device, on_error="replace") as loader:
    for epoch in range(args.epochs):
        total = 0
        for batch in loader:
            scores = model(batch["features"].mT).permute(2, 0, 1).log_softmax(-1)
            steps = (batch["features_length"] + 1) // 2  # The first layer halves the frames.
            loss = ctc(scores, batch["letters"], steps, batch["letters_length"])
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            total += loss.detach() / len(loader)
        print(f"Epoch {epoch}: loss {total:.3f}")

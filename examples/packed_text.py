"""Train a small transformer on lines of text, packed into full rows that keep them apart.

python examples/packed_text.py 'corpus/*.txt'
"""

import argparse

import numpy as np
import torch
from torch import nn

import feedline as fl

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("files", help="text with a document on each line")
parser.add_argument("--epochs", type=int, default=10)
parser.add_argument("--length", type=int, default=256, help="tokens in a row")
parser.add_argument("--batch-size", type=int, default=16)
args = parser.parse_args()

END, WIDTH, HEADS = 256, 64, 4


def tokenize(sample):
    """Bytes stand in for a real tokenizer. `pack` adds no separator, so this does."""
    return {"tokens": np.array([*sample["text"].encode(), END], np.int32)}


data = (
    fl.text_lines(args.files)
    .filter(lambda sample: sample["text"].strip())
    .map(tokenize)
    .shuffle()
    .pack("tokens", args.length)
    .batch(args.batch_size, remainder="drop")
)


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.token, self.position = nn.Embedding(END + 1, WIDTH), nn.Embedding(args.length, WIDTH)
        layer = nn.TransformerEncoderLayer(WIDTH, HEADS, 4 * WIDTH, dropout=0, batch_first=True)
        self.layers, self.predict = nn.TransformerEncoder(layer, 2), nn.Linear(WIDTH, END + 1)

    def forward(self, tokens, segments, positions):
        # A token attends to those before it in its own document, and to no others.
        visible = (segments[:, :, None] == segments[:, None, :]).tril()
        hidden = self.token(tokens) + self.position(positions)
        return self.predict(self.layers(hidden, mask=~visible.repeat_interleave(HEADS, 0)))


torch.manual_seed(0)
device = "cuda" if torch.cuda.is_available() else "cpu"
model = Model().to(device)
optimizer = torch.optim.AdamW(model.parameters(), lr=3e-3)

with fl.Loader(data, to="torch", device=device) as loader:
    if not len(loader):
        parser.error("the text does not fill one batch: lower --batch-size or --length")
    for epoch in range(args.epochs):
        total = filled = 0
        for batch in loader:
            tokens, segments = batch["tokens"].long(), batch["segment_ids"]
            logits = model(tokens, segments, batch["positions"])
            # Neither padding nor the next document's first token is a target.
            counts = (segments[:, 1:] == segments[:, :-1]) & (segments[:, 1:] > 0)
            loss = nn.functional.cross_entropy(logits[:, :-1][counts], tokens[:, 1:][counts])
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            total += loss.detach() / len(loader)
            filled += (segments > 0).float().mean() / len(loader)
        print(f"Epoch {epoch}: loss {total:.3f}, rows {filled:.1%} full")

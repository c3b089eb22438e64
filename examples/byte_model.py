"""Train a small language model on the bytes of any files, then let it write.

python examples/byte_model.py 'corpus/*.txt'
"""

import argparse

import torch
from torch import nn

import feedline as fl

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("files", help="a file, a folder or a glob")
parser.add_argument("--steps", type=int, default=2000)
parser.add_argument("--length", type=int, default=128, help="bytes of context")
parser.add_argument("--batch-size", type=int, default=32)
args = parser.parse_args()

# A window has one byte more than the model sees, since each position's target is the next byte.
data = fl.byte_windows(args.files, args.length + 1).repeat().batch(args.batch_size).take(args.steps)


class Model(nn.Module):
    def __init__(self, width=128):
        super().__init__()
        self.embed, self.predict = nn.Embedding(256, width), nn.Linear(width, 256)
        self.remember = nn.GRU(width, width, batch_first=True)

    def forward(self, tokens, state=None):
        hidden, state = self.remember(self.embed(tokens), state)
        return self.predict(hidden), state


torch.manual_seed(0)
device = "cuda" if torch.cuda.is_available() else "cpu"
model = Model().to(device)
optimizer = torch.optim.AdamW(model.parameters(), lr=3e-3)

with fl.Loader(data, to="torch", device=device) as loader:
    for step, batch in enumerate(loader, 1):
        tokens = batch["tokens"].long()  # They travel as uint8.
        logits, _ = model(tokens[:, :-1])
        loss = nn.functional.cross_entropy(logits.flatten(0, 1), tokens[:, 1:].flatten())
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        if step % max(1, args.steps // 10) == 0:
            print(f"Step {step}: loss {loss.item():.3f}")

with torch.no_grad():
    token, state, written = torch.tensor([[ord(" ")]], device=device), None, bytearray()
    for _ in range(200):
        logits, state = model(token, state)
        token = torch.multinomial(logits[:, -1].softmax(-1), 1)
        written.append(token.item())
print(repr(written.decode(errors="replace")))

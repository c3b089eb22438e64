"""Pretrain a small Llama on a mix of raw text. Run it again to resume, on any number of ranks.

torchrun --nproc-per-node 2 examples/pretrain_llama.py web 6 'web/*.jsonl' code 4 'code/*.jsonl'

Each part has a name, a weight and files of JSON lines with the field "text". A later run may have
other weights, other parts or longer rows.
"""

import argparse
import os
from pathlib import Path

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
import transformers
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict

import feedline as fl

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("parts", nargs="+", metavar="NAME WEIGHT FILES")
parser.add_argument("--tokenizer", default="openai-community/gpt2")
parser.add_argument("--steps", type=int, default=1000)
parser.add_argument("--length", type=int, default=512, help="tokens in a row")
parser.add_argument("--batch-size", type=int, default=12, help="rows on all ranks together")
parser.add_argument("--width", type=int, default=256)
parser.add_argument("--checkpoints", type=Path, default=Path("checkpoints"))
parser.add_argument("--checkpoint-every", type=int, default=100)
args = parser.parse_args()
if len(args.parts) % 3:
    parser.error("give each part a name, a weight and its files")

device = "cpu"
if torch.cuda.is_available():
    torch.cuda.set_device(device := f"cuda:{os.environ.get('LOCAL_RANK', 0)}")
if is_distributed := "RANK" in os.environ:
    dist.init_process_group("gloo" if device == "cpu" else "cpu:gloo,cuda:nccl")
rank, world_size = (dist.get_rank(), dist.get_world_size()) if is_distributed else (0, 1)

tokenizer = transformers.AutoTokenizer.from_pretrained(args.tokenizer)
names, weights, files = (args.parts[n::3] for n in range(3))
parts = {name: fl.jsonl(each).tokenize(tokenizer) for name, each in zip(names, files, strict=True)}
data = (
    fl.mix(parts, map(float, weights), by="tokens")
    .shuffle()
    .repeat()
    .pack("tokens", args.length)
    .batch(global_size=args.batch_size)
    .map(fl.text.causal_lm())
)

torch.manual_seed(0)
sizes = {"hidden_size": args.width, "intermediate_size": 3 * args.width, "num_hidden_layers": 4}
config = transformers.LlamaConfig(vocab_size=len(tokenizer), num_attention_heads=4, **sizes)
model = transformers.LlamaForCausalLM(config).to(device)
model = torch.nn.parallel.DistributedDataParallel(model) if is_distributed else model
optimizer = torch.optim.AdamW(model.parameters(), lr=1e-3)


def checkpoint(loader):
    weights, moments = get_state_dict(model, optimizer)
    return {"model": weights, "optimizer": moments, "loader": loader}


with fl.Loader(data, to="torch", device=device, remix=True) as loader:
    # A checkpoint's metadata is written last, so one that has it is whole.
    done = max((int(each.parent.name) for each in args.checkpoints.glob("*/.metadata")), default=0)
    if done:
        dcp.load(saved := checkpoint(loader), checkpoint_id=args.checkpoints / str(done))
        states = {"model_state_dict": saved["model"], "optim_state_dict": saved["optimizer"]}
        set_state_dict(model, optimizer, **states)
    for step, batch in zip(range(done + 1, args.steps + 1), loader, strict=False):
        # Ranks have different numbers of targets, so the loss is a mean over those of all.
        targets = (batch["labels"] != -100).sum()
        if is_distributed:
            dist.all_reduce(targets)
        loss = model(**batch, num_items_in_batch=targets / world_size).loss
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        if step % args.checkpoint_every == 0 or step == args.steps:
            dcp.save(checkpoint(loader), checkpoint_id=args.checkpoints / str(step))
            tokens = {name: part["tokens"] for name, part in loader.stats()["parts"].items()}
            if rank == 0:
                print(f"Step {step}: loss {loss.item():.3f}, tokens so far {tokens}", flush=True)

if is_distributed:
    dist.destroy_process_group()

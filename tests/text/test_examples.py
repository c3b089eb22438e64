"""The two whole programs for language models, with tiny models."""

import json
import re
from pathlib import Path

import pytest

from byte_tokenizer import write_byte_tokenizer

EXAMPLES = Path(__file__).resolve().parents[2] / "examples"


@pytest.fixture(scope="module")
def tiny(tmp_path_factory):
    return write_byte_tokenizer(tmp_path_factory.mktemp("tiny"))


def write_lines(path, samples):
    path.write_text("\n".join(map(json.dumps, samples)))
    return path


def test_pretraining_goes_on_with_other_weights_and_longer_rows(start_with, tmp_path, tiny):
    for name, words in {"web": 3, "books": 30}.items():
        write_lines(tmp_path / name, ({"text": f"{name} {n} " * words} for n in range(5)))

    def train(steps, length, *weights):
        parts = ("web", weights[0], tmp_path / "web", "books", weights[1], tmp_path / "books")
        sizes = ("--steps", steps, "--length", length, "--batch-size", 2, "--width", 8)
        sizes += ("--tokenizer", tiny)
        program = start_with("torch", EXAMPLES / "pretrain_llama.py", *parts, *sizes, cwd=tmp_path)
        output = program.communicate()[0]
        assert f"Step {steps}:" in output, output
        return list(map(int, re.findall(r"'\w+': (\d+)", output)))

    assert train(2, 8, 1, 0) == [32, 0]
    assert train(3, 16, 0, 1) == [32, 32]


def test_tuning_on_conversations_lowers_the_loss(start_with, tmp_path, tiny):
    make = f"""
import transformers as t
sizes = dict(hidden_size=8, intermediate_size=8, num_hidden_layers=1, num_attention_heads=1)
t.LlamaForCausalLM(t.LlamaConfig(vocab_size=257, **sizes)).save_pretrained({str(tiny)!r})
exec(open({str(EXAMPLES / "finetune_chat.py")!r}).read())
"""
    (tmp_path / "run.py").write_text(make)
    turns = [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Hello."}]
    chats = write_lines(tmp_path / "chats.jsonl", [{"messages": turns}] * 10)
    options = ("--model", tiny, "--length", 96, "--batch-size", 1, "--learning-rate", 0.1)
    program = start_with("torch", "run.py", chats, *options, "--epochs", 1, cwd=tmp_path)
    output = program.communicate()[0]
    before, after = map(float, re.search(r"(\S+) before, (\S+) after|$", output).groups("nan"))
    assert after < before - 0.1, output

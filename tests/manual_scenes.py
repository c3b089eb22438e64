"""What the manual's examples take for granted, and what their pages say of their results."""

import contextlib
import io
import json
import os
import shlex
import sys
import types
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from PIL import Image

import feedline as fl
from formats import wire
from packed_by_others import write_all
from support import free_port, frozen, number_files, number_stream, numbers, python, run, write_tar

# Text that is replaced in every example. A service's address is replaced too.
STAND_INS = {
    '"s3://': '"s3/',
    '"https://example.org/': '"web/',
    '"/data/': '"data/',
    "range(90)": "range(2)",
}
SCENES = {}


@dataclass
class Stage:
    names: dict  # The page's globals.
    stand_ins: dict  # More replacements, for this section.
    commands: list  # This section's shell examples.
    service: str | None
    enter: Callable  # Keeps a context open until the section's end.
    again: Callable | None = None  # Runs the latest example once more, and gives its output.


def scene(section):
    """The function runs up to its `yield` before a section's examples, and on after them."""

    def keep(function):
        SCENES[section] = contextlib.contextmanager(function)
        return function

    return keep


def picture(number):
    file = io.BytesIO()
    Image.new("RGB", (48, 40), (number % 256, 90, 200)).save(file, "JPEG")
    return file.getvalue()


def write_files(folder):
    def new(name):
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        return folder / name

    def labelled(count):
        for n in range(count):
            yield from [(f"{n}.jpg", picture(n)), (f"{n}.cls", b"%d" % (n % 5))]

    write_all(folder)
    for n in range(148):
        write_tar(new(f"train-{n:04}.tar"), {f"{n}.jpg": picture(n), f"{n}.cls": b"%d" % n})
    for n in range(100):
        write_tar(new(f"web/clips-{n:02}.tar"), {"a.wav": b"clip %d" % n})
    write_tar(new("s3/bucket/train/0.tar"), labelled(1024))
    write_tar(new("s3/data/train/0.tar"), labelled(4))
    for n in range(80):
        for root, classes in (("photos", "ab"), ("flowers/train", "abcde")):
            new(f"{root}/{classes[n % len(classes)]}/{n}.jpg").write_bytes(picture(n))

    classic = [
        {
            "image/encoded": wire.strings(picture(n)),
            "image/class/label": wire.ints(1 + n),
            "image/object/bbox/xmin": wire.floats(*[0.5] * (1 + n % 3)),
        }
        for n in range(64)
    ]
    for name in ("imagenet", "data/imagenet"):
        records = (wire.example(**features) for features in classic)
        new(f"{name}/train-00000-of-00001").write_bytes(wire.framed(*records))
    for name in ("data", "s3/bucket"):
        records = (wire.example(label=wire.ints(n)) for n in range(64))
        new(f"{name}/train-0").write_bytes(wire.framed(*records))

    lines = "".join(json.dumps({"text": f"Line {n}. " * n}) + "\n" for n in range(1, 70))
    for name in ("docs-0.jsonl", "s3/corpus/web/0.jsonl", "corpus.txt"):
        new(name).write_text(lines)
    new("files.txt").write_text(f"{len(lines)} corpus.txt\n")


@scene("speech.md#speech-and-other-sound")
def _(stage):
    from sounds import write_manifests

    write_manifests(Path())
    stage.stand_ins['"__main__"'] = "__name__"
    yield
    assert stage.names["features"].shape[::2] == (4, 80)


@scene("video.md#video")
def _(stage):
    from videos import write_classes

    folder = write_classes(Path("actions"))
    names = [str(path.relative_to(folder)) for path in sorted(folder.glob("*/*"))]
    lines = [json.dumps({"video": name, "label": n // 4}) for n, name in enumerate(names)]
    Path("actions.jsonl").write_text("\n".join(lines))
    stage.stand_ins['"__main__"'] = "__name__"
    yield


def keras_model(*shape):
    os.environ["KERAS_BACKEND"] = "torch"  # It is imported already.
    import keras

    model = keras.Sequential([keras.Input(shape), keras.layers.Flatten(), keras.layers.Dense(1)])
    model.compile("sgd", "mse")
    return model


@scene("README.md#feedline")
def _(stage):
    yield
    assert stage.names["state"]["epoch"] == 2
    assert len(json.dumps(stage.names["state"])) < 500


@scene("quickstart.md#fine-tune-on-photographs")
def _(stage):
    stage.stand_ins |= {"224": "32", "(256)": "(36)", "pretrained=True": "pretrained=False"}
    stage.stand_ins["epoch, 10)"] = "epoch, 1)"
    yield
    assert len(stage.names["right"]) == 8
    stage.stand_ins["epoch, 10)"] = "epoch, 2)"
    assert [line[:8] for line in stage.again()] == ["Epoch 1:"]


@scene("torch.md#an-existing-torch-script")
def _(stage):
    yield
    stage.stand_ins["workers=2"] = "workers=0"  # The order is the same, and it is quicker.
    printed = "\n".join(stage.again())
    assert f"```text\n{printed}\n```" in (Path(__file__).parents[1] / "docs/torch.md").read_text()
    stage.stand_ins |= {"from feedline import": "from torch.utils.data import"}
    assert "\n".join(stage.again()) == printed
    stage.names["DataLoader"] = fl.DataLoader


@scene("torch.md#resuming")
def _(stage):
    seen = stage.names["seen"] = []
    stage.stand_ins |= {"...  # Train.": "seen.append(features.tolist())", "workers=2": "workers=0"}
    yield
    stage.again()  # It goes on from step 10 of 12.
    assert (len(seen), seen[12:]) == (14, seen[10:12])


@scene("torch.md#from-a-dataloader-to-a-pipeline")
def _(stage):
    stage.stand_ins['to="torch"'] = 'to="torch", workers=0'
    yield
    batches = list(stage.names["loader"])
    assert [(tuple(x.shape), type(x).__name__) for x, _ in batches] == [((64, 8), "Tensor")] * 4


@scene("moving.md#from-tfdata-service")
def _(stage):
    model = keras_model(4, 4)
    stage.names |= {
        "images": np.ones((256, 4, 4), "uint8"),
        "labels": np.zeros(256),
        "model": model,
    }
    yield
    assert int(model.optimizer.iterations) == 4


@scene("moving.md#from-streamingfilesdataset")
def _(stage):
    yield
    assert sorted(next(iter(stage.names["loader"]))["label"]) == list(range(64))


@scene("broadcast.md#broadcast")
def _(stage):
    port = f":{free_port()}"
    stage.stand_ins |= {":7880": port, "        ...": "        break"}
    command = shlex.split(stage.commands[0].replace(":7880", port))
    server = stage.enter(python("-m", *command, "--num-workers", 0))
    try:
        yield
    finally:
        server.kill()


@scene("broadcast.md#sender")
def _(stage):
    port, images, labels = f":{free_port()}", np.ones((2, 3), np.uint8), np.arange(2)
    receiver = stage.enter(fl.broadcast.Receiver(f"zpull://127.0.0.1{port}", timeout=60))
    stage.stand_ins[":7880"] = port
    stage.names |= {"images": images, "labels": labels}
    yield
    assert frozen(next(receiver)) == frozen([images, labels])
    assert list(receiver.infos) == ["img", "cls"]


@scene("deployment.md#ray")
def _(stage):
    assert sys.modules["ray"].is_initialized(), "Unless it is set up, Ray calls other hosts."
    stage.names["data"] = numbers(4).batch(4)
    stage.stand_ins["        ..."] = "        batches = list(loader)"
    yield
    assert [batch["id"].tolist() for batch in stage.names["batches"]] == [[0, 1, 2, 3]]


@scene("frameworks.md#devices")
def _(stage):
    import jax

    stage.names |= {**vars(jax.sharding), **stage.names, "jax": jax, "data": numbers(1024)}
    yield
    (batch,) = stage.names["loader"]
    assert (batch["id"].shape, batch["id"].sharding) == ((1024,), stage.names["rows"])


@scene("frameworks.md#distributed-checkpoints")
def _(stage):
    import torch.distributed.checkpoint

    data = number_stream(number_files(Path("."), [8])).batch(2)
    loader = stage.enter(fl.Loader(data, workers=0))
    next(iter(loader))
    stage.names |= {"dcp": torch.distributed.checkpoint, "model": torch.nn.Linear(1, 1)}
    stage.names |= {"loader": loader, "path": "dcp"}
    yield
    fresh = stage.enter(fl.Loader(data, workers=0))
    stage.names["dcp"].load({"loader": fresh}, checkpoint_id="dcp")
    assert next(iter(fresh))["id"].tolist() == [2, 3]


@scene("frameworks.md#accelerate")
def _(stage):
    import accelerate
    import torch
    from transformers import get_linear_schedule_with_warmup

    model = torch.nn.Linear(1, 1)
    stage.names |= {
        "Accelerator": accelerate.Accelerator,
        "DataLoaderConfiguration": accelerate.DataLoaderConfiguration,
        "get_linear_schedule_with_warmup": get_linear_schedule_with_warmup,
        "data": numbers(8).batch(2),
        "model": model,
        "optimizer": torch.optim.SGD(model.parameters(), 1),
        "epochs": 1,
    }
    stage.stand_ins["accelerator.device"] = "accelerator.device, workers=0"
    yield
    accelerator, batches = stage.names["accelerator"], iter(stage.names["loader"])
    next(batches)
    accelerator.save_state("accelerate")
    assert len(list(batches)) == 3
    accelerator.load_state("accelerate")
    assert next(iter(stage.names["loader"]))["id"].tolist() == [2, 3]


@scene("frameworks.md#hugging-faces-trainer")
def _(stage):
    import tokenizers
    import transformers

    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({"[PAD]": 0, "a": 1}))
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=words, pad_token="[PAD]")
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_attention_heads": 1}
    config = transformers.BertConfig(vocab_size=2, num_hidden_layers=1, **sizes)
    stage.names |= {
        "transformers": transformers,
        "tokenizer": tokenizer,
        "dataset": [{"input_ids": [1] * (1 + n % 3), "label": n % 2} for n in range(64)],
        "model": transformers.BertForSequenceClassification(config),
        "arguments": transformers.TrainingArguments("run", num_train_epochs=1, save_steps=1),
        "path": None,
    }
    stage.stand_ins['to="torch"'] = 'to="torch", workers=0'  # Workers would import transformers.
    yield
    stage.names["path"] = "run/checkpoint-1"
    stage.again()
    assert stage.names["trainer"].state.global_step == 2


@scene("frameworks.md#evaluation")
def _(stage):
    import transformers

    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_attention_heads": 1}
    config = transformers.LlamaConfig(vocab_size=2, num_hidden_layers=1, **sizes)
    stage.names["model"] = transformers.LlamaForCausalLM(config)
    stage.names["held_out"] = fl.source([{"input_ids": [1] * n} for n in range(2, 9)])
    stage.stand_ins |= {"2048": "16", 'to="torch"': 'to="torch", workers=0'}
    yield
    assert 0.5 < stage.names["metrics"]["eval_loss"] < 0.9  # Near log 2.


@scene("frameworks.md#keras")
def _(stage):
    model = keras_model(2, 2)
    data = fl.arrays({"image": np.ones((8, 2, 2), np.float32), "label": np.zeros(8)}).batch(4)
    loader, other = (stage.enter(fl.Loader(data, workers=0)) for _ in range(2))
    loader.set_epoch(88)
    stage.names |= {"model": model, "loader": loader, "validation_loader": other}
    yield
    assert (int(model.optimizer.iterations), loader.epoch) == (4, 90)


@scene("images.md#train-a-classifier")
def _(stage):
    with python(
        Path(__file__).parents[1] / "examples" / "draw_shapes.py", "--count", 11
    ) as drawing:
        assert not drawing.communicate()[0]
    stage.stand_ins |= {'"__main__"': "__name__", "range(5)": "range(1)"}
    stage.stand_ins['to="torch"'] = 'to="torch", workers=0'
    yield
    assert stage.names["total"] > 0


@scene("images.md#images-listed-in-a-table")
def _(stage):
    yield
    (listed,), (found,) = (
        run(stage.names[name].batch(33, collate=list)) for name in ("listed", "photos")
    )
    assert {(s["image"], s["label"]) for s in listed} == {(s["image"], s["label"]) for s in found}


@scene("images.md#validation")
def _(stage):
    stage.stand_ins |= {'"__main__"': "__name__", 'to="torch"': 'to="torch", workers=0'}
    yield
    assert stage.names["count"] == 6


@scene("images.md#detection")
def _(stage):
    yield
    samples = [sample for batch in run(stage.names["detection"]) for sample in batch]
    assert {(len(s["boxes"]), len(s["labels"]), len(s["masks"])) for s in samples} <= {
        (1, 1, 1),
        (2, 2, 2),
    }


@scene("indexes.md#sharing-an-index")
def _(stage):
    with python("-m", *shlex.split(stage.commands[0].replace("s3://", "s3/")), "--workers", 0) as p:
        assert "Wrote" in p.communicate()[0]
    yield
    assert len(stage.names["data"]) == 4


@scene("loader.md#saving-and-resuming")
def _(stage):
    loader = stage.enter(fl.Loader(numbers(4).batch(2), workers=0))
    loader.set_epoch(89)
    next(iter(loader))
    stage.names |= {"loader": loader, "model": types.SimpleNamespace(state_dict=dict), "seen": []}
    stage.stand_ins["        ..."] = "        seen += batch['id'].tolist()"
    yield
    assert stage.names["seen"] == [2, 3]


@scene("presets.md#presets")
def _(stage):
    stage.stand_ins['"cuda"'] = '"cpu"'
    yield
    assert str(stage.names["images"].dtype) == "torch.float32"


@scene("presets.md#layouts")
def _(stage):
    from feedline.tools.index import run_index

    run_index(["s3/bucket/train/"], "train.index", None, 0, False)
    stage.names["index_url"] = "train.index"
    yield
    assert (stage.names["p"].size, len(stage.names["p"].data)) == (1024, 1)


@scene("presets.md#your-own-presets")
def _(stage):
    stage.names["args"] = types.SimpleNamespace(dataset="flowers", path="flowers")
    yield
    assert run(stage.names["p"].data)[0]["image"].shape == (64, 128, 128, 3)


def write_lines(name, samples):
    Path(name).parent.mkdir(parents=True, exist_ok=True)
    Path(name).write_text("".join(json.dumps(sample) + "\n" for sample in samples))


def write_corpus():
    towns, weathers = ("Leeds", "Oslo", "Lima", "Pune", "Cork"), ("dry", "wet", "cold")
    days = [f"Day {n} in {towns[n % 5]} was {weathers[n % 3]}." for n in range(1, 400)]
    texts = [" ".join(days[n : n + 1 + n % 7]) for n in range(390)]
    write_lines("corpus/web/0.jsonl", [{"text": text} for text in texts])
    functions = [f"def add_{n}(x):\n    return x + {n}" for n in range(1, 200)]
    write_lines("corpus/code/0.jsonl", [{"text": text} for text in functions])


def write_chats():
    def chat(a, b):
        question = {"role": "user", "content": f"What is {a} + {b}?"}
        return {"messages": [question, {"role": "assistant", "content": f"It is {a + b}."}]}

    write_lines("chats/0.jsonl", [chat(a, b) for a in range(2, 6) for b in range(2, 6)])


@scene("language-models.md#pretraining")
def _(stage):
    from byte_tokenizer import write_byte_tokenizer

    write_corpus()
    write_byte_tokenizer(Path("bytes"))
    stage.stand_ins |= {"openai-community/gpt2": "bytes", "50257": "257"}
    stage.stand_ins |= {'__name__ == "__main__"': "True", "(1, 31)": "(1, 2)", "128": "8"}
    stage.stand_ins |= {"hidden_size=64": "hidden_size=8", 'to="torch"': 'to="torch", workers=0'}
    yield
    assert 5 < stage.names["loss"] < 6  # Near the log of the vocabulary's size.


@scene("language-models.md#fine-tuning-on-conversations")
def _(stage):
    import transformers

    write_chats()
    stage.stand_ins["HuggingFaceTB/SmolLM2-135M-Instruct"] = "bytes"
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_attention_heads": 1}
    config = transformers.LlamaConfig(vocab_size=257, num_hidden_layers=1, **sizes)
    stage.names["tiny"] = transformers.LlamaForCausalLM(config)
    stage.stand_ins["transformers.AutoModelForCausalLM.from_pretrained(name)"] = "tiny"
    stage.stand_ins |= {'__name__ == "__main__"': "True", "num_train_epochs=2": "max_steps=1"}
    stage.stand_ins['to="torch"'] = 'to="torch", workers=0'
    yield
    assert stage.names["trainer"].state.global_step == 1
    assert Path("tuned/tokenizer.json").exists()


@scene("language-models.md#saving")
def _(stage):
    stage.stand_ins |= {"openai-community/gpt2": "bytes", '"tokenised")': '"tokenised", workers=0)'}
    yield


@scene("sequences.md#bucketing")
def _(stage):
    stage.names["clips"] = fl.source([{"seconds": n, "wave": np.ones(n)} for n in range(1, 40)])
    yield
    assert all(batch["wave"].size <= 200 for batch in run(stage.names["data"]))


@scene("sequences.md#mixing")
def _(stage):
    stage.names |= {name: fl.source([name] * 70) for name in ("web", "code", "books")}
    yield
    drawn = run(stage.names["data"].take(10))
    assert [drawn.count(name) for name in ("web", "code", "books")] == [7, 2, 1]


@scene("sequences.md#changing-a-mix")
def _(stage):
    stage.names |= {name: fl.source([name] * 70) for name in ("web", "code")}
    yield
    assert stage.names["loader"].stats()["parts"]["web"]["samples"] == 7


@scene("service.md#the-service")
def _(stage):
    stage.stand_ins |= {'"/shared/': '"', '"__main__"': "__name__"}
    yield


@scene("service.md#sharing")
def _(stage):
    stage.names["data"] = numbers(4).batch(4)
    yield
    assert [batch["id"].tolist() for batch in stage.names["loader"]] == [[0, 1, 2, 3]]


@scene("formats.md#your-own-format")
def _(stage):
    Path("reviews").mkdir()
    reviews = [bytes([n % 2]) + b"review %d" % n for n in range(64)]
    Path("reviews/0.rec").write_bytes(b"".join(len(r).to_bytes(4, "little") + r for r in reviews))
    yield
    batches = [stage.names["first"], *stage.names["resumed"]]
    order = [int(text.split()[1]) for batch in batches for text in batch["text"]]
    assert order != sorted(order) == list(range(64))


@scene("streams.md#resuming")
def _(stage):
    import torch.distributed as dist

    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    data = number_stream(number_files(Path("."), [8])).batch(2)
    loader = stage.enter(fl.Loader(data, workers=0))
    next(iter(loader))
    stage.names |= {"torch": sys.modules["torch"], "world_size": 1, "loader": loader}
    yield
    assert next(iter(loader))["id"].tolist() == [2, 3]
    dist.destroy_process_group()


@scene("streams.md#your-own-reader")
def _(stage):
    yield
    assert {clip["audio"] for clip in run(stage.names["data"])} == {
        b"clip %d" % n for n in range(100)
    }

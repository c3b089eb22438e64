import json
import warnings
from pathlib import Path

import datasets
import tokenizers
import torch
import torch.distributed as dist
import transformers
from checks import join_ranks, local, refused, run_checks

import feedline as fl
from support import number_files, number_stream

RANK = join_ranks()
warnings.filterwarnings("error", message=".*(starts again|discards|read again)")

WORDS = ["[PAD]", *map(str, range(40))]
words = tokenizers.Tokenizer(tokenizers.models.WordLevel({w: n for n, w in enumerate(WORDS)}))
words.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=words, pad_token="[PAD]")
collate = transformers.DataCollatorWithPadding(tokenizer)

texts = {"text": [f"{n} " * (1 + n % 5) for n in range(40)], "label": [n % 2 for n in range(40)]}
dataset = datasets.Dataset.from_dict(texts)
dataset = dataset.map(lambda row: tokenizer(row["text"]), remove_columns="text")


class Trainer(fl.TrainerMixin, transformers.Trainer):
    def training_step(self, model, inputs, *more):
        self.seen.append((inputs["input_ids"][:, 0] - 1).tolist())
        return super().training_step(model, inputs, *more)


def train(loader, folder, resume=None, kind=Trainer, **options):
    transformers.set_seed(0)
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_attention_heads": 1}
    config = transformers.BertConfig(vocab_size=len(WORDS), num_hidden_layers=1, **sizes)
    arguments = transformers.TrainingArguments(
        folder, num_train_epochs=2, save_steps=1, use_cpu=True, ddp_backend="gloo", **options
    )
    model = transformers.BertForSequenceClassification(config)
    trainer = kind(model, arguments, train_dataset=loader)
    trainer.seen = []
    with loader:
        trainer.train(resume and f"{folder}/checkpoint-{resume}")
    dist.barrier()
    return trainer.seen, torch.nn.utils.parameters_to_vector(model.parameters())


def check_each_sample_comes_once_and_a_resume_reads_only_the_rest():
    reads = []
    data = fl.source(dataset).shuffle()
    batched = data.batch(4, remainder="drop", collate=collate)
    counted = data.map(lambda row: reads.append(0) or row).batch(4, collate=collate)
    options = {"gradient_accumulation_steps": 2}  # So an epoch's 5 batches are 3 steps.
    seen, weights = train(fl.Loader(batched, workers=1, to="torch"), "indexed", **options)
    everyones = [None, None]
    dist.all_gather_object(everyones, seen)
    for epoch in torch.tensor(everyones).split(5, dim=1):
        assert sorted(epoch.flatten().tolist()) == list(range(40))
    assert seen[:5] != seen[5:]
    for step, done in [(1, 2), (3, 5), (5, 9)]:
        reads.clear()
        rest, resumed = train(local(counted, to="torch"), "indexed", step, **options)
        assert rest == seen[done:]
        assert len(reads) == 4 * len(rest)
        assert torch.equal(weights, resumed)
    rest, _ = train(local(batched, to="torch"), "indexed", 1, ignore_data_skip=True, **options)
    assert rest == seen[2:]


def check_a_stream_keeps_the_states_of_all_ranks():
    (folder := Path(f"files{RANK}")).mkdir()
    data = number_stream(number_files(folder, [10] * 4)).shuffle().repeat()
    data = data.map(lambda sample: dataset[sample["id"]]).batch(4, collate=collate)
    seen, _ = train(local(data, to="torch"), "stream", max_steps=4)
    assert train(local(data, to="torch"), "stream", 2, max_steps=4)[0] == seen[2:]

    path = Path("stream/checkpoint-1/trainer_state.json")
    if RANK == 0:
        state = json.loads(path.read_text())
        del state["stateful_callbacks"]["feedline.Loader"]
        path.write_text(json.dumps(state))
    dist.barrier()
    with refused("step 1 has no loader's state"):
        train(local(data, to="torch"), "stream", 1, max_steps=4)


def check_a_trainer_without_the_mixin_is_told_of_it():
    loader = local(fl.source(dataset).batch(4, collate=collate), to="torch")
    with refused("fl.TrainerMixin"):
        train(loader, "plain", kind=transformers.Trainer)


def check_ranks_that_share_a_model_must_share_their_batches():
    class Parallel(Trainer):
        def get_tp_size(self):
            return 2

    data = fl.source(dataset).batch(4, collate=collate)
    with refused("each batch to 2 ranks.*world_size=1"):
        train(local(data, to="torch"), "parallel", kind=Parallel)
    loader = local(data, to="torch", rank=0, world_size=1)
    assert train(loader, "parallel", kind=Parallel, max_steps=1)[0] == [[0, 1, 2, 3]]


def check_all_splits_at_once_are_refused():
    with refused("DatasetDict has keys such as 'train'"):
        fl.source(datasets.DatasetDict(train=dataset))


run_checks(globals())
dist.destroy_process_group()

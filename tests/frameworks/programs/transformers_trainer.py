import itertools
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
from support import number_files, number_stream, run

RANK = join_ranks()
transformers.logging.disable_progress_bar()
warnings.filterwarnings("error", message=".*read again")

WORDS = ["[PAD]", *map(str, range(40))]
words = tokenizers.Tokenizer(tokenizers.models.WordLevel({w: n for n, w in enumerate(WORDS)}))
words.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=words, pad_token="[PAD]")
collate = transformers.DataCollatorWithPadding(tokenizer)

texts = {"text": [f"{n} " * (1 + n % 5) for n in range(40)], "label": [n % 2 for n in range(40)]}
dataset = datasets.Dataset.from_dict(texts)
dataset = dataset.map(lambda row: tokenizer(row["text"]), remove_columns="text")
(FILES := Path(f"files{RANK}")).mkdir()
STREAM = number_stream(number_files(FILES, [10] * 4)).shuffle().repeat()
STREAM = STREAM.map(lambda sample: dataset[sample["id"]]).batch(4, collate=collate)


class Trainer(fl.TrainerMixin, transformers.Trainer):
    def training_step(self, model, inputs, *more):
        self.seen.append((inputs["input_ids"][:, 0] - 1).tolist())
        return super().training_step(model, inputs, *more)


def train(loader, folder, resume=None, kind=Trainer, callbacks=None, **options):
    transformers.set_seed(0)
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_attention_heads": 1}
    config = transformers.BertConfig(vocab_size=len(WORDS), num_hidden_layers=1, **sizes)
    saves = {"save_steps": 1, "save_strategy": "no" if resume else "steps"}
    options = {"num_train_epochs": 2, "disable_tqdm": True, **saves, **options}
    arguments = transformers.TrainingArguments(folder, use_cpu=True, ddp_backend="gloo", **options)
    model = transformers.BertForSequenceClassification(config)
    trainer = kind(model, arguments, train_dataset=loader)
    trainer.callback_handler.callbacks[:0] = [callback(trainer) for callback in callbacks or ()]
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
    # A worker is slow to import transformers, so only one rank has one.
    seen, weights = train(fl.Loader(batched, workers=RANK, to="torch"), "indexed", **options)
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
    # Its epoch begins anew, and from then on its steps no longer tell its place.
    anew = {"ignore_data_skip": True, "save_strategy": "steps"}
    again, _ = train(local(batched, to="torch"), "indexed", 1, **anew, **options)
    assert again == seen[:9]
    assert train(local(batched, to="torch"), "indexed", 3, **options)[0] == again[4:]


def preempting(hook, step):
    """As if SIGTERM's timer had fired just before that hook."""

    def new_callback(trainer):
        def request(self, arguments, state, control, **_):
            if state.global_step == step:
                (jit,) = (
                    c for c in trainer.callback_handler.callbacks if hasattr(c, "jit_manager")
                )
                jit.jit_manager.is_checkpoint_requested = True

        return type("Preempting", (transformers.TrainerCallback,), {hook: request})()

    return [new_callback]


def check_a_checkpoint_made_just_in_time_loses_no_batch():
    options = {"gradient_accumulation_steps": 2, "max_steps": 4, "save_strategy": "no"}
    for data in (fl.source(dataset).shuffle().batch(4, collate=collate), STREAM):
        seen, _ = train(local(data, to="torch"), "unbroken", **options)
        for hook in ("on_step_begin", "on_pre_optimizer_step", "on_step_end"):
            jit = {"callbacks": preempting(hook, 2), "enable_jit_checkpoint": True}
            train(local(data, to="torch"), hook, **jit, **options)
            assert train(local(data, to="torch"), hook, 2, **options)[0] == seen[4:], hook


class InPieces:
    """In place of DeepSpeed's adapter. Like that, it is its own iterator, has no `set_epoch`,
    begins a loop at once, and gives each rank's batch in turn.
    """

    def __init__(self, loader):
        self._loader, self._batches, self._waiting = loader, iter(loader), []

    def __iter__(self):
        return self

    def __next__(self):
        if not self._waiting:
            if (batch := next(self._batches, None)) is None:
                self._batches = iter(self._loader)
                raise StopIteration
            self._waiting = [None, None]
            dist.all_gather_object(self._waiting, batch)
        return self._waiting.pop(0)


def check_sequence_parallelism_resumes_within_a_batch():
    class Ulysses(Trainer):
        def get_sp_size(self):
            return 2

        def _prepare_for_training(self, *arguments):
            model, loader = super()._prepare_for_training(*arguments)
            return model, InPieces(loader)

    data = fl.source(dataset).take(16).shuffle().batch(4, collate=collate)
    whole = fl.source(range(16)).take(16).shuffle().batch(4)
    seen, _ = train(local(data, to="torch"), "pieces", kind=Ulysses)
    assert seen == [batch.tolist() for batch in run(whole, epochs=2, rank=0, world_size=1)]
    for step in (2, 3, 4, 5):
        assert train(local(data, to="torch"), "pieces", step, kind=Ulysses)[0] == seen[step:]


def check_a_stream_keeps_the_states_of_all_ranks():
    data = STREAM
    seen, _ = train(local(data, to="torch"), "stream", max_steps=4)
    assert train(local(data, to="torch"), "stream", 2, max_steps=4)[0] == seen[2:]

    if RANK == 0:  # As checkpoints were once written, with all states in one list.
        path, other = (
            Path("stream/checkpoint-3/trainer_state.json"),
            Path("stream/checkpoint-3/loader_state_1.json"),
        )
        state = json.loads(path.read_text())
        saved = state["stateful_callbacks"]
        saved["feedline.Loader"].append(json.loads(other.read_text()))
        del saved["feedline.pieces"], saved["feedline.ranks"]
        path.write_text(json.dumps(state))
        other.unlink()
    dist.barrier()
    assert train(local(data, to="torch"), "stream", 3, max_steps=4)[0] == seen[3:]

    path = Path("stream/checkpoint-1/trainer_state.json")
    if RANK == 0:
        state = json.loads(path.read_text())
        del state["stateful_callbacks"]["feedline.Loader"]
        path.write_text(json.dumps(state))
    dist.barrier()
    with refused("step 1 has no loader's state"):
        train(local(data, to="torch"), "stream", 1, max_steps=4)
    anew, _ = train(local(data, to="torch"), "stream", 1, max_steps=4, ignore_data_skip=True)
    assert anew == seen[:3]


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


def llama(attention):
    transformers.set_seed(0)
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 2}
    config = transformers.LlamaConfig(
        vocab_size=len(WORDS), num_hidden_layers=2, initializer_range=0.5, **sizes
    )
    return transformers.AutoModelForCausalLM.from_config(config, attn_implementation=attention)


DOCUMENTS = [list(range(n, 2 * n)) for n in (3, 9, 5, 7, 2)]
PACKED = fl.source([{"input_ids": d, "attention_mask": [1] * len(d)} for d in DOCUMENTS])


def check_a_packed_batchs_loss_is_that_of_its_documents_one_at_a_time():
    # Only within a document does a token follow the one below it, so their bounds can be told.
    spans = [(1, 4), (5, 14), (15, 20), (21, 28), (29, 31), (32, 38)]
    texts = fl.source([{"text": " ".join(WORDS[start:stop])} for start, stop in spans])
    documents = texts.tokenize(tokenizer, eos=False).shuffle()
    endless = fl.mix({"a": documents}, [1], by="tokens").repeat()
    whole = bool(RANK)  # The two ranks divide the work.
    for model, form in itertools.product(map(llama, ("eager", "sdpa")), (documents, endless)):
        data = form.pack("tokens", 14, whole=whole).batch(3).map(fl.text.causal_lm())
        batch = next(iter(local(data, to="torch", rank=0, world_size=1)))
        alone = [
            piece[None]
            for row in (row[row > 0] for row in batch["input_ids"])
            for piece in row.tensor_split((row.diff() != 1).nonzero().ravel() + 1)
            if len(piece) > 1
        ]
        assert not whole or {(ids[0, 0].item(), ids[0, -1].item() + 1) for ids in alone} <= {*spans}
        total = sum(model(ids, labels=ids).loss * (ids.shape[1] - 1) for ids in alone)
        expected = total / sum(ids.shape[1] - 1 for ids in alone)
        assert abs(model(**batch).loss - expected) < 1e-4
        assert abs(model(batch["input_ids"], labels=batch["labels"]).loss - expected) > 1e-2


def check_packed_rows_that_a_model_would_run_together_are_refused():
    def step(data):
        options = {"max_steps": 1, "save_strategy": "no", "disable_tqdm": True}
        arguments = transformers.TrainingArguments(
            "lm", use_cpu=True, ddp_backend="gloo", **options
        )
        trainer = Trainer(llama("sdpa"), arguments, train_dataset=local(data, to="torch"))
        trainer.seen = []
        return trainer.train().training_loss

    data = PACKED.pack("input_ids", 7).batch(2)
    assert step(data.map(fl.text.causal_lm())) > 0
    with refused(r"attend to each other. Add .map\(fl.text.causal_lm"):
        step(data)


def check_all_splits_at_once_are_refused():
    with refused("DatasetDict has keys such as 'train'"):
        fl.source(datasets.DatasetDict(train=dataset))


run_checks(globals())
dist.destroy_process_group()

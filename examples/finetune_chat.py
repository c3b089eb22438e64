"""Fine-tune a chat model on conversations, with Hugging Face's Trainer.

python examples/finetune_chat.py 'chats/*.jsonl'

Each line has the field "messages": a list of turns, each with a "role" and a "content". Only the
assistant's turns count towards the loss.
"""

import argparse

import transformers

import feedline as fl

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("files")
parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
parser.add_argument("--epochs", type=int, default=2)
parser.add_argument("--length", type=int, default=2048, help="tokens in a row")
parser.add_argument("--batch-size", type=int, default=4, help="rows on each rank")
parser.add_argument("--learning-rate", type=float, default=2e-5)
parser.add_argument("--output", default="tuned")
args = parser.parse_args()


class Trainer(fl.TrainerMixin, transformers.Trainer):
    pass


def batches(conversations, remainder):
    rows = conversations.pack("tokens", args.length, whole=True, too_long="drop")
    return rows.batch(args.batch_size, remainder=remainder).map(fl.text.causal_lm())


tokenizer = transformers.AutoTokenizer.from_pretrained(args.model)
model = transformers.AutoModelForCausalLM.from_pretrained(args.model)
train, held_out = fl.jsonl(args.files).tokenize(tokenizer, "messages").split([0.9, 0.1])
arguments = transformers.TrainingArguments(
    args.output,
    num_train_epochs=args.epochs,
    learning_rate=args.learning_rate,
    eval_strategy="epoch",
    save_strategy="epoch",
    report_to=[],
)

with (
    fl.Loader(batches(train.shuffle(), "drop"), to="torch") as training,
    fl.Loader(batches(held_out, "pad"), to="torch") as evaluation,
):
    trainer = Trainer(
        model,
        arguments,
        train_dataset=training,
        eval_dataset=evaluation,
        processing_class=tokenizer,
    )
    before = trainer.evaluate()["eval_loss"]
    trainer.train()
    trainer.save_model()
    print(f"Held-out loss: {before:.3f} before, {trainer.evaluate()['eval_loss']:.3f} after")

"""`fl.text.causal_lm`. A real model's loss is checked in Trainer's program."""

import numpy as np
import pytest

import feedline as fl
from support import run

DOCUMENTS = [{"tokens": [1, 2, 3]}, {"tokens": [4, 5, 6, 7]}, {"tokens": [8, 9]}]


def packed(documents=DOCUMENTS, **options):
    return fl.source(documents).pack("tokens", 5).batch(2, **options)


def listed(batch):
    return {name: np.asarray(value).tolist() for name, value in batch.items()}


def test_each_document_and_the_padding_begin_anew(service):
    (batch,) = run(packed().map(fl.text.causal_lm()), service=service)
    assert listed(batch) == {
        "input_ids": [[1, 2, 3, 4, 5], [6, 7, 8, 9, 0]],
        "labels": [[-100, 2, 3, -100, 5], [-100, 7, -100, 9, -100]],
        "position_ids": [[0, 1, 2, 0, 1], [0, 1, 0, 1, 0]],
        **dict.fromkeys(["cu_seq_lens_q", "cu_seq_lens_k"], [0, 3, 5, 7, 9, 10]),  # noqa: RUF024
        **dict.fromkeys(["max_length_q", "max_length_k"], 3),
        "use_cache": False,
    }
    assert batch["cu_seq_lens_q"].dtype == np.int32 and type(batch["max_length_q"]) is int


def test_shifted_targets_keep_the_documents_own_labels_and_other_fields():
    documents = [
        {**d, "labels": [n if n != 3 else -100 for n in d["tokens"]], "weights": d["tokens"]}
        for d in DOCUMENTS
    ]
    (batch,) = map(listed, run(packed(documents).map(fl.text.causal_lm(shift=True))))
    assert batch["inputs"] == batch["weights"] == [[1, 2, 3, 4, 5], [6, 7, 8, 9, 0]]
    assert batch["targets"] == [[2, -100, -100, 5, -100], [7, -100, 9, -100, -100]]


def test_a_row_that_only_fills_a_step_has_no_loss():
    (batch,) = run(packed(DOCUMENTS[:1], remainder="pad").map(fl.text.causal_lm()))
    assert batch["labels"].tolist() == [[-100, 2, 3, -100, -100], [-100] * 5]
    assert "__valid__" not in batch


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (fl.source(DOCUMENTS[:1]).batch(1), "after pack and batch"),
        (fl.source(DOCUMENTS).pack("tokens", 5), "after pack and batch"),
        (fl.source([{"ids": [1]}]).pack("ids", 5).batch(1), "one of the fields"),
        (packed([{"tokens": [1, 0], "attention_mask": [1, 0]}]), "without padding"),
    ],
)
def test_other_batches_are_refused(data, message):
    with pytest.raises(fl.FeedlineError, match=message):
        run(data.map(fl.text.causal_lm()))

"""`pad_side`, `pad_multiple` and `pad_mask`."""

import numpy as np
import pytest

import feedline as fl
from support import run


def batch_of(samples, **options):
    (batch,) = run(fl.source(samples).batch(len(samples), **options))
    return {name: value.tolist() for name, value in batch.items()}


def test_each_field_has_its_side_and_a_mask_that_ignores_the_values():
    samples = [{"prompt": [0, 1, 2], "answer": [3]}, {"prompt": [], "answer": [4, 0]}]
    options = {"pad_side": {"prompt": "left"}, "pad_multiple": 2, "pad_mask": ["prompt"]}
    assert batch_of(samples, pad={"prompt": 0, "answer": -100}, **options) == {
        "prompt": [[0, 0, 1, 2], [0, 0, 0, 0]],
        "prompt_mask": [[False, True, True, True], [False] * 4],
        "prompt_length": [3, 0],
        "answer": [[3, -100], [4, 0]],
        "answer_length": [1, 2],
    }


def test_lists_within_a_list_have_their_own_lengths():
    samples = [{"pair": [[1, 2, 3], np.array([4])]}, {"pair": [[5], [6, 7]]}]
    batch = batch_of(samples, pad={"pair": 0}, length_axis=-1, pad_side="left", pad_mask=True)
    assert batch["pair"] == [[[1, 2, 3], [0, 0, 4]], [[0, 0, 5], [0, 6, 7]]]
    assert batch["pair_mask"] == (np.array(batch["pair"]) > 0).tolist()


@pytest.mark.parametrize(("axis", "mask_shape"), [(0, (2, 4)), (-1, (2, 3, 4))])
def test_only_the_axis_with_the_length_is_rounded_and_moved(axis, mask_shape):
    arrays = [np.arange(1, 7).reshape(3, 2), np.arange(1, 4).reshape(1, 3)]
    options = {"length_axis": axis, "pad_side": "left", "pad_multiple": 4, "pad_mask": True}
    batch = batch_of([{"x": array} for array in arrays], pad={"x": -1}, **options)
    assert np.shape(batch["x_mask"]) == mask_shape
    for row, array in zip(batch["x"], arrays, strict=True):
        widths = [(0, 3 - side) for side in array.shape]
        widths[axis] = (4 - array.shape[axis], 0)
        assert row == np.pad(array, widths, constant_values=-1).tolist()


def test_a_bucket_counts_the_rounded_lengths():
    data = fl.source([{"tokens": [1] * n} for n in range(1, 30)])
    batches = run(
        data.bucket("tokens", max_total=40, max_size=9, pad={"tokens": 0}, pad_multiple=8)
    )
    assert all(b["tokens"].size <= 40 and b["tokens"].shape[1] % 8 == 0 for b in batches)
    assert sum(len(batch["tokens"]) for batch in batches) == 29


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"pad": None, "pad_side": "left"}, "Pass that too"),
        ({"pad_side": "start"}, "pad_side='start'"),
        ({"pad_side": {"text": "left"}}, "pad_side names"),
        ({"pad_side": {"tokens": "left"}}, "labels from their tokens"),
        ({"pad_multiple": 0}, "pad_multiple=0"),
        ({"pad_mask": "attention_mask"}, "pad_mask names"),
        ({"pad_mask": True}, "tokens_mask, which the samples have"),
    ],
)
def test_mistakes(options, message):
    with pytest.raises(fl.FeedlineError, match=message):
        samples = [{"tokens": [1], "labels": [1], "tokens_mask": 1}]
        batch_of(samples, **{"pad": {"tokens": 0, "labels": -100}} | options)

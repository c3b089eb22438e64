import keras
import numpy as np
import pytest
import torch.distributed as dist
from checks import join_ranks, local, refused, run_checks
from keras_model import ROWS, model_parallel, new_model

import feedline as fl

RANK = join_ranks()
PADDED = ROWS.batch(2, remainder="pad")  # In the last step, rank 0 has one row and rank 1 none.


def check_filler_counts_in_no_result():
    model = new_model(keras.Input((1,)), keras.layers.Rescaling(2), metrics=["mae"])
    scores = model.evaluate(fl.for_keras(local(PADDED), x="x", y="y"), verbose=0)
    assert scores == pytest.approx([np.mean(np.arange(9) ** 2), 4]), scores
    predictions = model.predict(fl.for_keras(local(PADDED), x="x"), verbose=0)
    assert (predictions.ravel() / 2).tolist() == [[0, 1, 4, 5, 8], [2, 3, 6, 7]][RANK]
    model = new_model(keras.Input((1,)), keras.layers.Rescaling(2), weighted_metrics=["mae"])
    history = model.fit(fl.for_keras(local(PADDED), x="x", y="y"), verbose=0).history
    assert history["mae"] == pytest.approx([4])


def check_the_parts_of_a_model_get_the_same_rows():
    data = ROWS.take(8).batch(4)
    with model_parallel((1, 2), ["batch", "model"]):
        model = new_model(keras.Input((1,)))
        predictions = model.predict(fl.for_keras(local(data), x="x"), verbose=0)
        assert predictions.ravel().tolist() == list(range(8))
        with refused("ModelParallel several processes.*rank=0 and world_size=1"):
            model.predict(fl.for_keras(local(data, rank=RANK, world_size=2), x="x"), verbose=0)


run_checks(globals())
dist.destroy_process_group()

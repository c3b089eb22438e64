import os
import warnings
from pathlib import Path
from unittest import mock

import keras
import numpy as np
import pytest
from checks import local, refused, run_checks, take
from keras_model import new_model

import feedline as fl
from support import number_files, number_stream, numbers, run

warnings.filterwarnings("error", message=".*ran out of data")
BACKEND = os.environ["KERAS_BACKEND"]
assert keras.backend.backend() == BACKEND
if BACKEND == "tensorflow":
    import tensorflow as tf

    halves = [tf.config.LogicalDeviceConfiguration()] * 2
    tf.config.set_logical_device_configuration(tf.config.list_physical_devices("CPU")[0], halves)


def pair(sample):
    return np.float32([sample["id"]]), np.float32(sample["id"])


def total(batch):
    return float(batch[1].sum())


class Total(keras.metrics.Metric):
    """The sum of the last batch's targets, which tells that batch from others."""

    def __init__(self):
        super().__init__(name="total")
        self.last = self.add_variable((), "zeros")

    def update_state(self, targets, predictions, sample_weight=None):
        self.last.assign(keras.ops.sum(targets))

    def result(self):
        return self.last.value


def fit(loader, **options):
    """What the model got at each step, and the loader's state after it."""
    totals, states = [], []

    class Noting(keras.callbacks.Callback):
        def on_train_batch_end(self, step, logs):
            totals.append(float(logs["total"]))
            states.append(loader.state_dict())

    model = new_model(metrics=[Total()])
    model.fit(fl.for_keras(loader), verbose=0, callbacks=[Noting()], **options)
    return totals, states


def check_epochs_follow_each_other_and_resume():
    data = numbers(100).shuffle().map(pair).batch(16)
    expected = list(map(total, run(data, epochs=3)))
    with fl.Loader(data, workers=1) as loader, local(data) as validation:
        totals, states = fit(loader, epochs=3, validation_data=fl.for_keras(validation))
    assert (totals, validation.epoch) == (expected, 3)
    resumed = local(data)
    resumed.load_state_dict(states[9])
    assert fit(resumed, epochs=3, initial_epoch=resumed.epoch)[0] == expected[10:]


def check_building_the_model_takes_no_step():
    short = numbers(100).shuffle().map(pair).batch(8).take(1)
    assert fit(local(short), epochs=3)[0] == list(map(total, run(short, epochs=3)))
    endless = numbers(100).shuffle().repeat().map(pair).batch(8)
    totals, _ = fit(local(endless), epochs=2, steps_per_epoch=3)
    assert totals == list(map(total, take(local(endless), 6)))


def check_a_short_first_epoch_does_not_limit_a_stream_with_no_length():
    data = number_stream(number_files(Path(), [19, 21])).shuffle().map(pair).batch(8)
    first, resumed = local(data), local(data)
    take(first, 4)
    resumed.load_state_dict(first.state_dict())
    assert fit(resumed, epochs=3)[0] == list(map(total, run(data, epochs=3)))[4:]


def check_keras_does_not_read_ahead_of_the_state():
    data = numbers(22).shuffle().map(pair).batch(8)
    if BACKEND == "jax":
        with mock.patch("jax.default_backend", return_value="gpu"):
            totals, states = fit(local(data), epochs=2)
    elif BACKEND == "tensorflow":
        with tf.distribute.MirroredStrategy(["CPU:0", "CPU:1"]).scope():
            totals, states = fit(local(data), epochs=2)
    else:
        return
    assert totals == list(map(total, run(data, epochs=2)))
    places = [(state["epoch"], state["samples"]) for state in states]
    assert places == [(0, 8), (0, 16), (1, 0), (1, 8), (1, 16), (2, 0)]


def check_a_fit_that_stops_early_is_followed_by_new_batches():
    data = numbers(40).shuffle().map(pair).batch(8)
    loader, expected = local(data), list(map(total, run(data, epochs=2)))
    next(iter(loader))
    assert [fit(loader, steps_per_epoch=2)[0] for _ in range(2)] == [expected[:2], expected[5:7]]


def check_named_fields_leave_out_padding():
    data = fl.arrays({"x": np.ones((10, 1), "f4"), "y": np.arange(10, dtype="f4")})
    loader = local(data.batch(4, remainder="pad", multiple_of=2))  # The last has no real row.
    model = new_model(metrics=["mae"], steps_per_execution=2)
    scores = model.evaluate(fl.for_keras(loader, x="x", y="y"), verbose=0, return_dict=True)
    predictions = model.predict(fl.for_keras(loader, x="x"), verbose=0)
    assert np.isfinite(scores["loss"])
    assert scores["mae"] == pytest.approx(abs(predictions[:, 0] - np.arange(10)).mean())
    last_rank = local(data.batch(4, remainder="pad"), rank=1, world_size=2)
    assert len(model.predict(fl.for_keras(last_rank, x="x"), verbose=0)) == 4
    with refused(r"fields \['x', 'y', '__valid__'\].*x= and"):
        new_model().predict(fl.for_keras(loader), verbose=0)
    with refused("fit must take the rows that are not __valid__.*weighted_metrics"):
        model.fit(fl.for_keras(last_rank, x="x", y="y"), verbose=0)
    last_rank.set_epoch(0)
    weights = [batch[2] for batch in fl.for_keras(last_rank, x="x", y="y").get_numpy_iterator()]
    assert np.ravel(weights).tolist() == [1] * 4 + [0] * 4


def check_weights_come_from_the_batches_and_are_never_ignored():
    data = numbers(4).map(pair).batch(4)
    for name, value in {"class_weight": {0: 1}, "sample_weight": np.ones(4), "y": [1]}.items():
        with refused(rf"ignore {name}=.*\(inputs, targets, weights\)"):
            new_model().fit(fl.for_keras(local(data)), verbose=0, **{name: value})
    weightless = local(data.map(lambda batch: (*batch, np.zeros(4, "f4"))))
    assert new_model().evaluate(fl.for_keras(weightless), verbose=0) == 0


def check_a_preset_normalises_inside_the_model():
    preset = fl.presets.cifar10(batch_size=2, synthetic="host")
    layers = [keras.Input(preset.image_shape, dtype="uint8"), keras.layers.Lambda(preset.on_device)]
    loader = local(preset.data.take(1))
    images = keras.Sequential(layers).predict(fl.for_keras(loader, x="image"), verbose=0)
    np.testing.assert_allclose(images, preset.on_device(loader.batch_at(0)["image"]), atol=1e-5)


def check_lengths_that_vary_only_later():
    def padded(samples):
        length = 2 + samples[0] // 5
        return {"x": np.ones((1, length, 3), "f4"), "x_length": [length]}

    model = new_model(keras.Input((None, 3)), keras.layers.GlobalAveragePooling1D())
    loader = local(fl.source(range(6)).batch(1, collate=padded))
    assert model.predict(fl.for_keras(loader, x="x"), verbose=0).shape == (6, 1)


def check_predict_builds_a_model_without_taking_a_step():
    loader = local(numbers(6).repeat().map(pair).batch(2))
    assert new_model().predict(fl.for_keras(loader), steps=2, verbose=0).ravel().tolist() == [
        0,
        1,
        2,
        3,
    ]


run_checks(globals())

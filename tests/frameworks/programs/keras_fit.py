import os
import warnings
from pathlib import Path

import keras
import numpy as np
import pytest
from checks import local, refused, run_checks, take

import feedline as fl
from support import number_files, number_stream, numbers, run

warnings.filterwarnings("error", message=".*(starts again|discards|ran out of data)")
assert keras.backend.backend() == os.environ["KERAS_BACKEND"]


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


def new_model(*layers, metrics=None, **options):
    model = keras.Sequential([*layers, keras.layers.Dense(1)])
    model.compile(keras.optimizers.SGD(0.0), "mse", metrics=metrics or [Total()], **options)
    return model


def fit(loader, **options):
    """What the model got at each step, and the loader's state after it."""
    totals, states = [], []

    class Noting(keras.callbacks.Callback):
        def on_train_batch_end(self, step, logs):
            totals.append(float(logs["total"]))
            states.append(loader.state_dict())

    new_model().fit(fl.for_keras(loader), verbose=0, callbacks=[Noting()], **options)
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


def check_a_stream_with_no_length():
    data = number_stream(number_files(Path(), [9, 11])).shuffle().map(pair).batch(8)
    assert fit(local(data), epochs=3)[0] == list(map(total, run(data, epochs=3)))


def check_named_fields_leave_out_padding():
    data = fl.arrays({"x": np.ones((10, 1), "f4"), "y": np.arange(10, dtype="f4")})
    loader = local(data.batch(4, remainder="pad"))
    model = new_model(metrics=["mae"], steps_per_execution=2)
    scores = model.evaluate(fl.for_keras(loader, x="x", y="y"), verbose=0, return_dict=True)
    predictions = model.predict(fl.for_keras(loader, x="x"), verbose=0)
    assert scores["mae"] == pytest.approx(abs(predictions[:, 0] - np.arange(10)).mean())
    with refused(r"fields \['x', 'y', '__valid__'\].*x= and"):
        model.predict(fl.for_keras(loader), verbose=0)
    last_rank = local(data.batch(4, remainder="pad"), rank=1, world_size=2)
    weights = [batch[2] for batch in fl.for_keras(last_rank, x="x", y="y").get_numpy_iterator()]
    assert np.ravel(weights).tolist() == [1] * 4 + [0] * 4


def check_weights_come_from_the_batches_and_are_never_ignored():
    data = numbers(4).map(pair).batch(4)
    for name, value in {"class_weight": {0: 1}, "sample_weight": np.ones(4), "y": [1]}.items():
        with refused(rf"ignore {name}=.*\(inputs, targets, weights\)"):
            new_model().fit(fl.for_keras(local(data)), verbose=0, **{name: value})
    weightless = local(data.map(lambda batch: (*batch, np.zeros(4, "f4"))))
    assert new_model().evaluate(fl.for_keras(weightless), verbose=0)[0] == 0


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


run_checks(globals())

import keras
import numpy as np

import feedline as fl

ROWS = fl.arrays({"x": np.arange(9, dtype="f4")[:, None], "y": np.arange(9, dtype="f4")})


def new_model(*layers, metrics=None, **options):
    model = keras.Sequential([*layers, keras.layers.Dense(1, kernel_initializer="ones")])
    model.compile(keras.optimizers.SGD(0.0), "mse", metrics=metrics, **options)
    return model


def model_parallel(shape, names):
    mesh = keras.distribution.DeviceMesh(shape, names, keras.distribution.list_devices())
    layouts = keras.distribution.LayoutMap(mesh)
    return keras.distribution.ModelParallel(layout_map=layouts, batch_dim_name="batch").scope()

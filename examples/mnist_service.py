"""Train a small Keras model on MNIST from a service, and check every batch against a local run.

python examples/mnist_service.py 'mnist/3.0.1/mnist-train.tfrecord-*' [--local] [--distribute]
"""

import argparse
import contextlib
import itertools
import sys
import time

import numpy as np

import feedline as fl


def scale(sample):
    return {**sample, "image": sample["image"].astype(np.float32) / 255}


def mnist(files):
    return (
        fl.tfrecord(files, fields=["image", "label"])
        .decode_image("image", mode="gray")
        .map(scale)
        .cache()
        .shuffle()
        .batch(128)
    )


def small_model():
    import keras  # Only the trainer needs it: workers get NumPy and Feedline.

    keras.utils.set_random_seed(0)
    model = keras.Sequential(
        [
            keras.Input((28, 28, 1)),
            keras.layers.Flatten(),
            keras.layers.Dense(128, activation="relu"),
            keras.layers.Dense(10, activation="softmax"),
        ]
    )
    model.compile("adam", "sparse_categorical_crossentropy", metrics=["accuracy"])
    return model


def contents(batch):
    return {name: (array.dtype, array.shape, array.tobytes()) for name, array in batch.items()}


def checked(served, local):
    """The service's batches of one epoch. Not `zip`, which would hide a missing or extra one."""
    for step, (batch, expected) in enumerate(itertools.zip_longest(served, local)):
        if batch is None or expected is None:
            sys.exit(f"Step {step}: the service gave too {'few' if expected else 'many'} batches.")
        if contents(batch) != contents(expected):
            sys.exit(f"Step {step}: the service's batch differs from the local one.")
        yield batch


def train_epoch(model, batches):
    """Returns the share of images that the model got right before it learned from them."""
    right = seen = 0
    for batch in batches:
        model.reset_metrics()  # Some versions of Keras would report a running mean.
        _, accuracy = model.train_on_batch(batch["image"], batch["label"])
        right += accuracy * len(batch["label"])
        seen += len(batch["label"])
    return right / seen


def train(data, service, mode, epochs):
    with fl.Loader(data, seed=0, service=service, mode=mode) as served:
        # In parallel_epochs, an epoch has a pass over the data for each of the service's workers.
        passes = served.passes
        print(f"{mode} from {service}: {len(served)} batches an epoch; passes: {passes}")
        same = data.repeat(passes) if mode == "parallel_epochs" else data
        with fl.Loader(same, seed=0) as local:
            model, began = small_model(), time.perf_counter()
            for epoch in range(epochs):
                accuracy = train_epoch(model, checked(served, local))
                seconds = time.perf_counter() - began
                print(f"Epoch {epoch} done at {seconds:.1f} s: training accuracy {accuracy:.1%}")
        print(f"All {epochs * len(served)} batches from the service equal the local run's.")


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("files", help="MNIST as TFDS stores it: TFRecords of image and label")
    where = parser.add_mutually_exclusive_group()
    where.add_argument("--local", action="store_true", help="start a service on this machine")
    where.add_argument(
        "--service", default="localhost:50050", metavar="HOST:PORT", help="default: %(default)s"
    )
    parser.add_argument(
        "--distribute", action="store_true", help="use distributed_epoch, not parallel_epochs"
    )
    parser.add_argument("--epochs", type=int, default=2, help="default: %(default)s")
    args = parser.parse_args()
    if args.epochs < 1:
        parser.error("--epochs must be at least 1")

    mode = "distributed_epoch" if args.distribute else "parallel_epochs"
    try:
        with fl.Service(workers=2) if args.local else contextlib.nullcontext() as local:
            train(mnist(args.files), local.address if local else args.service, mode, args.epochs)
    except fl.FeedlineError as error:
        sys.exit(str(error))


if __name__ == "__main__":
    main()

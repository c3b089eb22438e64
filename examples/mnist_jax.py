"""Train a two-layer network on MNIST in plain JAX, and score it on exactly the test set.

python examples/mnist_jax.py data/mnist --download
"""

import argparse

import jax
import jax.numpy as jnp

import feedline as fl

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("path", help="a folder with MNIST, in any layout")
parser.add_argument("--download", action="store_true", help="fetch it if it is not there")
parser.add_argument("--epochs", type=int, default=5)
parser.add_argument("--batch-size", type=int, default=128)
args = parser.parse_args()

train = fl.presets.mnist(args.path, "train", args.batch_size, download=args.download)
test = fl.presets.mnist(args.path, "test", args.batch_size, download=args.download)


def logits(layers, images):
    (w1, b1), (w2, b2) = layers
    x = train.on_device(images).reshape(len(images), -1)  # The images arrive as uint8.
    return jax.nn.relu(x @ w1 + b1) @ w2 + b2


def cross_entropy(layers, batch):
    scores = jax.nn.log_softmax(logits(layers, batch["image"]))
    return -jnp.take_along_axis(scores, batch["label"][:, None], axis=1).mean()


@jax.jit
def learn(layers, batch):
    loss, gradients = jax.value_and_grad(cross_entropy)(layers, batch)
    return jax.tree.map(lambda value, slope: value - 0.2 * slope, layers, gradients), loss


@jax.jit
def score(layers, batch):
    # The last batch is padded, so every batch has one shape and nothing is compiled twice.
    right = logits(layers, batch["image"]).argmax(1) == batch["label"]
    return jnp.array([(right & batch["__valid__"]).sum(), batch["__valid__"].sum()])


shapes = [(28 * 28, 128), (128, train.num_classes)]
layers = [
    (jax.nn.initializers.he_normal()(key, shape), jnp.zeros(shape[1]))
    for key, shape in zip(jax.random.split(jax.random.key(0)), shapes, strict=True)
]

with fl.Loader(train.data, to="jax") as training, fl.Loader(test.data, to="jax") as testing:
    for epoch in range(args.epochs):
        total = 0
        for batch in training:
            layers, loss = learn(layers, batch)
            total += loss
        right, seen = sum(score(layers, batch) for batch in testing)
        print(f"Epoch {epoch}: loss {total / len(training):.3f}, {right} of {seen} right")

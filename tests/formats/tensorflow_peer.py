"""A program: TensorFlow writes files into a folder, and says what it reads in those there."""

import pickle
import random
import sys
from pathlib import Path

import tensorflow as tf
from google.protobuf.message import DecodeError

KINDS = ("bytes_list", "float_list", "int64_list")


def random_feature(rng, kind):
    count = rng.choice([0, 1, 1, 2, 7, 300])
    feature = tf.train.Feature()
    if kind == "bytes_list":
        values = [rng.randbytes(rng.choice([0, 3, 200])) for _ in range(count % 10)]
    elif kind == "float_list":
        values = [rng.choice([rng.gauss(0, 1e3), float("inf"), -0.0]) for _ in range(count)]
    else:
        limit = 2 ** rng.choice([6, 14, 35, 63])
        low = rng.choice([0, -limit])
        values = [rng.choice([low, limit - 1, rng.randrange(low, limit)]) for _ in range(count)]
    if kind:
        getattr(feature, kind).SetInParent()
        getattr(feature, kind).value.extend(values)
    return feature


def random_example(rng):
    example = tf.train.SequenceExample()
    for name in rng.sample(["a", "image/encoded", "é", "k" * 200, ""], rng.randrange(6)):
        example.context.feature[name].CopyFrom(random_feature(rng, rng.choice([*KINDS, None])))
    for name in rng.sample(["s", "t"], rng.choice([0, 0, 1, 2])):
        kind = rng.choice(KINDS)
        steps = [random_feature(rng, kind) for _ in range(rng.randrange(4))]
        example.feature_lists.feature_list[name].feature.extend(steps)
    return example.SerializeToString()


def values(feature):
    kind = feature.WhichOneof("kind")
    return kind and (kind, list(getattr(feature, kind).value))


def contents(record):
    try:
        example = tf.train.SequenceExample.FromString(record)
    except DecodeError:
        return None
    found = {name: values(feature) for name, feature in example.context.feature.items()}
    for name, steps in example.feature_lists.feature_list.items():
        found[name] = [values(step) for step in steps.feature]
    return found


def main(folder):
    rng = random.Random(0)
    examples = [random_example(rng) for _ in range(150)]
    # Messages that lie end to end are merged.
    examples += [a + b for a, b in zip(examples[:30], examples[30:60], strict=True)]
    for compression in ("", "GZIP", "ZLIB"):
        with tf.io.TFRecordWriter(f"{folder}/written{compression}", compression) as writer:
            for example in examples:
                writer.write(example)
        tf.io.TFRecordWriter(f"{folder}/empty{compression}", compression).close()
    read = {
        path.stem: [contents(r) for r in tf.data.TFRecordDataset(str(path)).as_numpy_iterator()]
        for path in [folder / "written", *folder.glob("*.tfrecord")]
    }
    for path in folder.glob("*.txt"):
        read[path.stem] = list(tf.data.TextLineDataset(str(path)).as_numpy_iterator())
    (folder / "read.pickle").write_bytes(pickle.dumps(read))


if __name__ == "__main__":
    main(Path(sys.argv[1]))

"""Writes labelled images in each layout. Shapes are (count, height, width, channels)."""

import gzip
import io
import pickle
import struct

import numpy as np
from PIL import Image

from formats.wire import example, framed, ints, strings
from support import run, write_tar


def put(path, data):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(data)
    return path


def real_rows(preset, **options):
    """The images and labels of an epoch, less its padding."""
    batches = run(preset.data, **options)
    valid = np.concatenate([b.get("__valid__", np.ones(len(b["label"]), bool)) for b in batches])
    return tuple(np.concatenate([b[name] for b in batches])[valid] for name in ("image", "label"))


def pairs(images, labels):
    """For comparing without regard to order."""
    return sorted(zip(labels.tolist(), (image.tobytes() for image in images), strict=True))


def png(image):
    Image.fromarray(image.squeeze()).save(file := io.BytesIO(), "png")
    return file.getvalue()


def idx(array):
    return struct.pack(f">2xBB{array.ndim}I", 8, array.ndim, *array.shape) + bytes(
        array.astype(np.uint8)
    )


def write_idx(folder, start, images, labels, pack=bytes, end=""):
    put(folder / f"{start}-images-idx3-ubyte{end}", pack(idx(images[..., 0])))
    put(folder / f"{start}-labels-idx1-ubyte{end}", pack(idx(labels)))


def write_records(path, files, labels, names=("image", "label")):
    examples = (
        example(**{names[0]: strings(file), names[1]: ints(int(label))})
        for file, label in zip(files, labels, strict=True)
    )
    return put(path, framed(*examples))


def write_classic(path, files, labels):
    return write_records(path, files, labels, ("image/encoded", "image/class/label"))


def write_shard(path, files, labels, suffix="png"):
    path.parent.mkdir(parents=True, exist_ok=True)
    members = {}
    for number, (file, label) in enumerate(zip(files, labels, strict=True)):
        members |= {f"{number}.{suffix}": file, f"{number}.cls": b"%d" % label}
    return write_tar(path, members)


def write_folders(folder, files, classes, suffix="png"):
    for number, (file, name) in enumerate(zip(files, classes, strict=True)):
        put(folder / str(name) / f"{number:03}.{suffix}", file)


def planes(images):
    return images.transpose(0, 3, 1, 2).reshape(len(images), -1)


def binary_batch(images, labels):
    return np.column_stack([labels.astype(np.uint8), planes(images)]).tobytes()


def python_batch(images, labels):
    """Opcode for opcode as Python 2 pickles a dict with an array, but for the memo."""

    def text(data):
        return b"T" + struct.pack("<i", len(data)) + data

    dtype = b"cnumpy\ndtype\n" + text(b"u1") + b"K\0K\1\x87R"
    dtype += b"(K\3" + text(b"|") + b"NNNJ\xff\xff\xff\xffJ\xff\xff\xff\xffK\0tb"
    array = (
        b"cnumpy.core.multiarray\n_reconstruct\ncnumpy\nndarray\nK\0\x85" + text(b"b") + b"\x87R"
    )
    array += b"(K\1" + struct.pack("<cHcH", b"M", len(images), b"M", 3072) + b"\x86" + dtype
    array += b"\x89" + text(planes(images).tobytes()) + b"tb"
    listed = b"](" + b"".join(b"K%c" % label for label in labels) + b"e"
    return b"\x80\2}(" + text(b"data") + array + text(b"labels") + listed + b"u."


def repickled(protocol):
    return lambda images, labels: pickle.dumps(
        {"data": planes(images), "labels": labels.tolist()}, protocol
    )


def cifar_files(splits, batch, suffix=""):
    """By name, and out of order, as in the real archives."""
    images, labels = (np.array_split(array, 5) for array in splits["train"])
    files = {f"data_batch_{n + 1}{suffix}": batch(images[n], labels[n]) for n in (3, 2, 1, 4, 0)}
    return {**files, f"test_batch{suffix}": batch(*splits["test"]), "readme.html": b"<meta>"}


def write_archive(path, files, folder):
    path.parent.mkdir(parents=True, exist_ok=True)
    write_tar(path, {f"{folder}/{name}": data for name, data in files.items()})
    return put(path, gzip.compress(path.read_bytes(), 1))

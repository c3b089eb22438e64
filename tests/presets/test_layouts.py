"""Each layout gives the same samples, and no split gets another's."""

import dataclasses
import gzip
import os
import pickle
import shutil

import numpy as np
import pytest

import feedline as fl
from presets import building as b
from presets.building import pairs, put, real_rows
from support import frozen, run

mnist, cifar10, imagenet = fl.presets.mnist, fl.presets.cifar10, fl.presets.imagenet
plain_cifar = dataclasses.replace(cifar10, train_ops=())
CLASSES = "airplane automobile bird cat deer dog frog horse ship truck".split()  # noqa: SIM905


def refused(preset, *words):
    with pytest.raises(fl.FeedlineError) as caught:
        run(preset.data)
    assert all(str(word) in str(caught.value) for word in words), caught.value


@pytest.mark.parametrize(("folder", "world_size"), [("mnist", 1), ("mnist", 8), ("tfds", 3)])
def test_mnists_test_set_is_whole_on_any_ranks(folder, world_size, shared_data, digits):
    preset = mnist(shared_data / folder, "test", batch_size=96)
    ranks = [run(preset.data, rank=rank, world_size=world_size) for rank in range(world_size)]
    assert {len(batches) for batches in ranks} == {-(-10_000 // (96 * world_size))}
    batches = [batch for step in zip(*ranks, strict=True) for batch in step]
    assert {(batch["image"].shape, batch["label"].dtype.name) for batch in batches} == {
        ((96, 28, 28, 1), "int64")
    }
    images, labels = (
        np.concatenate([batch[name][batch["__valid__"]] for batch in batches])
        for name in ("image", "label")
    )
    assert (len(images), preset.size, images.sum()) == (10_000, 10_000, 264_923_200)
    assert pairs(images, labels) == pairs(*digits)
    first = [7, 2, 1, 0, 4] if folder == "mnist" else [2, 0, 4, 8, 7]
    assert labels[:5].tolist() == first


def test_the_real_cifar_files(shared_data):
    for split, total, first in (("test", 47_995_866, 7), ("train", 47_799_386, 7)):
        images, labels = real_rows(plain_cifar(shared_data / "cifar10", split, 32, shuffle=False))
        assert (images.shape, images.sum(), labels[0]) == ((128, 32, 32, 3), total, first)


def _idx(folder, **options):
    def write(root, splits):
        b.write_idx(root / folder, "train", *splits["train"], **options)
        b.write_idx(root / folder, "t10k", *splits["test"], **options)

    return write


def _torchvision(root, splits):
    _idx("MNIST/raw")(root, splits)
    _idx("MNIST/raw", pack=gzip.compress, end=".gz")(root, splits)
    others = {split: (255 - images, labels) for split, (images, labels) in splits.items()}
    _idx("FashionMNIST/raw")(root, others)


def _kaggle(root, splits):
    _idx("")(root, splits)
    for path in root.iterdir():
        path.rename(str(path).replace("-idx", ".idx"))


def _keras(root, splits):
    arrays = {f"x_{split}": images[..., 0] for split, (images, _) in splits.items()}
    np.savez(root / "mnist.npz", **arrays, **{f"y_{s}": v[1] for s, v in splits.items()})
    np.savez(root / "boston_housing.npz", x=np.zeros(3))


def _each(write, name):
    def write_splits(root, splits):
        for split, (images, labels) in splits.items():
            write(root / name.format(split), list(map(b.png, images)), labels)

    return write_splits


def _tfds(root, splits):
    swapped = {"train": splits["test"], "test": splits["train"]}
    for name, version, data in (
        ("mnist", "3.0.10", splits),
        ("mnist", "3.0.9", swapped),
        ("fashion_mnist", "4.0.0", swapped),
    ):
        _each(b.write_records, f"{name}/{version}/{name}-{{}}.tfrecord-00000-of-00001")(root, data)


MNIST_LAYOUTS = {
    "idx": _idx(""),
    "gzipped": _idx("", pack=gzip.compress, end=".gz"),
    "unpacked by a browser": _idx("", end=".gz"),
    "torchvision": _torchvision,
    "kaggle": _kaggle,
    "keras": _keras,
    "tfds": _tfds,
    "slim, from 0": _each(b.write_classic, "mnist_{}.tfrecord"),
    "shards": _each(b.write_shard, "mnist-{}-000.tar"),
    "shards in folders": _each(b.write_shard, "{}/0.tar"),
    "class folders": _each(b.write_folders, "mnist_png/{}ing"),
}


@pytest.mark.parametrize("layout", MNIST_LAYOUTS)
def test_mnist_in_each_layout(layout, digits, tmp_path):
    images, labels = digits
    splits = {"train": (images[:30], labels[:30]), "test": (images[30:45], labels[30:45])}
    MNIST_LAYOUTS[layout](tmp_path, splits)
    for split, expected in splits.items():
        assert pairs(*real_rows(mnist(tmp_path, split, 10))) == pairs(*expected)


def _batches(batch, suffix, folder):
    def write(root, splits):
        for name, data in b.cifar_files(splits, batch, suffix).items():
            put(root / folder / name, data)

    return write


def _archive(batch, suffix, name):
    return lambda root, splits: b.write_archive(
        root / name, b.cifar_files(splits, batch, suffix), "cifar-10-batches"
    )


CIFAR_LAYOUTS = {
    "binary": _batches(b.binary_batch, ".bin", "cifar-10-batches-bin"),
    "python": _batches(b.python_batch, "", "cifar-10-batches-py"),
    **{f"protocol {n}": _batches(b.repickled(n), "", "") for n in (2, 4, 5)},
    "binary archive": _archive(b.binary_batch, ".bin", "cifar-10-binary.tar.gz"),
    "python archive": _archive(b.python_batch, "", "cifar-10-python.tar.gz"),
}


@pytest.mark.parametrize("layout", CIFAR_LAYOUTS)
def test_cifar_in_each_layout(layout, cifar, tmp_path):
    CIFAR_LAYOUTS[layout](tmp_path, cifar)
    put(tmp_path / "cifar-100-python" / "test_batch", b"another data set")
    for split, expected in cifar.items():
        assert frozen(real_rows(plain_cifar(tmp_path, split, 32, shuffle=False))) == frozen(
            expected
        )


@pytest.mark.filterwarnings("ignore")
def test_the_python_batches_are_what_numpy_reads(cifar):
    fields = pickle.loads(b.python_batch(*cifar["test"]), encoding="latin1")
    assert np.array_equal(fields["data"], b.planes(cifar["test"][0]))


def test_a_state_moves_between_cifars_layouts(cifar, tmp_path):
    CIFAR_LAYOUTS["binary"](tmp_path / "a", cifar)
    CIFAR_LAYOUTS["python archive"](tmp_path / "b", cifar)
    with fl.Loader(cifar10(tmp_path / "a", "train", 32).data, workers=0) as loader:
        batches = iter(loader)
        _, state, rest = next(batches), loader.state_dict(), list(batches)
    archive = tmp_path / "b" / "cifar-10-python.tar.gz"
    with fl.Loader(cifar10(archive, "train", 32).data, workers=0) as loader:
        loader.load_state_dict(state)
        assert frozen(list(loader)) == frozen(rest)


def test_named_classes_keep_their_labels_when_some_are_missing(cifar, tmp_path):
    images, labels = (array[:6] for array in cifar["test"])
    b.write_folders(tmp_path / "test", map(b.png, images), [CLASSES[n] for n in labels])
    assert pairs(*real_rows(cifar10(tmp_path, "test"))) == pairs(images, labels)


@pytest.fixture(scope="module")
def photos(photographs):
    """Files, labels and synsets. The labels reach both ends of ImageNet's."""
    chosen = photographs[:6]
    return (
        [p.read_bytes() for p in chosen],
        [0, 4, 8, 12, 500, 999],
        [p.parent.name for p in chosen],
    )


IMAGENET_LAYOUTS = {
    "classic": lambda root, split, files, labels: b.write_classic(
        root / f"{split}-00000-of-00001", files, [label + 1 for label in labels]
    ),
    "tfds": lambda root, split, *data: b.write_records(
        root / f"imagenet2012/5.1.0/imagenet2012-{split}.tfrecord-00000-of-00001", *data
    ),
    "shards": lambda root, split, *data: b.write_shard(
        root / f"imagenet1k-{split}-0000.tar", *data, "JPEG"
    ),
    "numbered folders": lambda root, split, *data: b.write_folders(
        root / "ILSVRC/Data/CLS-LOC" / split[:5], *data, "JPEG"
    ),
}


@pytest.mark.parametrize("layout", IMAGENET_LAYOUTS)
def test_imagenet_in_each_layout(layout, photos, tmp_path):
    files, labels, _ = photos
    IMAGENET_LAYOUTS[layout](tmp_path, "train", files[:2], labels[:2])
    IMAGENET_LAYOUTS[layout](tmp_path, "validation", files[::5], labels[::5])
    put(tmp_path / "ILSVRC2012_img_val.tar", b"as torchvision leaves it")
    put(tmp_path / "test" / "ILSVRC2012_test_00000001.JPEG", files[0])
    expected = real_rows(imagenet(fl.arrays({"image": files[::5], "label": [0, 999]}), "val", 2))
    for split in ("validation", "val", "test"):
        assert frozen(real_rows(imagenet(tmp_path, split, 2))) == frozen(expected)
    assert sorted(real_rows(imagenet(tmp_path, "train", 2))[1]) == [0, 4]


def test_the_real_photographs_in_folders_and_shards(shared_data, shards, tmp_path):
    refused(imagenet(shared_data / "imagenet", "validation"), "No name in", "pass a Dataset")
    (tmp_path / "val").symlink_to(shared_data / "imagenet" / "images")
    preset = imagenet(tmp_path, "validation", 100)
    images, labels = real_rows(preset)
    assert (preset.size, images.shape) == (250, (250, 224, 224, 3))
    assert labels.tolist() == list(range(0, 1000, 4))
    assert sorted(real_rows(imagenet(shards, "train", 50))[1]) == list(range(0, 1000, 4))
    refused(imagenet(shards, "validation"), "no split 'validation'", "only 'train'")


def test_a_class_may_be_called_after_a_split(photos, tmp_path):
    names = ["bullet_train", "test_tube", "wok"]
    b.write_folders(tmp_path / "val", photos[0][:3], names, "jpg")
    for path in (tmp_path, tmp_path / "val"):
        three = dataclasses.replace(imagenet, num_classes=3)
        assert real_rows(three(path, "val", 3))[1].tolist() == [0, 1, 2]


def write_classes(folder, names):
    """Each class has an image, whose level is its first letter."""
    dots = [np.full((2, 2, 3), ord(name.lower()[0]), np.uint8) for name in names]
    b.write_folders(folder, map(b.png, dots), names)


def labels_by_letter(path, split):
    images, labels = real_rows(fl.presets.Recipe("toy", (2, 2, 3), 3)(path, split, 1))
    return dict(zip(map(chr, images[:, 0, 0, 0]), labels.tolist(), strict=True))


@pytest.mark.parametrize(
    ("train", "val", "message"),
    [
        ("abc", "ac", "'c' would be label 1 in .*val, and 'c' label 2 in .*train"),
        ("abc", "abd", "'d' would be label 2 in .*val, and 'c' label 2 in .*train"),
        ("123", "12", "'1' would be label 1 in .*val, and '1' label 0 in .*train"),
        ("aBC", "abc", "'a' would be label 0 in .*val, and 'a' label 2 in .*train"),
    ],
)
def test_splits_that_would_number_their_classes_differently(train, val, message, tmp_path):
    write_classes(tmp_path / "train", train)
    write_classes(tmp_path / "val", val)
    for path in (tmp_path, tmp_path / "val"):
        with pytest.raises(fl.FeedlineError, match=message):
            labels_by_letter(path, "val")
    if set(val) < set(train):
        expected = labels_by_letter(tmp_path, "train")
        assert expected == {name: label for label, name in enumerate(train)}
        (tmp_path / "val" / (set(train) - set(val)).pop()).mkdir()
        assert labels_by_letter(tmp_path, "val") == {name: expected[name] for name in val}


@pytest.mark.parametrize("splits", ["train", "train val"])
def test_an_empty_class_that_a_bucket_loses_shifts_no_label(splits, publish, tmp_path):
    for split in splits.split():
        write_classes(tmp_path / split, "ac")
        (tmp_path / split / "b").mkdir()
    assert labels_by_letter(tmp_path, "train") == {"a": 0, "c": 2}
    with pytest.raises(fl.FeedlineError, match=r"2 class folders.*classes=\["):
        labels_by_letter(publish("s3", tmp_path), "train")


def test_splits_whose_folders_differ_but_agree(tmp_path):
    write_classes(tmp_path / "train", ["bus", "car", "train"])
    write_classes(tmp_path / "val", ["Bus", "Car"])
    write_classes(tmp_path / "test", "12")
    assert labels_by_letter(tmp_path / "train", "train") == {"b": 0, "c": 1, "t": 2}
    assert labels_by_letter(tmp_path, "val") == {"b": 0, "c": 1}
    with pytest.raises(fl.FeedlineError, match="which label '1' and the others have"):
        labels_by_letter(tmp_path, "test")


def test_the_folder_above_may_name_the_split(tmp_path):
    for folder in ("a/val/images", "b/test/toy", "b/train/toy", "c/dev/toy"):
        write_classes(tmp_path / folder, "abc")
    for folder, split in {
        "a/val/images": "val",
        "b/train/toy": "train",
        "c/dev/toy": "train",
    }.items():
        assert len(labels_by_letter(tmp_path / folder, split)) == 3
    for folder, split in {
        "a/val/images": "train",
        "b/test/toy": "train",
        "b/train/toy": "val",
    }.items():
        with pytest.raises(fl.FeedlineError, match="By its name"):
            labels_by_letter(tmp_path / folder, split)


def test_shards_that_name_no_split_are_evaluated_only_if_named(tmp_path):
    shards = [b.write_shard(tmp_path / f"{number}.tar", [b""], [0]) for number in range(2)]
    for path in (tmp_path, tmp_path / "*.tar"):
        refused(imagenet(path, "val"), "No name in", "one by one")
    assert imagenet(shards, "val").size == imagenet(tmp_path, "train").size == 2


def test_a_preset_reads_no_shard_twice_and_passes_no_dead_link(tmp_path):
    shard = b.write_shard(tmp_path / "val-0.tar", [b""], [0])
    b.write_shard(tmp_path / "train-0.tar", [b""], [0])
    put(tmp_path / "val-0.tar.gz", gzip.compress(shard.read_bytes()))
    for path in (tmp_path, tmp_path / "*"):
        refused(imagenet(path, "val"), "come twice")
        assert imagenet(path, "train").size == 1
    (tmp_path / "5.1.0").symlink_to("unmounted")
    for path in (tmp_path, tmp_path / "*"):
        refused(imagenet(path, "train"), "link to nothing")


def test_another_data_sets_files_are_never_taken_in_silence(digits, tmp_path):
    images, labels = (array[:4] for array in digits)
    _torchvision(tmp_path, {"train": (images, labels), "test": (images, labels)})
    refused(mnist(f"{tmp_path}/*/raw/*"), "FashionMNIST/raw", "/MNIST/raw", "folder of one")
    b.write_idx(folder := tmp_path / "both", "t10k", images, labels)
    other = b.write_records(folder / "fashion_mnist-train.tfrecord", map(b.png, images), labels)
    refused(mnist(folder), "no split 'train'", other, "a glob")
    assert mnist(folder / "fashion*").size == 4


@pytest.mark.parametrize("word", ["blurred", "v2"])
def test_two_editions_of_a_split_are_not_joined(word, tmp_path):
    for name in ("val-0", "val-1b9c", "val-fade", "val-n02"):
        b.write_shard(tmp_path / f"{name}.tar", [b""], [0])
    assert imagenet(tmp_path, "val").size == 4
    other = b.write_shard(tmp_path / f"val-{word}-0.tar", [b""], [0])
    refused(imagenet(tmp_path, "val"), other, "a glob")


@pytest.mark.parametrize("scheme", ["s3", "http"])
def test_remote_files(scheme, publish, digits, tmp_path):
    splits = {"train": [array[:20] for array in digits], "test": [array[20:30] for array in digits]}
    named = {"gzipped": "t10k-{images-idx3,labels-idx1}-ubyte.gz", "shards": "mnist-test-000.tar"}
    for layout in (*named, "class folders") if scheme == "s3" else named:
        MNIST_LAYOUTS[layout](folder := tmp_path / layout.split()[0], splits)
        url = publish(scheme, folder) + (f"/{named[layout]}" if scheme == "http" else "")
        assert pairs(*real_rows(mnist(url, "test"))) == pairs(*splits["test"])


def test_the_trainer_looks_at_no_file(shared_data, start, service):
    script = f"""
import sys, feedline as fl
seen = []
sys.addaudithook(lambda event, what: "data/mnist" in str(what[:1]) and seen.append(event))
preset = fl.presets.mnist({str(shared_data / "mnist")!r}, "test", 5000, preprocess="host")
with fl.Loader(preset.data, service={service!r}) as loader:
    print([batch["image"].dtype.name for batch in loader], seen)
print(preset.size, bool(seen), {{"torch", "jax", "tensorflow"}} & set(sys.modules))
"""
    assert start("-c", script).communicate()[0] == "['float32', 'float32'] []\n10000 True set()\n"


def test_a_wrong_folder_says_what_it_holds(shared_data, tmp_path):
    refused(mnist(tmp_path / "absent"), tmp_path / "absent", "does not exist", "download=True")
    refused(mnist(tmp_path), "it is empty", "idx files", "download=True")
    refused(cifar10(shared_data / "mnist"), "t10k-images-idx3-ubyte.gz", "CIFAR's archives")
    refused(imagenet(shared_data / "text"), "lorem.txt", "class folders")
    refused(mnist(shared_data / "cifar10"), "32 high and 32 wide", "28 by 28")
    refused(cifar10(shared_data / "tfds/mnist/3.0.1", "test"), "28 high", "32 by 32")
    refused(cifar10(shared_data / "imagenet/images"), "250 class folders", "10 classes")
    refused(mnist(shared_data / "tfrecord/example.tfrecord"), "x_float", "fl.tfrecord")


def test_a_split_that_is_absent_is_never_replaced(shared_data, photos, tmp_path):
    for folder in ("mnist", "tfds"):
        refused(mnist(shared_data / folder, "train"), "no split 'train'", "only 'test'")
    files, labels, synsets = photos
    b.write_folders(tmp_path / "train", files, synsets, "JPEG")
    b.write_shard(tmp_path / "extra-000.tar", files, labels, "jpg")
    b.write_shard(tmp_path / "train_val-000.tar", files, labels, "jpg")
    b.write_shard(tmp_path / "other" / "imagenet-train-0.tar", files, labels, "jpg")
    b.write_shard(tmp_path / "other" / "places-val-0.tar", files, labels, "jpg")
    for path in (tmp_path, tmp_path / "other"):
        refused(imagenet(path, "validation"), "no split 'validation'", "only 'train'")
    refused(imagenet(tmp_path / "train", "validation"), "holds the split 'train'", "folder above")
    put(tmp_path / "val" / "ILSVRC2012_val_00000001.JPEG", files[0])
    refused(imagenet(tmp_path, "validation"), "not sorted by class", "SPLIT/CLASS/NAME.jpg")


def test_two_candidates_and_missing_shards_are_named(photos, tmp_path):
    files, labels, _ = photos
    first = b.write_records(tmp_path / "train-00000-of-00004", files, labels)
    refused(imagenet(tmp_path), "only 1 of the 4 shards", "one by one")
    assert imagenet(first).size == 6
    second = b.write_records(tmp_path / "train-00000-of-00001", files[:2], labels[:2])
    refused(imagenet(tmp_path), first, second, "a glob")
    assert imagenet(f"{tmp_path}/*-of-00001").size == 2


def test_labels_that_count_from_elsewhere_are_refused(photos, tmp_path):
    files, labels, _ = photos
    b.write_classic(tmp_path / "validation-00000-of-00001", files, labels)
    refused(imagenet(tmp_path, "validation", 6), "record 0", "label is -1", "0 to 999")
    b.write_shard(tmp_path / "train-0.tar", files, [label + 1 for label in labels], "jpg")
    refused(imagenet(tmp_path, "train", 6), "train-0.tar", "label is 1000")


@pytest.mark.parametrize(
    ("damage", "words"),
    [
        (lambda data: data[:-5], "is cut short"),
        (lambda data: data + b"\0", "its header describes"),
        (lambda data: b"<!DOCTYPE html>", "web page"),
        (lambda data: gzip.compress(data)[:-20], "is cut short"),
        (lambda data: b.idx(np.zeros((4, 28, 28))), "one integer for each"),
        (None, "no file of images"),
    ],
)
def test_damaged_idx_files(damage, words, digits, tmp_path):
    b.write_idx(tmp_path, "t10k", digits[0][:5], digits[1][:5])
    path = tmp_path / "t10k-images-idx3-ubyte"
    put(path, damage(path.read_bytes())) if damage else path.unlink()
    refused(mnist(tmp_path, "test"), tmp_path, words)


def test_damaged_cifar_files(cifar, tmp_path):
    CIFAR_LAYOUTS["binary"](tmp_path, cifar)
    folder = tmp_path / "cifar-10-batches-bin"
    (folder / "data_batch_4.bin").unlink()
    refused(cifar10(tmp_path), "no data_batch_4")
    put(folder / "test_batch.bin", bytes(4000))
    refused(cifar10(tmp_path, "test"), "test_batch.bin", "rows of 3,073")
    shutil.rmtree(folder)
    archive = CIFAR_LAYOUTS["python archive"](tmp_path, cifar)
    put(archive, archive.read_bytes()[:-4])
    refused(cifar10(tmp_path), archive, "cut short")
    put(tmp_path / "test_batch", b.python_batch(*cifar["test"])[:-300])
    refused(cifar10(tmp_path, "test"), "not a Python batch")


def test_a_pickle_runs_nothing(tmp_path):
    class Maker:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "made"),)

    put(tmp_path / "test_batch", pickle.dumps({"data": Maker(), "labels": [0]}))
    refused(cifar10(tmp_path, "test"), "mkdir", "will not run")
    put(tmp_path / "test_batch", pickle.dumps({"data": np.array([None]), "labels": [0]}))
    refused(cifar10(tmp_path, "test"), "not a Python batch")
    np.savez(tmp_path / "mnist.npz", x_test=np.array([Maker()]), y_test=[0])
    refused(mnist(tmp_path, "test"), "cannot be read as an .npz file")
    assert not (tmp_path / "made").exists()

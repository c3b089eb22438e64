"""The recipes and their options."""

import dataclasses
import itertools
import pickle
import sys

import numpy as np
import pytest
from PIL import Image

import feedline as fl
from presets import building as b
from presets.building import real_rows
from support import counter, frozen, run

mnist, cifar10, imagenet = fl.presets.mnist, fl.presets.cifar10, fl.presets.imagenet


def counted(count):
    """Each image's pixels are its number."""
    images = np.arange(count, dtype=np.uint8).repeat(28 * 28).reshape(count, 28, 28, 1)
    return fl.arrays({"image": images, "label": np.arange(count) % 10})


def numbers(batches):
    return [number for batch in batches for number in batch["image"][:, 0, 0, 0].tolist()]


def test_imagenets_evaluation_is_torchvisions(photographs):
    from torchvision import transforms as t

    paths = photographs[::10]
    samples = fl.source([(path.read_bytes(), 0) for path in paths])
    preset = imagenet(samples, "validation", len(paths))
    ours = preset.on_device(real_rows(preset)[0])
    normalise = t.Normalize((0.485, 0.456, 0.406), (0.229, 0.224, 0.225))
    reference = t.Compose([t.Resize(256), t.CenterCrop(224), t.ToTensor(), normalise])
    theirs = np.stack([reference(Image.open(path).convert("RGB")) for path in paths])
    levels = np.abs(ours - theirs.transpose(0, 2, 3, 1)) * 255 * np.array(normalise.std)
    assert levels.max() < 2.01
    assert levels.mean() < 0.05


def test_imagenets_crops_are_drawn_as_torchvisions():
    import torch
    from torchvision.transforms import v2

    # Red is the column and green the row, so a crop's corners say where it was.
    rows, columns = np.indices((180, 240), np.uint8)
    image, count = np.dstack([columns, rows, rows]), 600
    crops = real_rows(imagenet(fl.source([(image, 0)] * count), "train", 100))[0]
    torch.manual_seed(0)
    reference = v2.Compose([v2.RandomResizedCrop(224), v2.RandomHorizontalFlip()])
    theirs = (np.array(reference(Image.fromarray(image))) for _ in range(count))

    def boxes(images):
        corners = np.array([[*each[0, 0, :2], *each[-1, -1, :2]] for each in images], int)
        return np.column_stack([corners, corners[:, 2:] - corners[:, :2]])

    for first, second in zip(boxes(crops).T, boxes(theirs).T, strict=True):
        # Kolmogorov and Smirnov's distance, which chance exceeds once in a thousand times.
        below = [(side[:, None] <= np.arange(-240, 240)).mean(0) for side in (first, second)]
        assert np.abs(below[0] - below[1]).max() < 1.95 * (2 / count) ** 0.5


def test_cifars_crops_are_torchvisions_padded_windows(cifar):
    from torchvision.transforms import functional as f

    image = cifar["train"][0][0]
    padded = f.pad(Image.fromarray(image), 4)
    crops = [f.crop(padded, top, left, 32, 32) for top in range(9) for left in range(9)]
    possible = {each.tobytes() for crop in crops for each in (crop, f.hflip(crop))}
    drawn = real_rows(cifar10(fl.source([(image, 0)] * 2000), "train", 500))[0]
    assert {each.tobytes() for each in drawn} == possible


def test_training_shuffles_and_drops_and_evaluation_pads():
    first, second = np.split(np.array(numbers(run(mnist(counted(50), "train", 8).data, 2))), 2)
    assert len(set(first)) == len(first) == 48
    assert first.tolist() != second.tolist()
    batches = run(mnist(counted(50), "test", 8).data)
    assert numbers(batches) == [*range(50), *range(6)]
    assert batches[-1]["__valid__"].tolist() == [True] * 2 + [False] * 6


def test_shuffle_and_repeat_override_the_split():
    assert numbers(run(mnist(counted(20), "train", 8, shuffle=False).data)) == list(range(16))
    twice = numbers(run(mnist(counted(24), "test", 8, shuffle=True, repeat=2).data))
    assert sorted(twice[:24]) == sorted(twice[24:]) == list(range(24)) != twice[:24] != twice[24:]
    with fl.Loader(mnist(counted(20), "test", 8, repeat=True).data, workers=0) as loader:
        valid = [batch["__valid__"].sum() for batch in itertools.islice(loader, 7)]
    assert valid == [8, 8, 4, 8, 8, 4, 8]


@pytest.mark.parametrize(
    ("split", "options", "reads"),
    [
        ("test", {}, 1),
        ("test", {"shuffle": True}, 1),
        ("test", {"cache": False}, 4),
        ("test", {"cache": "kept"}, 0.5),
        ("train", {}, 4),
        ("train", {"cache": True}, 1),
    ],
)
def test_what_is_cached(split, options, reads, cifar, tmp_path):
    noting, seen = counter(tmp_path / "seen")  # A named cache would notice a list that grows.
    samples = fl.arrays(cifar[split]).take(16).map(lambda pair: noting({"id": 0}) and pair)
    for _ in range(2):
        batches = run(cifar10(samples, split, 16, **options).data, epochs=4)
    assert len(seen()) == 2 * 16 * reads
    different = {tuple(sorted(image.tobytes() for image in each["image"])) for each in batches}
    assert len(different) == (4 if split == "train" else 1)


@pytest.mark.parametrize(
    "sizes",
    [
        {"batch_size": 4, "accumulate": 3},
        {"global_size": 24, "accumulate": 3},
        {"batch_size": 4, "global_size": 24, "world_size": 2},
        {"batch_size": 4, "global_size": 24},
    ],
)
def test_any_two_sizes_give_the_third(sizes, monkeypatch):
    if "world_size" not in sizes:
        monkeypatch.setenv("RANK", "0")
        monkeypatch.setenv("WORLD_SIZE", "2")
    for split, steps in (("train", 6), ("test", 9)):
        preset = mnist(counted(60), split, **sizes)
        batches = run(preset.data, rank=1, world_size=2)
        assert (preset.accumulate, len(batches), len(batches[-1]["label"])) == (3, steps, 4)


def test_evaluation_is_padded_as_in_datasetfactory():
    preset = imagenet(None, "validation", 16, global_size=768, synthetic="device")
    assert (preset.size, len(preset.data) * 16) == (50_000, 50_688)


def test_a_loader_with_other_ranks_than_the_preset_is_refused():
    preset = mnist(counted(60), "train", 4, global_size=24)
    with pytest.raises(fl.FeedlineError, match=r"loader has 2\. Pass world_size=2"):
        run(preset.data, rank=0, world_size=2)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"split": "validation"}, "no split 'validation'. Pass 'train' or 'test'"),
        ({"split": "trian"}, "no split 'trian'"),
        ({"batch_size": 3, "global_size": 10, "world_size": 2}, "2 ranks.*global_size=6 or 12"),
        ({"batch_size": 64, "global_size": 10}, r"Pass global_size=64\."),
        ({"global_size": 10, "accumulate": 4}, "accumulate=4. Pass global_size=8 or 12"),
        ({"batch_size": 2, "global_size": 8, "accumulate": 4}, "Leave one of them out"),
        ({"accumulate": 0}, "accumulate=0.*at least 1"),
        ({"dtype": "uint8"}, "dtype='uint8'.*float32"),
        ({"dtype": np.float64}, "float64.*float32"),
        ({"dtype": "bfloat16", "preprocess": "host"}, "NumPy has no bfloat16"),
        ({"fused": True, "preprocess": "host"}, "Pass preprocess='device'"),
        ({"preprocess": "gpu"}, "'device' or 'host'"),
        ({"synthetic": True}, "'host' or 'device'"),
        ({"repeat": 0}, "repeat=0"),
        ({"cache": 3}, "cache=3"),
        ({"path": None}, "needs a path"),
        ({"path": "pipe:true"}, "pass a Dataset"),
        ({"path": counted(4).batch(2)}, "batched already"),
    ],
)
def test_wrong_options_are_refused_at_once(options, message):
    with pytest.raises(fl.FeedlineError, match=message):
        mnist(**{"path": "nowhere", **options})


def test_on_device_refuses_what_is_not_a_batchs_images(monkeypatch):
    preset, images = cifar10(synthetic="host"), np.zeros((2, 32, 32, 3), np.uint8)
    for wrong, message in (
        (preset.on_device(images), "got float32.*only once"),
        (images.transpose(0, 3, 1, 2), r"\(2, 3, 32, 32\).*channels last"),
        ({"image": images}, r"got dict\. Pass batch\['image'\]"),
    ):
        with pytest.raises(fl.FeedlineError, match=message):
            preset.on_device(wrong)
    monkeypatch.setitem(sys.modules, "ml_dtypes", None)
    with pytest.raises(fl.FeedlineError, match="no bfloat16.*install ml_dtypes"):  # noqa: RUF043
        cifar10(synthetic="host", dtype="bfloat16").on_device(images)


@pytest.mark.parametrize("framework", ["torch", "jax", "tensorflow"])
def test_a_missing_framework_is_named(framework, monkeypatch):
    monkeypatch.setitem(sys.modules, framework, None)
    preset = mnist(synthetic="host", fused=True)
    assert preset.on_device(np.zeros((2, 28, 28, 1), np.uint8)).shape == (2, 28, 28, 1)
    with pytest.raises(fl.FeedlineError, match=rf"to='{framework}'.*[Ii]nstall"):
        run(preset.data, to=framework)


@pytest.mark.parametrize("preprocess", ["host", "device"])
@pytest.mark.parametrize("where", ["host", "device"])
@pytest.mark.parametrize("recipe", [mnist, cifar10, imagenet], ids=lambda recipe: recipe.name)
def test_synthetic_data(recipe, where, preprocess):
    preset = recipe(None, "test", 12, synthetic=where, preprocess=preprocess, dtype="float16")
    with fl.Loader(preset.data, workers=0) as loader:
        batch, steps = next(iter(loader)), len(loader)
    assert steps == -(-preset.size // 12)
    assert batch["label"].dtype == np.int64
    assert batch["label"].tolist() == [n % preset.num_classes for n in range(12)]
    assert batch["image"].shape[1:3] == ((1, 1) if where == "device" else preset.image_shape[:2])
    images = preset.on_device(batch["image"])
    assert (images.shape, images.dtype) == ((12, *preset.image_shape), np.float16)
    assert 0.2 < images.std(dtype=float) < 2


def test_real_images_pass_through_a_synthetic_presets_on_device(digits):
    images = digits[0][:2]
    assert np.allclose(mnist(synthetic="device").on_device(images), images / 255)


def test_workers_make_the_same_batches(shared_data, service):
    data = cifar10(shared_data / "cifar10", "train", 32, preprocess="host", dtype="float16").data
    assert frozen(run(data, 2, service=service)) == frozen(run(data, 2))


def test_a_stream_takes_the_place_of_a_path(shared_data):
    fields = {"image": "png", "label": "cls", "key": "__key__"}
    stream = fl.webdataset(shared_data / "webdataset" / "sample.tgz", fields, stream=True)
    assert real_rows(mnist(stream, "test", 32))[0].sum() == 6_495_288 // 3


flowers = fl.presets.Recipe("flowers", (8, 8, 3), 2, eval_ops=[fl.image.Resize((8, 8))], mean=0.5)


def test_users_presets_by_name(cifar, tmp_path, monkeypatch):
    monkeypatch.setattr(fl.presets.catalogue, "_known", dict(fl.presets.catalogue._known))
    assert fl.presets.get("CIFAR-10") is cifar10
    with pytest.raises(fl.FeedlineError, match="only cifar10, deit, imagenet, mnist. Add"):  # noqa: RUF043
        fl.presets.get("flowers")
    fl.presets.register("flowers", flowers)
    b.write_folders(tmp_path / "flowers/val", map(b.png, cifar["test"][0][:2]), ["iris", "rose"])
    preset = pickle.loads(pickle.dumps(fl.presets.get("flowers")(tmp_path, "val", 2)))
    images, labels = real_rows(preset)
    assert (images.shape, labels.tolist()) == ((2, 8, 8, 3), [0, 1])
    assert np.allclose(preset.on_device(images), images / 255 - 0.5, atol=1e-6)

    assert fl.presets.get("feedline.presets:mnist") is mnist
    with pytest.raises(fl.FeedlineError, match="cannot be imported"):
        fl.presets.get("feedline.presets:absent")
    with pytest.raises(fl.FeedlineError, match="is taken"):
        fl.presets.register("MNIST", flowers)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"image_shape": (3, 8, 8)}, "1 or 3"),
        ({"image_shape": (16, 16, 3)}, r"eval_ops give images of \(8, 8\)"),
        ({"train_ops": ["flip"]}, "fl.image's ops"),
        ({"mean": (124, 116, 104)}, "white is 1"),
        ({"std": 58}, "white is 1"),
        ({"mean": np.nan}, "white is 1"),
        ({"per_image": True}, "mean=0.5.*Pass per_image=False"),
        ({"std": (1, 1)}, "one for each channel"),
        ({"splits": {"extra": 5}}, "'train' or"),
    ],
)
def test_a_wrong_recipe_is_refused(changes, message):
    with pytest.raises(fl.FeedlineError, match=message):
        dataclasses.replace(flowers, **changes)


def test_deit_mixes_its_training_batches_only():
    image = np.random.default_rng(0).integers(0, 256, (50, 60, 3), np.uint8)
    samples = fl.source([{"image": image, "label": label} for label in (3, 7)])
    presets = [fl.presets.get("DeiT")(samples, split, 2) for split in ("train", "val")]
    train, validation = (next(iter(fl.Loader(preset.data, workers=0))) for preset in presets)
    assert presets[0].on_device(train["image"]).shape == (2, 224, 224, 3)
    np.testing.assert_allclose(train["label"][:, [3, 7]].sum(1), 0.9002, atol=1e-5)
    assert validation["label"].tolist() == [3, 7]

import os
import shutil
import subprocess

import numpy as np
import pytest
from PIL import Image

import feedline as fl
from support import frozen, run, write_tar


def labelled(path, labels):
    return write_tar(path, {f"{label}.cls": b"%d" % label for label in labels})


def labels(files, **options):
    return [sample["cls"] for sample in run(fl.webdataset(files), **options)]


def test_public_shards_give_their_stated_contents(shared_data):
    folder = shared_data / "webdataset"
    packed = run(fl.webdataset(folder / "mpdata.tar"))
    assert packed[-1] == {"__key__": "000099", "mp": {"x": 99, "y": 9801}}
    zipped = run(fl.webdataset(folder / "compressed.tar"))
    assert [sample["txt.gz"] for sample in zipped] == ["hello\n", "world\n", "gzip\n"]


def test_every_way_to_name_files(tmp_path, monkeypatch):
    folder = tmp_path / "odd [1] {a,b}"
    (folder / "deep").mkdir(parents=True)
    paths = [labelled(folder / f"s-{n:02}.tar", [n]) for n in (8, 9, 10)]
    labelled(folder / "deep" / "z.TAR", [11])
    (folder / "._s-08.tar").write_text("macOS left this")
    monkeypatch.chdir(folder)
    assert labels("s-{08..10}.tar") == labels("s-*.tar") == labels(set(paths)) == [8, 9, 10]
    assert labels(folder) == [8, 9, 10, 11]
    assert sorted(labels("**")) == [8, 9, 10, 11]
    assert labels([paths[2], "s-0?.tar"]) == [10, 8, 9]
    relative = fl.webdataset("s-08.tar")
    monkeypatch.chdir(tmp_path)
    assert len(relative) == 1


def test_an_empty_shard_among_others_is_reported(tmp_path, caplog):
    shards = [
        labelled(tmp_path / f"{n}.tar", part) for n, part in enumerate([[], [0], [], [1], []])
    ]
    assert labels(shards) == [0, 1]
    assert f"no samples in {shards[0]} and 2 more. A WebDataset shard needs" in caplog.text


@pytest.mark.parametrize(
    ("source", "contents", "advice"),
    [
        (fl.text_lines, b"", "A text file needs"),
        (fl.jsonl, b"\n\n", "A JSON Lines file needs"),
        (fl.csv, b"name,age\n", "A table needs rows"),
        (fl.tfrecord, b"", "Check the path"),
        (fl.webdataset, bytes(1024), "A WebDataset shard needs"),
        (lambda path: fl.byte_windows(path, 4), b"", "Check the path"),
        (lambda path: fl.records(path, lambda file: []), b"abc", "Check that the scan"),
        (lambda path: fl.audio_folder(path.parent, classes=["a"]), None, "A class folder.*wav"),
    ],
)
def test_a_source_with_no_samples_gets_advice_for_its_own_kind(source, contents, advice, tmp_path):
    if contents is not None:
        (tmp_path / "data").write_bytes(contents)
    with pytest.raises(fl.FeedlineError, match=rf"There are no samples in \S+\. {advice}"):
        len(source(tmp_path / "data"))


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(
    ("name", "source"),
    [
        ("b.txt.gz", fl.text_lines),
        ("b.jsonl.zst", fl.jsonl),
        ("b.npy", lambda files, stream: fl.byte_windows(files, 1, stride=1, stream=stream)),
    ],
)
def test_a_file_that_lacks_even_its_header_is_refused(tmp_path, name, source, stream):
    (whole := tmp_path / "a").write_text("{}\n")
    (empty := tmp_path / "empty").touch()
    (tmp_path / name).touch()
    assert run(source([whole, empty], stream=stream))
    with pytest.raises(fl.FeedlineError, match=f"{name} is cut short"):
        run(source([whole, tmp_path / name], stream=stream))


def test_a_second_start_scans_nothing_and_a_damaged_index_is_rebuilt(tmp_path, monkeypatch):
    monkeypatch.setenv("FEEDLINE_CACHE", str(tmp_path / "cache"))
    monkeypatch.setenv("FEEDLINE_CACHE_SIZE", "9MB")  # Too little for a store of small indexes.
    shard = labelled(tmp_path / "s.tar", range(5))
    assert labels(shard) == list(range(5))
    (index,) = (tmp_path / "cache" / "indexes").iterdir()
    original, inode = index.read_bytes(), index.stat().st_ino
    assert labels(shard, workers=1) == list(range(5))
    assert index.stat().st_ino == inode
    for damaged in (b"", original[:-9], original[:-90] + b"\xff" + original[-89:]):
        index.write_bytes(damaged)
        assert labels(shard) == list(range(5))
        assert index.read_bytes() == original


def test_an_unusable_cache_costs_only_a_warning(tmp_path, monkeypatch, caplog):
    (tmp_path / "file").touch()
    monkeypatch.setenv("FEEDLINE_CACHE", str(tmp_path / "file"))
    assert labels(labelled(tmp_path / "s.tar", [1, 2])) == [1, 2]
    assert "Set FEEDLINE_CACHE" in caplog.text


def test_a_shard_that_changes_under_a_loader_is_refused(tmp_path, anywhere):
    shard = write_tar(tmp_path / "s.tar", {"a.cls": b"1"})
    os.utime(shard, (1, 1))
    with fl.Loader(fl.webdataset(shard), **anywhere) as loader:
        assert loader.batch_at(0)["cls"] == 1
        os.link(shard, tmp_path / "backup")
        assert loader.batch_at(0)["cls"] == 1
        write_tar(shard, {"a.cls": b"2"})
        os.utime(shard, (1, 1))
        with pytest.raises(fl.FeedlineError, match=r"s\.tar is not what it was"):
            loader.batch_at(0)


@pytest.fixture
def classes(tmp_path):
    names = [
        "cat/b.JPG",
        "cat/a.png",
        "cat/s/t/0.webp",
        "cat/s-2/z.jpeg",
        "Dog é/1.jpg",
        "ant/x.bmp",
    ]
    for number, name in enumerate(names):
        (tmp_path / "root" / name).parent.mkdir(parents=True, exist_ok=True)
        pixels = np.random.default_rng(number).integers(0, 256, (4, 4, 3), np.uint8)
        Image.fromarray(pixels).save(tmp_path / "root" / name)
    return tmp_path / "root"


def test_image_folder_agrees_with_torchvision(classes, anywhere):
    from torchvision.datasets import ImageFolder

    theirs = ImageFolder(classes, loader=lambda path: (classes / path).read_bytes())
    expected = [{"image": image, "label": label} for image, label in theirs]
    for stray in ["cat/._a.png", "cat/Thumbs.db", ".ipynb_checkpoints/a.png", "__MACOSX/a.png"]:
        (classes / stray).parent.mkdir(exist_ok=True)
        (classes / stray).write_text("stray")
    (classes / "cat" / "loop").symlink_to(classes / "cat")
    data = fl.image_folder(classes)
    assert run(data, **anywhere) == expected
    assert data.shuffle().batch(2).classes == theirs.classes == ["Dog é", "ant", "cat"]
    assert not hasattr(fl.source([1]), "classes")


def test_image_folder_survives_a_lost_cache_and_refuses_other_files(classes, tmp_path, monkeypatch):
    monkeypatch.setenv("FEEDLINE_CACHE", str(tmp_path / "cache"))
    with fl.Loader(fl.image_folder(classes), workers=1) as loader:
        assert len(loader) == 6
        shutil.rmtree(tmp_path / "cache")
        assert loader.batch_at(0)["label"] == 0
        (classes / "cat" / "0.png").write_text("new")
        with pytest.raises(fl.FeedlineError, match="cat is not what it was"):
            loader.batch_at(2)
        (classes / "Dog é" / "1.jpg").write_text("other")
        with pytest.raises(fl.FeedlineError, match=r"1\.jpg is not what it was"):
            loader.batch_at(0)


def test_arrays_keep_structure_and_types(anywhere):
    x = np.asfortranarray(np.arange(12, dtype=">f4").reshape(3, 2, 2))
    data = fl.arrays({"pair": (x, np.array(["a", "b", "c"])), "list": [1, 2, 3]})
    expected = {"pair": (x.astype("f4"), ["a", "b", "c"]), "list": np.array([1, 2, 3])}
    assert frozen(run(data.batch(3), **anywhere)) == frozen([expected])
    assert frozen(run(data.map(lambda sample: sample).batch(3))) == frozen([expected])


def test_a_mapped_array_is_mapped_by_workers_and_a_slice_of_one_stays_right(tmp_path):
    import cloudpickle

    np.save(tmp_path / "x.npy", np.arange(1_000_000))
    mapped = np.load(tmp_path / "x.npy", mmap_mode="r")
    assert len(cloudpickle.dumps(fl.arrays((mapped,)))) < 2000
    for array, first in ((mapped, 0), (mapped[500:], 500)):
        ((batch,),) = run(fl.arrays((array,)).take(2).batch(2), workers=1)
        assert frozen(batch) == frozen(np.array([first, first + 1]))


def test_source_runs_torchvision_transforms_repeatably(classes):
    from torchvision import transforms
    from torchvision.datasets import ImageFolder

    # On large float tensors the contrast's mean depends on the number of threads.
    steps = [transforms.Resize(224), transforms.ToTensor(), transforms.ColorJitter(0.4, 0.4, 0.4)]
    jitter = transforms.Compose(steps)
    data = fl.source(ImageFolder(classes, jitter)).batch(6)
    first, second = run(data, epochs=2, workers=1)
    assert frozen([first, second]) == frozen(run(data, epochs=2))
    assert first[0].shape == (6, 3, 224, 224)
    assert not np.array_equal(first[0], second[0])


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: fl.webdataset([]), "list of files is empty"),
        (lambda: fl.webdataset(3), "does not name a file"),
        (lambda: fl.webdataset("a.tar", fields="jpg"), "list of extensions"),
        (lambda: len(fl.webdataset("a-{0..3.tar")), "braces"),
        (lambda: len(fl.webdataset(os.path.dirname(fl.__file__))), r"has no \.tar"),
        (lambda: len(fl.image_folder(__file__)), "Not a directory"),
        (lambda: fl.arrays({"a": np.zeros(2), "b": np.zeros(3)}), "'a': 2, 'b': 3"),
        (lambda: fl.arrays([np.zeros(2), np.zeros(2)]), "dict or tuple"),
        (lambda: fl.arrays({}), "at least one"),
        (lambda: fl.arrays({"a": 3}), "'a' is int"),
        (lambda: fl.source(iter([])), "__len__ and __getitem__"),
    ],
)
def test_mistakes_are_refused_with_the_fix(build, message):
    with pytest.raises(fl.FeedlineError, match=message):
        build()


@pytest.mark.parametrize("form", ["gnu", "posix"])
def test_hard_links_are_samples_too(tmp_path, program, form):
    names = [f"{'long' * 30}{n}.cls" for n in range(3)]
    (tmp_path / names[0]).write_text("7")
    (tmp_path / names[1]).write_text("8")
    os.link(tmp_path / names[0], tmp_path / names[2])
    subprocess.run(
        [program("tar"), f"--format={form}", "-cf", "s", *names], cwd=tmp_path, check=True
    )
    assert labels(tmp_path / "s") == [7, 8, 7]


def test_a_class_that_is_a_broken_link_is_refused(classes):
    (classes / "bee").symlink_to(classes / "unmounted")
    with pytest.raises(fl.FeedlineError, match="bee is a link to nothing"):
        len(fl.image_folder(classes))

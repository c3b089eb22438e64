"""A folder or a glob gives the files that were meant, or is refused with the way on."""

import gzip
import os
import re
from pathlib import Path

import pytest

import feedline as fl
from feedline.storage.listing.listing import FileNames
from support import pasted, run, write_tar

SNAPSHOTS = [f"snapshots/{digit * 40}" for digit in "01"]


def tree(folder, names):
    """Each file holds its own name. `a>b` is a symbolic link to b, and `a=b` a hard one."""
    for word in names.split():
        name, link, target = re.fullmatch(r"([^>=]*)([>=]?)(.*)", word).groups()
        (path := folder / name).parent.mkdir(parents=True, exist_ok=True)
        if link:
            os.symlink(target, path) if link == ">" else os.link(folder / target, path)
        elif name.endswith("/"):
            path.mkdir()
        else:
            text = f"{name}\n".encode()
            path.write_bytes(gzip.compress(text) if name.endswith(".gz") else text)
    return folder


REFUSED = [
    ("m-train.txt-00000-of-00001 m-test.txt-00000-of-00001", "*", "mixes splits"),
    ("Train/0.txt Val/0.txt", "", "mixes splits, such as Train/0.txt and Val/0.txt"),
    ("val.txt test.txt", "", "mixes splits"),
    ("MyTrain.txt MyTest.txt a.txt b.txt", "", "mixes splits"),
    ("trainset.txt testset.txt", "", "mixes splits"),
    ("train-clean-100/0.txt test-other/0.txt", "", "mixes splits"),
    ("a_train_x.txt a_test_y.txt", "", "mixes splits"),
    ("train.clean/0.txt test.other/0.txt", "", "mixes splits"),
    ("0.txt 1.txt val.txt", "", "mixes splits, such as 0.txt and val.txt"),
    ("shards/0.txt.gz Test.txt.gz", "", "mixes splits"),
    ("a_1of3.txt a_3of3.txt", "", "only 2 of the 3 .* lacks number 2"),
    ("en/wiki_train.txt de/squad_dev.txt", "", "mixes splits"),
    ("train2017/train/0.txt val2017/train/0.txt", "**/*.txt", "mixes splits"),
    ("a.txt b.txt c.txt d.txt train_sft-0.txt test_sft-0.txt", "", "mixes splits"),
    ("a.txt a.txt.gz", "", "a.txt.gz, and also .*a.txt, so the same samples"),
    ("a.txt.gz a.txt.zst", "a*", "come twice"),
    ("a.tar a.tgz", "*", "come twice"),
    ("a.txt b.txt", "{*.txt,b*}", "b.txt, which another name gives too"),
    ("v2/a.txt latest>v2", "", "latest"),
    (f"{SNAPSHOTS[0]}/a.txt {SNAPSHOTS[1]}/a.txt", "", "come twice"),
    ("a-00000-of-00003.txt a-00002-of-00003.txt", "", "only 2 of the 3 .* lacks number 1"),
    ("c4-00000-of-00003 c4-00001-of-00003", "c4*", "lacks number 2"),
    ("a-00001-of-00002", "a-0000?-*", "lacks the first or the last"),
    ("a-00000-of-00020 a-00002-of-00020", "a-0000[0-2]*", "lacks number 1"),
    ("a-0-of-2-f00.txt b-0-of-1.txt", "", "only 1 of the 2 shards"),
    ("en/0_of_2.txt en/1_of_2.txt de/0_of_2.txt", "", "only 1 of the 2 shards"),
    ("a-0-of-2 a-0-of-2.idx a-1-of-2.idx", "*", "only 1 of the 2 shards"),
    ("a-0-of-1.txt a-0-of-2.txt a-1-of-2.txt", "", "two sets of shards"),
]
# Only the listing differs there, so one case serves for each pattern, with folders and without.
IN_A_BUCKET = {(case[1], "/" in case[0]): case for case in REFUSED}.values()
ON_DISK = [
    ("a.txt b.txt z.txt>b.txt", "", "z.txt, and also .*b.txt"),
    ("a/0.txt a/1.txt b/0.txt b/1.txt=a/1.txt", "*/*", "come twice"),
    (" ".join(f"{n:03}/a.txt" for n in range(300)) + " z>299", "", "z/a.txt"),
    (f"blobs/0f {SNAPSHOTS[0]}/a.txt>../../blobs/0f", "**", "come twice"),
    *(("a/x.txt b>unmounted", each, "b is a link to nothing") for each in ("", "*/*", "**/*.txt")),
    ("a/x.txt b>b", "*", "b is a link to nothing"),
    ("a.txt b.txt>unmounted", "", "b.txt is a link to nothing"),
]


def lines(files, **options):
    return sorted(sample["text"] for sample in run(fl.text_lines(files, **options)))


@pytest.mark.parametrize(
    ("scheme", "names", "pattern", "message"),
    [("disk", *case) for case in REFUSED + ON_DISK] + [("s3", *case) for case in IN_A_BUCKET],
    ids=lambda value: value[:30],
)
def test_what_cannot_be_meant_is_refused(scheme, names, pattern, message, publish, tmp_path):
    root = publish(scheme, tree(tmp_path, names))
    for stream in (False, True):
        with pytest.raises(fl.FeedlineError, match=f"{message}.*one by one"):
            lines(f"{root}/{pattern}", stream=stream)
    files = [f"{root}/{name}" for name in names.split() if not re.search("[>=]", name)]
    assert FileNames.of(files).resolve(()) == files


@pytest.mark.parametrize(
    ("names", "pattern", "count"),
    [
        ("train/0.txt val/0.txt", "train", 1),
        ("train/0.txt val/0.txt", "{train,val}/*", 2),
        ("dev.to/0.txt train.txt", "", 2),
        ("train_schedule.txt unit_test_gen.txt", "", 2),
        ("train_schedule/0.txt unit_test_gen/0.txt", "", 2),
        ("val.txt val-more.txt notes.md", "*", 3),
        ("a/test.txt b/0.txt", "", 2),
        ("strain.txt contest.txt", "", 2),
        ("test-corpus/0.txt test-corpus/1.txt wiki/train.txt", "", 3),
        ("test/train-0.txt test/train-1.txt", "", 2),
        ("bus/0.txt train/0.txt test_tube/0.txt", "", 3),
        ("night_train.txt turing_test.txt a.txt b.txt", "", 4),
        ("a-00000-of-00009.txt a-00001-of-00009.txt a-00005-of-00009.txt", "a-0000[01]*", 2),
        ("a-00001-of-00009.txt a-00002-of-00009.txt", "a-0000[12]*", 2),
        ("a-0-of-3-ab.txt a-2-of-3-cd.txt", "a-{0,2}-of-3-*", 2),
        ("a-00001-of-00002 a-00002-of-00002 a-00002-of-00002.idx", "*", 3),
        ("x/a-0-of-2.txt y/a-1-of-2.txt", "", 2),
        ("x/a-0-of-2.txt y/a-1-of-2.txt", "{x,y}", 2),
        ("a/0.txt", "{a,a}", 2),
        ("a.txt b.txt=a.txt", "{a,b}.txt", 2),
        ("a.txt README.md>unfetched", "", 1),
        ("a.txt logs/a.log", "*", 1),
        ("d/a.txt d/up>.. other.txt", "d", 1),
    ],
)
def test_ordinary_layouts_are_read_in_silence(names, pattern, count, tmp_path, caplog):
    assert len(lines(f"{tree(tmp_path, names)}/{pattern}")) == count
    assert not caplog.messages


def test_empty_files_may_be_links_to_one_blob(tmp_path):
    (tree(tmp_path, "a.txt b.txt>blob c.txt>blob") / "blob").touch()
    assert lines(tmp_path) == ["a.txt"]


def test_a_matched_folder_of_files_like_the_others_is_not_lost(tmp_path):
    with pytest.raises(fl.FeedlineError, match=r"more has no \.txt"):
        lines(tree(tmp_path, "a.dat more/b.dat") / "*")
    assert lines(tmp_path / "**") == ["a.dat", "more/b.dat"]


@pytest.mark.parametrize(
    "source",
    [
        *(fl.webdataset, fl.tfrecord, fl.jsonl, fl.parquet),
        lambda files: fl.byte_windows(files, 2),
        lambda files: fl.files(files, list),
        lambda files: fl.text_lines(fl.source([str(files)])),
    ],
)
def test_every_source_refuses(source, tmp_path):
    with pytest.raises(fl.FeedlineError, match="mixes splits"):
        run(source(tree(tmp_path, "train-0 test-0") / "*"))


def test_a_folder_in_a_list_file_is_refused_by_any_workers(tmp_path, anywhere):
    (tree(tmp_path, "d/train.txt d/test.txt") / "list").write_text("d")
    with pytest.raises(fl.FeedlineError, match="mixes splits"):
        run(fl.text_lines(fl.file_list(tmp_path / "list")), **anywhere)


def test_text_is_not_read_as_the_tokens_beside_it(tmp_path):
    tree(tmp_path, "a.txt a.bin")
    with pytest.raises(fl.FeedlineError, match=r"both text.*one by one"):
        len(fl.byte_windows(tmp_path, 6))
    assert len(fl.byte_windows(tmp_path / "a.{txt,bin}", 6)) == 2


def labels(root, **options):
    samples = run(fl.image_folder(root, **options))
    return sorted((sample["image"].decode().strip(), sample["label"]) for sample in samples)


@pytest.mark.parametrize(
    ("schemes", "names", "message"),
    [
        ("disk s3", "train/cat/a.jpg val/cat/a.jpg", "train/ and val/.* class of a split"),
        ("disk s3", "seg_train/a.jpg seg_test/a.jpg seg_pred/a.jpg", "class of a split"),
        ("disk s3", "train/cat/a.jpg train/dog/a.jpg", "class of a split"),
        ("disk", "train/cat/a.jpg unlabeled/a.jpg", "train/ and unlabeled/.* class of a split"),
        ("disk s3", "cat/train/a.jpg cat/test/a.jpg", "splits would be mixed"),
        ("disk s3", "annotations/a.xml cat/a.jpg", "annotations has no images"),
        ("disk s3", "ant/.DS_Store cat/a.jpg", "ant has no images"),
        ("disk s3", "cat/v2/a.jpg cat/latest>v2", "come twice"),
        ("disk", "ant/ cat/a.jpg", "ant has no images"),
        ("disk", "cat/a.jpg kitten>cat", "come twice"),
        ("disk", "cat/a.jpg cat/b.jpg=cat/a.jpg", "come twice"),
        ("disk", "cat/a.jpg dog/b.jpg>../cat/a.jpg", "come twice"),
        ("disk", "cat/a.jpg dog/more>../cat", "come twice"),
    ],
)
def test_class_folders_that_would_mislead(schemes, names, message, publish, tmp_path):
    classes = sorted(os.listdir(tree(tmp_path, names)))
    insisted = labels(tmp_path, classes=classes)
    for root in (publish(scheme, tmp_path) for scheme in schemes.split()):
        for stream in (False, True):
            with pytest.raises(fl.FeedlineError, match=f"{message}.*classes="):
                labels(root, stream=stream)
        assert labels(root, classes=classes) == insisted != []


@pytest.mark.parametrize("scheme", ["disk", "s3"])
def test_a_folder_and_its_copy_give_the_same_labels(scheme, publish, tmp_path):
    names = ["Zebra", "a", "a-b", "a_b", "test_tube", "train", "é"]
    tree(tmp_path, "elsewhere/0.jpg d/linked>../elsewhere d/.hidden/0.jpg d/a/train_1.jpg")
    tree(tmp_path / "d", " ".join(f"{name}/test_0.jpg" for name in names))
    root = publish(scheme, tmp_path / "d")
    assert fl.image_folder(root).classes == [*names[:4], "linked", *names[4:]]
    assert [label for _, label in labels(root)] == [0, 2, 1, 3, 1, 4, 5, 6, 7]


@pytest.mark.parametrize("scheme", ["disk", "s3"])
def test_named_classes_need_no_folder_and_leave_out_no_images(scheme, publish, tmp_path):
    root = publish(scheme, tree(tmp_path, "cat/a.jpg dog/a.jpg notes/a.txt"))
    assert labels(root, classes=["dog", "ant", "cat"]) == [("cat/a.jpg", 2), ("dog/a.jpg", 0)]
    with pytest.raises(fl.FeedlineError, match="dog holds images, but classes= does not name it"):
        labels(root, classes=["cat", "dgo"])
    for wrong in ("cat", {"cat"}, [], ["cat", "cat"], ["../cat"], [".."], [1]):
        with pytest.raises(ValueError, match="classes="):
            fl.image_folder(root, classes=wrong)


def test_fsspec_loses_no_linked_folder(tmp_path):
    tree(tmp_path, "elsewhere/0.jpg d/a>../elsewhere d/b/0.jpg")
    assert labels(f"local://{tmp_path}/d") == labels(tmp_path / "d")
    with pytest.raises(fl.FeedlineError, match="holds a, a link to a folder"):
        run(fl.files(f"local://{tmp_path}/d/", list))


def test_a_dead_link_among_images_is_named(tmp_path):
    with pytest.raises(fl.FeedlineError, match="more is a link to nothing"):
        labels(tree(tmp_path, "cat/a.jpg cat/more>unmounted"))


def test_naming_files_or_classes_keeps_a_state(tmp_path):
    tree(tmp_path, "d/a.txt d/b.txt images/ant/a.jpg images/cat/a.jpg")
    files, images = tmp_path / "d", tmp_path / "images"
    for found, named in (
        (fl.text_lines(files), fl.text_lines(files / "{a,b}.txt")),
        (fl.image_folder(images), fl.image_folder(images, classes=["ant", "cat"])),
    ):
        with fl.Loader(found, workers=0) as loader:
            samples = iter(loader)
            _, state, rest = next(samples), loader.state_dict(), list(samples)
        with fl.Loader(named, workers=0) as loader:
            loader.load_state_dict(state)
            assert list(loader) == rest


@pytest.mark.parametrize(
    ("names", "expected"),
    [
        ("train-0.txt train-1.txt test-0.txt", "train-0.txt train-1.txt"),
        ("a.txt a.txt.gz b.txt gone>unmounted", "a.txt b.txt"),
        ("v2/a.txt latest>v2", "v2/a.txt"),
        ("0-of-4.txt 1-of-4.txt", "0-of-4.txt 1-of-4.txt"),
        ("0-of-4.txt 2-of-4.txt", "0-of-4.txt 2-of-4.txt"),
    ],
)
@pytest.mark.parametrize("pattern", ["d", "d/*"])
def test_inspect_prints_a_pipeline_that_runs(names, expected, pattern, command, tmp_path):
    tree(tmp_path / "d", names)
    said = command("inspect", tmp_path / pattern)
    assert "would refuse" in said and sorted(pasted(said)["text"]) == expected.split()
    assert "one by one" in command("index", tmp_path / pattern, "--workers", 0, code=1)


def test_inspect_makes_no_glob_that_would_be_refused(command, tmp_path):
    paths = sorted(tree(tmp_path, "a-test.txt a-train.txt b-test.txt b-train.txt").iterdir())
    assert len(pasted(command("inspect", *paths))["text"]) == 4


@pytest.mark.parametrize(
    ("folders", "expected"),
    [("train/a train/b val/a", [0, 1]), ("a b", [0, 1]), ("train test", [])],
)
def test_inspect_finds_classes_to_read(folders, expected, command, photographs, tmp_path):
    for folder in folders.split():
        (tmp_path / folder).mkdir(parents=True)
        (tmp_path / folder / "0.jpg").write_bytes(Path(photographs[0]).read_bytes())
    (tmp_path / "annotations").mkdir()
    said = command("inspect", tmp_path)
    assert "would refuse" in said and sorted(pasted(said).get("label", [])) == expected


def test_serve_and_demo_refuse_too(command, tmp_path):
    for split in ("train", "val"):
        write_tar(tmp_path / f"{split}.tar", {"0.cls": b"1"})
    assert "mixes splits" in command("demo", tmp_path, code=1)
    assert "mixes splits" in command("serve", f"zpub+ipc://{tmp_path}/s", "-u", tmp_path, code=1)

"""`feedline inspect` on folders as people get them. The printed pipeline must have the labels."""

import json
import shutil

import datasets
import pytest

from feedline.tools import first_rows
from feedline.tools.index import run_index
from feedline.tools.inspect import run_inspect
from packed_by_others import picture, write_all, write_coco, write_pets
from support import pasted


@pytest.fixture
def inspected(capsys, tmp_path, monkeypatch):
    """What is said of a name, and the first batch of the pipeline that is printed."""
    monkeypatch.chdir(tmp_path)

    def inspect(name):
        run_inspect([str(name)])
        said = capsys.readouterr().out
        return " ".join(said.split()), pasted(said)

    return inspect


def zipped(folder, *, wrapped=True):
    shutil.make_archive(folder, "zip", *((folder.parent, folder.name) if wrapped else [folder]))
    shutil.rmtree(folder)
    return f"{folder.name}.zip"


def numbers(images):
    return (images[:, 0, 0, 0] // 3).tolist()


@pytest.mark.parametrize("suffix", [".png", ""])
@pytest.mark.parametrize("packing", ["folders", "zipped images", "one zip", "large table"])
def test_a_table_with_its_images(inspected, tmp_path, monkeypatch, suffix, packing):
    name = write_pets(folder := tmp_path / "pets", suffix).name
    if packing == "zipped images":
        zipped(folder / "train"), zipped(folder / "test", wrapped=False)
    elif packing == "one zip":
        name = zipped(folder, wrapped=False)
    elif packing == "large table":
        monkeypatch.setattr(first_rows, "WHOLE_CSV_BYTES", 10)
    said, batch = inspected(name)
    found = numbers(batch["file" if suffix else "image"])
    assert sorted(found) == [*range(12)] and batch["label"].tolist() == [n % 3 for n in found]
    assert ("not counted" if packing == "large table" else "Samples 12") in said


def test_the_table_is_read_once(tmp_path, monkeypatch):
    reads, of_csv = [], first_rows.of_csv
    monkeypatch.setattr(first_rows, "of_csv", lambda paths: reads.append(paths) or of_csv(paths))
    run_inspect([str(write_pets(tmp_path / "pets"))])
    assert reads == [[f"{tmp_path}/pets/train.csv"]]


def test_a_json_array_with_its_images(inspected, tmp_path):
    rows = [{"image": f"train/{n}.png", "label": n % 3} for n in range(12)]
    (write_pets(tmp_path / "pets") / "train.csv").unlink()
    (tmp_path / "pets/captions.json").write_text(json.dumps(rows, indent=1))
    _, batch = inspected("pets")
    assert batch["label"].tolist() == [n % 3 for n in numbers(batch["image"])]
    assert sorted(inspected("pets/captions.json")[1]["image"])[0] == "train/0.png"


def test_tables_without_images_give_the_training_set(inspected, tmp_path):
    (tmp_path / "train.csv").write_text("id,price,label\n1,$5,0\n2,$6,1\n")
    (tmp_path / "test.csv").write_text("id,price\n3,$5\n")
    (tmp_path / "gender_submission.csv").write_text("id,label\n3,0\n")
    said, batch = inspected(".")
    assert 'types={"price": str}' in said and sorted(batch["label"]) == [0, 1]


@pytest.mark.parametrize("name", ["coco", "coco.zip", "coco/annotations/instances_train2017.json"])
def test_coco(inspected, tmp_path, name):
    write_coco(tmp_path / "coco", 3, "val2017")
    write_coco(tmp_path / "coco", 8)
    if name.endswith("zip"):
        zipped(tmp_path / "coco")
    said, batch = inspected(name)
    assert "Classes 3: person, car, bus" in said and len(batch) == 8
    for sample in batch:
        n = sample["image"][0, 0, 0] // 3
        assert sample["labels"].tolist() == [[1, 3, 4][(n + k) % 3] for k in range(n % 4)]


def test_coco_without_its_images_says_so(inspected, tmp_path):
    path, root = write_coco(tmp_path / "coco", 3)
    shutil.rmtree(root)
    assert "images were not found" in inspected(path)[0]


def test_a_saved_dataset(inspected, tmp_path, publish):
    features = {"image": datasets.Image(), "label": datasets.ClassLabel(names=["a", "b", "c"])}
    rows = [{"image": {"bytes": picture(n), "path": None}, "label": n % 3} for n in range(9)]
    whole = datasets.Dataset.from_list(rows, datasets.Features(features))
    datasets.DatasetDict(test=whole.select([0]), train=whole).save_to_disk(tmp_path / "saved")
    for name in ("saved", publish("http", tmp_path / "saved/train")):
        said, batch = inspected(name)
        assert "Classes 3: a, b, c Samples 9" in said
        assert batch["label"].tolist() == [n % 3 for n in numbers(batch["image"])]


def test_other_formats_and_images_without_labels(inspected, tmp_path):
    write_all(tmp_path)
    for name, expected in [
        ("mds-zstd", 'fl.mds("mds-zstd")'),
        ("mds/index.json", 'fl.mds("mds")'),
        ("array_record", 'fl.array_record("array_record")'),
        ("arrow/2.arrow", 'fl.arrow("arrow/2.arrow")'),
        ("rows", 'fl.csv("rows")'),
    ]:
        assert expected in inspected(name)[0]
    for table in tmp_path.glob("pets/*.csv"):
        table.unlink()
    for is_zipped in (False, True):
        if is_zipped:
            zipped(tmp_path / "pets/train"), zipped(tmp_path / "pets/test")
        said, batch = inspected("pets")
        assert "with no labels" in said and list(batch) == ["image"]
        assert sorted(numbers(batch["image"])) == [*range(12)]


def test_index_scans_a_csv(tmp_path, capsys):
    run_index([str(write_pets(tmp_path / "pets"))], None, None, 0, False)
    assert "Indexed 12 samples in 1 file" in capsys.readouterr().out

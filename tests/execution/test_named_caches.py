"""A named cache or filter serves a later run only with what that run would have made."""

import functools
import os
import subprocess
import sys
import types
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import feedline as fl
from support import counter, frozen, ids, number_files, number_stream, numbers, run


@pytest.fixture(autouse=True)
def own_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("FEEDLINE_CACHE", str(tmp_path / "cache"))


@pytest.fixture
def computed(tmp_path):
    """A stage that notes its samples, and the ids that it has had since it was last asked."""
    noting, noted = counter(tmp_path / "notes")

    def since():
        found = noted()
        (tmp_path / "notes").unlink(missing_ok=True)
        return found

    return noting, since


def edit(path, data):
    """As `cp -p` would leave it: with the same size and the same date of writing."""
    before = path.stat()
    assert len(data) == before.st_size
    while path.stat().st_ctime_ns == before.st_ctime_ns:
        path.write_bytes(data)
        os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))


def values(data, **options):
    return [sample["value"] for sample in run(data, **options)]


def test_it_outlives_a_loader_only_under_a_name(tmp_path, computed):
    noting, since = computed
    data = numbers(2).map(noting)
    run(data.cache(), workers=1), run(data.cache())
    assert since() == [0, 0, 1, 1]
    assert sum(p.stat().st_size for p in (tmp_path / "cache").rglob("*") if p.is_file()) < 1000
    run(data.cache(name="n"), workers=1), run(data.cache(name="n").shuffle().repeat(2))
    assert since() == [0, 1]
    run(data.cache(name="other")), run(data.cache(name="n"), seed=1)
    assert since() == [0, 0, 1, 1]


def times(sample, by):
    return {"value": int(sample["id"]) * by}


class Times:
    def __init__(self, by):
        self.by, self.unseeded = by, np.random.default_rng()

    def __call__(self, sample):
        return times(sample, self.by)


def from_text(text):
    exec(text, variables := {"times": times, "os": os})
    return variables["f"]


def in_array(by):
    table = np.array([0, by])
    return lambda sample: {"value": int(table[sample["id"]])}


def in_long_list(by):
    table = [(str(n), {"by": 0}) for n in range(999)] + [("last", types.SimpleNamespace(by=by))]
    return lambda sample: times(sample, table[-1][1].by)


def in_environment(by):
    os.environ["TIMES_BY"] = str(by)
    return lambda sample: times(sample, int(os.environ["TIMES_BY"]))


@pytest.mark.parametrize(
    "function",
    [
        lambda by: lambda sample: times(sample, by),
        lambda by: lambda sample, by=by: times(sample, by),
        lambda by: functools.partial(times, by=by),
        lambda by: from_text(f"f = lambda s: times(s, {by})"),
        lambda by: from_text(f"BY = {by}\ng = lambda s: times(s, BY)\nf = lambda s: g(s)"),
        Times,
        in_array,
        in_long_list,
        in_environment,
    ],
)
def test_other_code_and_other_values_are_noticed(function, computed, monkeypatch):
    monkeypatch.setenv("TIMES_BY", "")
    noting, since = computed
    for by, made in (10, [0, 1]), (10, []), (20, [0, 1]), (10, []):
        data = numbers(2).map(noting).map(function(by))
        assert values(data.cache(name="n")) == [0, by]
        assert since() == made
        assert values(data.filter(lambda s: s["value"] < 15, name="n")) == (
            [0, 10] if by == 10 else [0]
        )
        since()


def test_values_count_as_they_are_when_the_loader_starts():
    settings = types.SimpleNamespace(by=1)
    data = numbers(2).map(lambda sample: times(sample, settings.by)).cache(name="n")
    assert values(data) == [0, 1]
    settings.by = 2
    assert values(data) == [0, 2]


def test_another_release_of_a_package_is_noticed(computed, monkeypatch):
    noting, since = computed
    data = numbers(1).map(noting).map(lambda sample: np.size(0)).cache(name="n")
    run(data)
    monkeypatch.setattr(np, "__version__", np.__version__ + "1")
    run(data)
    assert since() == [0, 0]


def test_a_script_finds_it_again_until_a_module_that_it_imports_late_is_edited(tmp_path):
    (tmp_path / "train.py").write_text("""
import feedline as fl
def scaled(n):
    import helper
    print("computing")
    return n * helper.BY * (2 if "a" in {"a", "b"} else 0)
print(list(fl.Loader(fl.source([1]).map(scaled).cache(name="n"), workers=0)))
""")

    def output(by):
        (tmp_path / "helper.py").write_text(f"BY = {by}")
        return subprocess.check_output([sys.executable, "-B", "train.py"], cwd=tmp_path).split()

    assert [output(1), output(1), output(2)] == [
        [b"computing", b"[2]"],
        [b"[2]"],
        [b"computing", b"[4]"],
    ]


def test_the_stages_settings_and_the_data_in_memory_are_noticed(tmp_path):
    train, held = number_stream(number_files(tmp_path, [50])).split([0.8, 0.2])
    assert [run(part.cache(name="one")) for part in (train, held)] == [run(train), run(held)]
    images = fl.arrays({"image": np.zeros((2, 9, 9, 3), np.uint8)})
    for size in (4, 2):
        data = images.decode_image("image", fl.image.CenterCrop(size)).cache(name="one")
        assert run(data)[0]["image"].shape == (size, size, 3)
    for value in (1, 2):
        assert run(fl.source([np.array([value])]).cache(name="one")) == [value]
        rows = fl.arrays({"value": [0, value, *[0] * 9999]})  # Its digest leaves that row out.
        assert values(rows.take(2).cache(name="one")) == [0, value]
    for remainder in ("drop", "pad"):
        data = numbers(5).batch(2, remainder=remainder)
        assert frozen(run(data.cache(name="one"))) == frozen(run(data))


ENDINGS = {
    "samples": lambda data: data.cache(name="n"),
    "steps": lambda data: data.batch(2).cache(name="n"),
    "rows": lambda data: data.pack("value", 3).cache(name="n"),
    "verdicts": lambda data: data.filter(lambda s: max(s["value"]) < 5, name="n"),
    "after a cache": lambda data: data.cache().filter(lambda s: max(s["value"]) < 5, name="n"),
    "after a named one": lambda data: data.cache(name="first").map(dict).cache(name="n"),
}


def in_lines(paths):
    return fl.text_lines(paths).map(lambda sample: {"value": [int(sample["text"])]})


def through_read(paths):
    data = fl.source([{"value": str(path)} for path in paths]).read("value")
    return data.map(lambda sample: {"value": [int(sample["value"])]})


def opened(paths):
    return fl.source(paths).map(lambda path: {"value": [int(path.read_text())]})


def mapped(paths):
    columns = {n: np.memmap(path, np.uint8, "r") for n, path in enumerate(paths)}
    return fl.arrays(columns).map(lambda s: {"value": [int(n) - 48 for n in s.values()]})


@pytest.mark.parametrize("ending", ENDINGS)
@pytest.mark.parametrize("source", [in_lines, through_read, opened, mapped])
def test_an_edit_that_keeps_size_and_date_is_noticed(source, ending, tmp_path):
    paths = [tmp_path / f"{n}.txt" for n in range(4)]
    for n, path in enumerate(paths):
        path.write_text(str(n))
    if ending == "after a named one":  # So that the second is made from the first's entries.
        run(source(paths).cache(name="first"))
    before = frozen(run(ENDINGS[ending](source(paths))))
    edit(paths[2], b"7")
    after = frozen(run(ENDINGS[ending](source(paths))))
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("FEEDLINE_CACHE_SIZE", "0")
        assert before != after == frozen(run(ENDINGS[ending](source(paths))))


@pytest.mark.parametrize("workers", [0, 2])
def test_only_what_was_made_from_the_edited_file_is_made_again(tmp_path, computed, workers):
    noting, since = computed
    for n in range(4):
        Image.new("L", (2, 2), n).save(tmp_path / f"{n}.bmp")
    files = fl.source([{"id": n, "image": f"{n}.bmp"} for n in range(4)]).map(noting)
    data = files.read("image", tmp_path).decode_image("image").cache(name="n").batch(4)
    run(data, workers=workers), since()
    edit(tmp_path / "1.bmp", (tmp_path / "3.bmp").read_bytes())
    for made in [1], []:
        assert run(data)[0]["image"][:, 0, 0, 0].tolist() == [0, 3, 2, 3]
        assert since() == made


def test_a_dataset_that_opens_its_own_pictures_keeps_its_cache(tmp_path, computed):
    noting, since = computed
    Image.new("L", (9, 9), 5).save(path := tmp_path / "a.png")
    data = numbers(3).map(noting).map(lambda _: Image.open(path).convert("RGB")).cache(name="n")
    assert frozen(run(data, workers=1)) == frozen(run(data))
    assert since() == [0, 1, 2]


class Vocabulary:
    def __init__(self, path):
        self.path, self.loaded = path, None

    def __call__(self, sample):
        self.loaded = self.loaded or (self.path.read_text())
        return {"value": self.loaded}


def test_a_file_that_was_read_once_counts_for_all_later_samples(tmp_path):
    (path := tmp_path / "words").write_text("a")
    for word in "ab":
        data = numbers(6).map(Vocabulary(path)).cache(name="n").shuffle().batch(2)
        assert values(data) == [[word] * 2] * 3
        edit(path, b"b")


def test_a_relative_name_is_another_file_in_another_working_folder(tmp_path, monkeypatch):
    data = fl.source(["a.txt"]).map(lambda name: Path(name).read_text()).cache(name="n")
    for text in "one", "two":
        (tmp_path / text).mkdir()
        (tmp_path / text / "a.txt").write_text(text)
        monkeypatch.chdir(tmp_path / text)
        assert run(data) == [text]


def test_a_tokenizers_threads_are_not_taken_for_unseen_reads(tmp_path):
    program = """
import feedline as fl, tokenizers
words = tokenizers.Tokenizer(tokenizers.models.WordLevel({"a": 7}, "a"))
data = fl.source(["a"]).map(lambda text: words.encode_batch([text, text])[0].ids[0])
print(list(fl.Loader(data.cache(name="n"), workers=0)))
"""
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, cwd=tmp_path)
    assert (done.stdout, done.stderr) == (b"[7]\n", b"")


def test_a_new_file_in_a_folder_that_was_listed_is_noticed(tmp_path):
    (folder := tmp_path / "frames").mkdir()
    data = fl.source([folder]).map(lambda each: len(os.listdir(each))).cache(name="n")
    assert run(data) == [0]
    (folder / "0.png").touch()
    assert run(data) == [1]


def test_a_stream_notices_its_file_and_what_its_reader_opens(tmp_path, computed):
    noting, since = computed
    (path,) = number_files(tmp_path, [2])
    (more := tmp_path / "more").write_text("1")

    def reader(file):
        return [{"id": int(line)} for line in file] * int(more.read_text())

    data = fl.files(path, reader).map(noting).cache(name="n")
    assert ids(run(data)) == ids(run(data)) == since() == [0, 1]
    edit(path, b"7\n8\n")
    assert ids(run(data)) == [7, 8]
    edit(more, b"2")
    assert ids(run(data)) == [7, 8, 7, 8]


def by_a_command(path):
    return fl.text_lines(f"pipe:cat {path}").map(lambda sample: int(sample["text"]))


def by_a_program(path):
    return fl.source([path]).map(lambda each: int(subprocess.check_output(["cat", each])))


def by_compiled_code(path):
    import pyarrow

    return fl.source([str(path)]).map(lambda each: int(pyarrow.OSFile(each).read()))


@pytest.mark.parametrize("source", [by_a_command, by_a_program, by_compiled_code])
def test_what_cannot_be_shown_to_be_current_lasts_for_one_run(source, tmp_path, computed, caplog):
    noting, since = computed
    for value in 1, 2:
        (path := tmp_path / "value").write_text(str(value))
        data = source(path).map(lambda n: noting({"id": n})).cache(name="n")
        assert ids(run(data, epochs=3)) == [value] * 3
        assert since() == [value]
    assert caplog.text.count("for this run only") == 2


def test_what_can_no_longer_be_read_is_made_again_once(computed, monkeypatch):
    noting, since = computed
    monkeypatch.setitem(sys.modules, "earlier", module := types.ModuleType("earlier"))

    def boxed(_):
        return sys.modules["earlier"].kinds[0]()

    for name in "Box", "Crate", "Crate":
        vars(module).pop("Box", None)
        module.kinds = [vars(module).setdefault(name, type(name, (), {"__module__": "earlier"}))]
        data = numbers(1).map(noting).map(boxed).cache(name="n").map(lambda b: type(b).__name__)
        assert run(data) == [name]
    assert since() == [0, 0]

"""A trainer changes its dataset, or what its functions use, between two loops."""

import fractions
import functools
import importlib
import itertools
import operator
import os
import sys
import threading

import numpy as np
import pytest

import feedline as fl
from support import counter, ids, numbers, run


class Curriculum:
    epoch, size = 0, 4

    def set_epoch(self, epoch):
        self.epoch = epoch

    def __len__(self):
        return self.size

    def __getitem__(self, index):
        return self.epoch


def epoch_of(loader):
    (value,) = np.unique(list(loader)).tolist()
    return value


def test_set_epoch_reaches_the_workers(anywhere):
    dataset = Curriculum()
    with fl.Loader(fl.source(dataset).shuffle().batch(2), **anywhere) as loader:
        assert len(loader) == 2  # The workers have their copy already.
        for epoch in (5, 6):
            dataset.set_epoch(epoch)
            assert epoch_of(loader) == epoch


@pytest.fixture(scope="module")
def own_folder(tmp_path_factory):
    """One for all tests, since each search path needs a forker of its own."""
    with pytest.MonkeyPatch.context() as patch:
        patch.syspath_prepend(folder := tmp_path_factory.mktemp("modules"))
        yield folder


@pytest.fixture
def imported(own_folder):
    """Writes a module of the user's, and imports it until the test ends."""
    names = []

    def write_and_import(name, text):
        (own_folder / f"{name}.py").write_text(text)
        importlib.invalidate_caches()
        names.append(name)
        return importlib.import_module(name)

    yield write_and_import
    for name in names:
        del sys.modules[name]


@pytest.fixture
def module(imported):
    return imported(
        "recipe_settings",
        "import dataclasses, threading\n"
        "library = threading.local()\n"
        "@dataclasses.dataclass\n"
        "class Config:\n"
        "    step: int = 0\n"
        "class Schedule:\n"
        "    step = 0\n"
        "config, step = Config(), 0\n"
        "_step, _table = 0, {'step': 0}\n"
        "def configure(step):\n"
        "    global _step\n"
        "    _step = _table['step'] = step\n"
        "_is_ready, _done, _state = False, set(), {'ready': False}\n"
        "def set_up():\n"
        "    global _is_ready\n"
        "    _is_ready, library.a = True, 0\n"
        "def lazily():\n"
        "    if not _is_ready:\n"
        "        set_up()\n"
        "    if 'b' not in _done:\n"
        "        library.b = _done.add('b') or 0\n"
        "    if not _state['ready']:\n"
        "        _state['ready'], library.c = True, 0\n"
        "    return library.a + library.b + library.c\n"
        "def total():\n"
        "    return config.step + Schedule.step + step + _step * _table['step'] + lazily()\n",
    )


def test_no_other_change_is_ignored(module):
    array, captured, total = np.zeros(4, int), {"step": 0}, module.total
    data = fl.arrays(array).map(lambda n: n + captured["step"] + total()).batch(2)
    module.lazily()  # What has been set up here must be set up again in a worker.
    changes = [
        lambda: setattr(module.config, "step", 1),
        lambda: setattr(module.Schedule, "step", 1),
        lambda: setattr(module, "step", 1),
        lambda: module.configure(1),
        lambda: captured.update(step=1),
        lambda: array.fill(1),
    ]
    with fl.Loader(data, workers=1) as loader:
        for count, change in enumerate(changes, 1):
            change()
            assert epoch_of(loader) == count


@pytest.fixture
def recipe(imported):
    return imported(
        "recipe_parts",
        "import fractions, functools, operator, threading\n"
        "import numpy as np\n"
        "lock, table, unused = threading.Lock(), np.zeros(200_000, int), None\n"
        "scale, transform = fractions.Fraction(1), functools.partial(operator.add, 0)\n"
        "def offset():\n"
        "    return 0\n"
        "class Steps:\n"
        "    @staticmethod\n"
        "    def last(n):\n"
        "        return n\n"
        "class Holder:\n"
        "    def first(self, _):\n"
        "        return self.table[0]\n"
        "def lazy(n):\n"
        "    global unused\n"
        "    if unused is None:\n"
        "        unused = np.zeros(70 << 20, np.uint8)\n"
        "    return unused[n]\n"
        "def total(n):\n"
        "    with lock:\n"
        "        return Steps.last(int(transform(n) + offset() + table[0] + scale - 1))\n",
    )


def test_a_function_or_a_librarys_object_that_is_replaced_reaches_the_workers(recipe):
    library = type("Model", (), {"__module__": "json", "__reduce__": lambda _: (os.abort, ())})
    recipe.unused = library()  # It would end a worker that got it.
    changes = [
        (recipe, "transform", functools.partial(operator.add, 1)),
        (recipe, "offset", lambda: 1),
        (recipe, "scale", fractions.Fraction(2)),
        (recipe, "table", np.ones(200_000, int)),
        (recipe.Steps, "last", staticmethod(lambda n: n + 1)),
    ]
    with fl.Loader(fl.arrays(np.zeros(4, int)).map(recipe.total).batch(2), workers=1) as loader:
        for count, change in enumerate(changes, 1):
            setattr(*change)
            assert epoch_of(loader) == count


def test_a_replaced_value_reaches_the_workers_from_among_many_parts(recipe):
    recipe.scale = fractions.Fraction(2)
    parts = [abs] * 300 + [recipe.total]
    assert run(fl.source([0]).map(lambda n: parts[-1](n)), workers=1) == [1]


def test_a_replaced_array_that_is_too_large_to_send_is_refused(recipe):
    recipe.table = np.zeros(70 << 20, np.uint8)
    with pytest.raises(fl.FeedlineError, match=r"recipe_parts\.table has other arrays"):
        run(fl.arrays(np.zeros(4, int)).map(recipe.total), workers=1)


def test_a_replaced_value_that_cannot_be_pickled_is_refused(recipe):
    recipe.lock = threading.Condition()
    with pytest.raises(fl.FeedlineError, match=r"recipe_parts\.lock has another value"):
        run(fl.arrays(np.zeros(4, int)).map(recipe.total), workers=1)


def test_a_large_value_that_is_made_at_its_first_use_is_made_again(recipe):
    assert recipe.lazy(0) == 0
    assert run(fl.arrays(np.zeros(2, int)).map(recipe.lazy), workers=1) == [0, 0]


def test_a_variable_is_not_used_just_because_an_attribute_has_its_name(recipe):
    holder = recipe.Holder()
    holder.table = recipe.table = np.zeros(70 << 20, np.uint8)
    assert run(fl.arrays(np.zeros(2, int)).map(holder.first), workers=1) == [0, 0]


def test_workers_stay_while_nothing_changes():
    rng, table = np.random.default_rng(), {"x": np.ones((3, 3)).T, "names": {"a", "b"}}
    data = numbers(4).map(lambda _: os.getpid() if rng.random() < len(table) else 0).batch(2)
    with fl.Loader(data, workers=1) as loader:
        assert epoch_of(loader) == epoch_of(loader) == epoch_of(loader)


@pytest.mark.parametrize("workers", [0, 1])
def test_another_length_is_refused(workers):
    dataset = Curriculum()
    with fl.Loader(fl.source(dataset).batch(2), workers=workers) as loader:
        list(loader)
        dataset.size = 6
        with pytest.raises(fl.FeedlineError, match=r"had 4 samples, and now has 6.*new loader"):
            list(loader)


@pytest.mark.parametrize("workers", [0, 1])
def test_a_cache_is_filled_again_only_if_what_lies_before_it_has_changed(workers, tmp_path):
    noting, noted = counter(tmp_path / "notes")
    before, after = [1], [0]
    data = numbers(2).map(noting).map(lambda s: s["id"] + before[0]).cache()
    with fl.Loader(data.map(lambda n: n + after[0]), workers=workers) as loader:
        assert list(loader) == [1, 2]
        after[0] = 10
        assert list(loader) == [11, 12] and noted() == [0, 1]
        before[0] = 5
        assert list(loader) == [15, 16]


@pytest.mark.parametrize("workers", [0, 1])
def test_a_filter_that_has_changed_measures_again(workers):
    limit = [2]
    with fl.Loader(numbers(9).filter(lambda s: s["id"] < limit[0]), workers=workers) as loader:
        assert ids(loader) == [0, 1]
        limit[0] = 4
        assert ids(loader) == [0, 1, 2, 3] and len(loader) == 4


def test_a_filter_cannot_change_within_an_epoch():
    limit = [2]
    with fl.Loader(numbers(9).filter(lambda s: s["id"] < limit[0]).repeat(), workers=0) as loader:
        assert ids(itertools.islice(loader, 3)) == [0, 1, 0]
        limit[0] = 4
        for _ in range(2):
            with pytest.raises(fl.FeedlineError, match="undo the change"):
                iter(loader)
        limit[0] = 2
        assert ids(itertools.islice(loader, 2)) == [1, 0]

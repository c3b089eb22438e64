"""What users' functions hold and do: buffers, generators, and reads that fail."""

import dataclasses
import errno
import functools
import http.server
import io
import random
import subprocess
import sys
import threading
import urllib.request

import numpy as np
import pytest
from PIL import Image

import feedline as fl
from support import frozen, ids, number_files, numbers, run


@dataclasses.dataclass
class Box:
    content: np.ndarray


def reusing(kind):
    """A function that fills one buffer again and again, and one that reads the number back."""
    array, fields, canvas = np.zeros(2, np.uint8), {}, Image.new("L", (2, 2))
    raw, listed = bytearray(1), [0]

    def fill(sample):
        n = int(sample["id"])
        array[:], fields["id"], raw[0], listed[0] = n, n, n, n
        canvas.paste(n, (0, 0, 2, 2))
        sample["x"] = array
        return {
            "array": (array,),
            "view": {"x": array[:1]},
            "dict": fields,
            "in place": sample,
            "picture": canvas,
            "memory": memoryview(raw),
            "list": listed,
            "dataclass": Box(array),
        }[kind]

    def read(value):
        value = next(reversed(value.values())) if isinstance(value, dict) else value
        return {"id": int(np.ravel(getattr(value, "content", value))[0])}

    return fill, read


@pytest.mark.parametrize("on_error", ["raise", "replace"])
@pytest.mark.parametrize(
    "kind", ["array", "view", "dict", "in place", "picture", "memory", "list", "dataclass"]
)
def test_a_reused_buffer_is_harmless(kind, on_error):
    fill, read = reusing(kind)
    data = numbers(8).map(fill).map(read).batch(4)
    assert ids(run(data, on_error=on_error)) == [[0, 1, 2, 3], [4, 5, 6, 7]]


def test_a_later_stage_cannot_change_what_a_function_keeps():
    torch = pytest.importorskip("torch")
    kept = torch.zeros(1)
    data = numbers(4).map(lambda _: kept).map(lambda t: t.add_(1)).batch(2)
    data = data.map(lambda batch: (batch, kept)).map(lambda pair: pair[1].add_(1) + pair[0][0])
    assert np.ravel(run(data)).tolist() == [2, 2]


MODULE_RNG = np.random.default_rng(0)


def from_the_module():
    return MODULE_RNG.random()


class Lazy:
    rng = None

    def __call__(self):
        self.rng = self.rng or np.random.default_rng()
        return self.rng.random()


class Slotted:
    __slots__ = ("rng",)

    def __init__(self):
        self.rng = random.Random()


@functools.cache
def made_once():
    return np.random.default_rng(0)


@functools.lru_cache(2)
def made_for(seed):
    return random.Random(seed)


class Holder:
    """Every kind of generator, in every kind of place."""

    of_the_class = np.random.RandomState(0)

    def __init__(self):
        self.lazy, self.slotted = Lazy(), Slotted()
        self.many = [{"rng": random.Random(0)} for _ in range(300)]
        self.draws = [
            np.random.default_rng(0).random,
            np.random.Generator(np.random.Philox(0)).random,
            np.random.RandomState(np.random.PCG64(0)).rand,
            functools.partial(random.Random(0).uniform, 0, 1),
            lambda rng=np.random.default_rng(0): rng.random(),  # noqa: B008
            lambda rng=np.random.default_rng(0): rng.spawn(1)[0].random(),  # noqa: B008
            lambda: made_once().random(),
            lambda: made_for(0).random(),
        ]

    def __call__(self, *_):
        own = (self.of_the_class, self.slotted.rng, self.many[-1]["rng"])
        draws = [*self.draws, self.lazy, from_the_module, *(rng.random for rng in own)]
        return {"x": np.array([draw() for draw in draws])}

    __getitem__ = __call__

    def __len__(self):
        return 4


@functools.cache
def draws(size, **options):
    data = fl.concat([fl.source(Holder()), numbers(4).map(Holder(), seed_globals=False)])
    return np.concatenate([batch["x"] for batch in run(data.batch(size), 2, **options)])


def test_generators_that_code_holds_are_seeded_for_each_sample(anywhere):
    expected = draws(8)
    assert len(np.unique(expected)) == expected.size == 16 * 13
    assert (draws(2, **anywhere) == expected).all()
    assert not np.isin(draws(8, seed=1), expected).any()


def test_the_trainers_own_generators_are_left_as_they_were():
    torch = pytest.importorskip("torch")
    ours, theirs = torch.Generator().manual_seed(1), np.random.default_rng(1)
    data = numbers(8).map(lambda _: (torch.rand(1, generator=ours), theirs.random())).batch(4)
    assert frozen(run(data)) == frozen(run(data))
    assert torch.rand(1, generator=ours) == torch.rand(
        1, generator=torch.Generator().manual_seed(1)
    )
    assert theirs.random() == np.random.default_rng(1).random()


def test_a_readers_own_generator_is_seeded_for_each_file(tmp_path):
    rng = random.Random()
    data = fl.files(number_files(tmp_path, [3, 3]), lambda file: (rng.random() for _ in file))
    assert run(data) == run(data, workers=2) and len(set(run(data, epochs=2))) == 12


@pytest.mark.parametrize(
    ("change", "marks"),
    [
        (lambda b: {"x": b["id"]}, [1, 0, 0, 0]),
        (lambda b: {"x": {"y": b["id"].reshape(2, 2)}}, [1, 0, 0, 0]),
        (lambda b: {"x": b["id"][b["__valid__"]]}, [1]),
        (lambda b: {**b, "__valid__": ~b["__valid__"]}, [0, 1, 1, 1]),
        (lambda b: {"x": b["id"] * b.pop("__valid__")}, None),
    ],
)
def test_padding_stays_marked_unless_the_mark_is_taken(change, marks):
    for data in (numbers(5), numbers(5).flat_map(lambda sample: [sample])):
        last = run(data.batch(4, remainder="pad").map(change).map(dict))[-1]
        assert (last["__valid__"].tolist() if "__valid__" in last else None) == marks


def test_a_tuple_must_carry_the_marks():
    data = numbers(5).batch(4, remainder="pad")
    with pytest.raises(fl.FeedlineError, match=r"no place for __valid__.*batch\.pop"):
        run(data.map(lambda b: (b["id"], b["id"] + 7)))
    last = run(data.map(lambda b: (b["id"], b["__valid__"].astype("f4"))))[-1]
    assert last[1].tolist() == [1, 0, 0, 0]


@pytest.fixture
def flaky_server():
    """Answers 503 to the first request for each number, and for ever to 99."""
    asked = set()

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            self.send_response(200 if self.path in asked - {"/99"} else 503)
            asked.add(self.path)
            self.end_headers()
            self.wfile.write(self.path[1:].encode())

        def log_message(self, *_):
            pass

    with http.server.HTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        yield f"http://127.0.0.1:{server.server_port}"
        server.shutdown()


@pytest.mark.parametrize("on_error", ["raise", "mask"])
def test_a_passing_fault_is_tried_again_and_makes_no_sample_bad(
    flaky_server, on_error, monkeypatch
):
    monkeypatch.setenv("FEEDLINE_IO_RETRIES", "1")

    def fetch(sample):
        sample["calls"] += 1
        with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(
            f"{flaky_server}/{sample['id']}"
        ) as reply:
            return {**sample, "id": int(reply.read())}

    data = fl.arrays({"id": np.array([0, 1, 2, 99]), "calls": np.zeros((4, 1))}).map(fetch)
    (batch,) = run(data.take(3).batch(3), on_error=on_error)
    assert batch["id"].tolist() == [0, 1, 2] and (batch["calls"] == 1).all()
    with pytest.raises(fl.FeedlineError, match=r"(?s)503.*No sample is replaced"):
        run(data.batch(4), on_error=on_error)


def wrapped(kind):
    try:
        raise ConnectionResetError
    except OSError as error:
        raise kind("no picture") from error


def raising(error):
    raise error


def cut_picture():
    Image.effect_noise((64, 64), 50).save(file := io.BytesIO(), "PNG")
    Image.open(io.BytesIO(file.getvalue()[:200])).load()


@pytest.mark.parametrize(
    ("fail", "is_bad"),
    [
        (lambda: raising(OSError(errno.ESTALE, "Stale file handle")), False),
        (lambda: raising(TimeoutError()), False),
        (lambda: raising(OSError("the client gave up")), False),
        (lambda: Image.open("/no/such/picture.png"), False),
        (lambda: wrapped(RuntimeError), False),
        (lambda: wrapped(ValueError), True),
        (lambda: Image.open(io.BytesIO(b"no picture")), True),
        (cut_picture, True),
    ],
)
def test_only_its_own_contents_make_a_sample_bad(fail, is_bad, monkeypatch):
    monkeypatch.setenv("FEEDLINE_IO_RETRIES", "0")
    data = numbers(4).map(lambda sample: fail() if sample["id"] == 2 else sample)
    for pipeline in (data.batch(4), data.filter(bool).batch(4)):
        if is_bad:
            assert 2 not in ids(run(pipeline, on_error="replace"))[0]
        else:
            with pytest.raises(fl.FeedlineError, match="No sample is replaced"):
                run(pipeline, on_error="replace")


def test_a_scripts_cached_function_reaches_the_workers():
    program = """
import functools, feedline as fl
@functools.cache
def total(n):
    return n and n + total(n - 1)
print(list(fl.Loader(fl.source([3, 4]).map(total), workers=1)))
"""
    assert subprocess.check_output([sys.executable, "-c", program], text=True) == "[6, 10]\n"

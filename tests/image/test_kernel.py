import itertools
import random
import subprocess
import sysconfig
import threading
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from feedline.image import _kernel, edits, values
from feedline.image.geometry import Levels
from feedline.image.jpeg import open_jpeg
from image.pictures import FILTERS, difference, jpegs_of_every_kind, noise

HERE = Path(__file__).parent
KERNEL = HERE.parents[1] / "src" / "feedline" / "image" / "kernel"
STRICT = ["-std=c11", "-Wall", "-Wextra", "-Werror"]


def resample(source, y, x, interpolation, flip=False, path=None):
    target = np.empty((y[3], x[3], source.shape[2]), np.uint8)
    _kernel.resample(source, target, y, x, interpolation, flip, path)
    return target


@pytest.fixture(scope="module")
def jobs():
    """Single pixels, extreme ratios, and every remainder of a vector's width."""
    rng = random.Random(0)

    def part(length, scaled):
        first = rng.randrange(scaled)
        return length, scaled, first, rng.randint(1, min(scaled - first, 300))

    edges = [(n, m, 0, m) for n, m in itertools.product([1, 2, 3, 5, 33], repeat=2)]
    extremes = [(70_000, 1, 0, 1), (9_000, 7, 0, 7), (1, 3_000, 0, 3_000)]
    extremes += [part(3, _kernel.MAX_SIDE), part(_kernel.MAX_SIDE, _kernel.MAX_SIDE - 1)]
    pairs = list(itertools.product(edges, repeat=2))
    for extreme, edge in itertools.product(extremes, edges[::3]):
        pairs += [(extreme, edge), (edge, extreme)]
    for width in range(1, 100):
        pairs += [(part(40, 17), (rng.randint(1, 300), width, 0, width))]
    pairs += [[part(rng.randint(1, 300), rng.randint(1, 300)) for _ in "yx"] for _ in range(300)]

    pairs = [[(*axis, 1, 0) for axis in pair] for pair in pairs]
    for pitch, _ in itertools.product([2, 4, 8], range(40)):
        sides = [rng.randint(1, 40) for _ in "yx"]
        axes = [part(rng.randint(pitch * side, 3 * pitch * side), side) for side in sides]
        pairs.append([(*axis, pitch, rng.randrange(pitch)) for axis in axes])

    made = []
    for seed, (y, x) in enumerate(pairs):
        interpolation = rng.choice(list(FILTERS))
        shape = [_kernel.reach(axis, interpolation)[1] for axis in (y, x)]
        source = noise(*shape, rng.choice([1, 3, 3, 4]), seed=seed)
        source = source // 128 * 255 if seed % 2 else source  # Hard edges make cubics overshoot.
        made.append((source, y, x, interpolation, rng.random() < 0.5))
    return made


@pytest.fixture(scope="module")
def crops():
    """Jobs, of which some have a damaged file and some a damaged table."""
    rng, made = random.Random(0), []

    def damaged(data):
        place = rng.randrange(len(data))
        return data[:place] + rng.randbytes(1) + data[place + 1 :]

    for sound in jpegs_of_every_kind():
        (height, width), right = open_jpeg(sound).size, _kernel.seek_table(sound)
        top, left = rng.randrange(0, height, 32), rng.randrange(0, width, 32)
        box = top, left, rng.randint(1, height - top), rng.randint(1, width - left)
        cut = sound[: rng.randrange(len(sound))] + b"\xff\xd9"
        jobs = [(sound, right), (damaged(sound), right), (cut, right), (sound, damaged(right))]
        made += [(data, table, box) for data, table in jobs]
    return made


SIZES = [*itertools.product(range(1, 8), repeat=2), *((3, n) for n in range(8, 100)), (130, 131)]


@pytest.fixture(scope="module")
def retouches():
    """What the driver reads, and what the portable path makes of it."""
    rng, given, expected = random.Random(0), [], []
    tops = [edits.MAX_FACTOR] * 4 + [1, 256, 256, 8, 0, 0]
    for size, kind in itertools.product(SIZES, range(12)):
        if kind < 10:
            amount = rng.choice([0, tops[kind], min(tops[kind], 2) * rng.random()])
            chosen = [
                edits.edit("", kind, amount if kind <= edits.HUE else rng.randint(0, tops[kind]))
            ]
        else:
            radii = rng.choice([0, 1, 11, edits.MAX_RADIUS]), rng.choice([0, 4, edits.MAX_RADIUS])
            chosen = [edits.blur("", rng.choice([0.1, 2, 99]), radii)] * (11 - kind)
        channels, is_planar = rng.choice([1, 3, 3, 4]), rng.random() < 0.5
        dtype, code = rng.choice(["uint8", "float16", "float32"]), b"".join(e.code for e in chosen)
        if size == SIZES[-1] and kind % 2:  # Large planes of floats have their own loop.
            dtype, is_planar = "float32", True
        source = noise(*size, channels, seed=kind) // (step := rng.choice([1, 1, 255])) * step
        levels = values.for_kernel(Levels((0.4,), (0.3,), dtype), channels) * (dtype != "uint8")
        out = np.empty((channels, *size) if is_planar else source.shape, dtype)
        _kernel.retouch(
            source, out.transpose(1, 2, 0) if is_planar else out, code, levels, "portable"
        )
        numbers = [*source.shape, out.itemsize, is_planar, len(code), len(levels)]
        given += [np.int64(numbers).tobytes(), source.tobytes(), code, levels]
        expected.append(out.tobytes())
    return b"".join(given), b"".join(expected)


@pytest.fixture(scope="module")
def warps():
    rng, given, expected = random.Random(0), [], []
    for size, radius, reach in itertools.product(SIZES, range(3), [2**31, 2**33, 2**63 - 1]):
        channels = rng.choice([1, 3, 4] if radius else [1, 2, 3, 4, 8])
        source = noise(*size, channels) // (step := rng.choice([1, 255])) * step
        out, fill = np.empty((*rng.choice(SIZES), channels), np.uint8), rng.randbytes(channels)
        x, y = (
            (rng.randrange(n << 32), *(rng.randint(-reach, reach) for _ in "ij"))
            for n in size[::-1]
        )
        picks = [
            np.int64(rng.choices(range(-1, n + 1), k=k))
            for n, k in zip(size, out.shape, strict=False)
        ]
        numbers = np.int64([*size, *out.shape, radius, *x, *y])
        given += [numbers.tobytes(), source.tobytes(), fill, *map(bytes, picks)]
        _kernel.warp(source, out, x, y, radius, fill, "portable")
        expected.append(out.tobytes())
        _kernel.pick(source, out, *map(bytes, picks))
        expected.append(out.tobytes())
    return b"".join(given), b"".join(expected)


def spliced(data, table, box):
    return [_kernel.seek_table(data), _kernel.splice(data, table, box)]


def decoded(data, table, full):
    for pitch, given, channels in itertools.product([1, 2, 4, 8], [table, None], [1, 3]):
        box = *(n // pitch for n in full[:2]), *(-(-n // pitch) for n in full[2:])
        if _kernel.decode(data, given, box, out := np.empty((*box[2:], channels), np.uint8), pitch):
            yield out.tobytes()


def check_cropper(command, crops, crop):
    given = b"".join(
        np.array([*box, len(data), len(table)], np.int64).tobytes() + data + table
        for data, table, box in crops
    )
    expected = [result for job in crops for result in crop(*job) if result]
    assert len(expected) > 1200
    check_driver(command, given, b"".join(expected))


def check_driver(command, given, expected):
    result = subprocess.run(command, input=given, capture_output=True)
    assert (result.returncode, result.stderr.decode()) == (0, "")
    assert np.array_equal(np.frombuffer(result.stdout, np.uint8), np.frombuffer(expected, np.uint8))


def check_resampler(command, jobs):
    given = b"".join(
        np.array([*y, *x, source.shape[2], 1 + (name == "bicubic"), flip], np.int64).tobytes()
        + source.tobytes()
        for source, y, x, name, flip in jobs
    )
    check_driver(command, given, b"".join(resample(*job, "portable").tobytes() for job in jobs))


def build_driver(compiler, folder, *flags):
    sources = [path for path in KERNEL.glob("*.c") if path.name != "module.c"]
    command = [compiler, *STRICT, *flags, f"-I{KERNEL}", HERE / "driver.c", *sources]
    subprocess.run([*command, "-o", folder / "driver"], check=True)
    return folder / "driver"


def test_vector_paths_give_the_portable_bytes(jobs):
    *vector_paths, portable = _kernel.paths()
    if not vector_paths:
        pytest.skip("This processor has no vector path")
    for job, path in itertools.product(jobs, vector_paths):
        assert np.array_equal(resample(*job, path), resample(*job, portable)), job[1:]


def test_the_fastest_path_retouches_as_the_portable_one():
    """The sanitizers' build is not vectorised, and the module's is."""
    amounts = [0.6, 1.4, 1.9, 0.3, 0.37, 99, 50, 3, 0, 0]
    codes = [edits.edit("", *pair).code for pair in enumerate(amounts)]
    levels = values.for_kernel(Levels((0.4,), (0.3,), "float32"), 3)
    for code, width in itertools.product(
        [*codes, edits.blur("", 2, (4, 9)).code], range(1, 140, 3)
    ):
        source, outs = noise(5, width, 3) // 2 + width % 99, np.empty((2, 5, width, 3), np.float32)
        for out, path in zip(outs, [None, "portable"], strict=True):
            _kernel.retouch(source, out, code, levels, path)
        assert np.array_equal(*outs)


def test_large_planes_of_floats_start_and_end_anywhere():
    """They are written around the cache, in whole lines."""
    levels = values.for_kernel(Levels((0.4, 0.5, 0.6), (0.3,), "float32"), 3)
    for skip in range(17):
        source, outs = noise(70, 61 + skip, 3), np.zeros((2, 17_000), np.float32)
        for out, path in zip(outs, [None, "portable"], strict=True):
            planes = out[skip : skip + source.size].reshape(3, 70, -1)
            _kernel.retouch(source, planes.transpose(1, 2, 0), b"", levels, path)
        assert np.array_equal(*outs)


def test_flat_stays_flat_through_blurs_and_warps():
    for level in range(0, 256, 5):
        flat, out = np.full((9, 70, 3), level, np.uint8), np.empty((9, 70, 3), np.uint8)
        _kernel.retouch(flat, out, edits.blur("", 0.1 + level / 30, (99, 99)).code, b"")
        assert (out == level).all()
        for radius in (1, 2):
            _kernel.warp(flat, out, (0, 3**20, 5**9), (0, 7**10, 3**20), radius, bytes([level] * 3))
            assert (out == level).all()


def test_arm_gives_the_same_bytes(jobs, crops, retouches, warps, program, tmp_path):
    flags = ["-O3", "-static", "-ffp-contract=fast"]
    driver = build_driver(program("aarch64-linux-gnu-gcc"), tmp_path, *flags)
    for path in ("neon", "portable"):
        check_resampler([program("qemu-aarch64"), driver, path], jobs)
        check_driver([program("qemu-aarch64"), driver, path, "warp"], *warps)
    check_driver([program("qemu-aarch64"), driver, "neon", "retouch"], *retouches)
    check_cropper([program("qemu-aarch64"), driver, "splice"], crops, spliced)


def test_sanitizers_find_nothing(jobs, crops, retouches, warps, program, tmp_path):
    flags = ["-O0", "-g1", "-fsanitize=address,undefined,float-cast-overflow"]
    driver = build_driver(program("gcc"), tmp_path, *flags, "-fno-sanitize-recover=all")
    for path in _kernel.paths():
        check_resampler([driver, path], jobs)
        check_driver([driver, path, "retouch"], *retouches)
        check_driver([driver, path, "warp"], *warps)
    check_cropper([driver, "splice"], crops, spliced)
    if _kernel.DECODES:
        check_cropper([driver, "decode"], crops, decoded)


def test_the_module_compiles_without_warnings_on_the_stable_abi(program):
    flags = ["-fsyntax-only", "-DPy_LIMITED_API=0x030B0000", f"-I{sysconfig.get_path('include')}"]
    subprocess.run([program("gcc"), *STRICT, *flags, KERNEL / "module.c"], check=True)


def test_a_walk_stays_within_any_data_and_tables():
    for seed in range(300):
        tables = noise(2, 272, seed=seed)
        tables[:, :16] >>= seed % 8
        data = noise(seed, seed=seed).tobytes()
        done, bit = _kernel.walk(data, tables.tobytes(), 0, 2**62)
        assert 2 * done <= bit <= 8 * len(data)
    for tables, bit in [(b"", 0), (bytes(543), 0), (bytes(544), -1), (bytes(544), 99)]:
        with pytest.raises(ValueError, match="a walk needs"):
            _kernel.walk(b"data", tables, bit, 1)


def test_flat_stays_flat(jobs):
    for source, *rest in jobs:
        assert (resample(np.full_like(source, 255), *rest) == 255).all(), rest


@pytest.mark.parametrize("interpolation", FILTERS)
def test_any_ratio_matches_pillow(interpolation):
    for length, scaled in itertools.product([*range(1, 20), 255, 256, 4_001], repeat=2):
        row = noise(1, length, 3, seed=scaled) // 128 * 255
        ours = resample(row, (1, 1, 0, 1), (length, scaled, 0, scaled), interpolation)
        theirs = Image.fromarray(row).resize((scaled, 1), FILTERS[interpolation])
        assert difference(ours, theirs).max() <= 1, (length, scaled)


@pytest.mark.parametrize("interpolation", FILTERS)
@pytest.mark.parametrize("columns", [70, 400], ids=["down first", "across first"])
def test_a_window_is_exactly_that_part_of_the_whole(interpolation, columns):
    source = noise(90, columns, 3)
    whole = resample(source, (90, 31, 0, 31), (columns, 101, 0, 101), interpolation)
    for first in range(25):
        y, x = (90, 31, first, 7), (columns, 101, 4 * first, 5)
        (top, height), (left, width) = (_kernel.reach(axis, interpolation) for axis in (y, x))
        part = resample(source[top:, left:][:height, :width], y, x, interpolation, flip=True)
        assert np.array_equal(part[:, ::-1], whole[first:, 4 * first :][:7, :5])


def test_other_threads_run_meanwhile():
    source, target = np.full((3000, 3000, 3), 9, np.uint8), np.zeros((2999, 2999, 3), np.uint8)
    axis = (3000, 2999, 0, 2999)
    arguments = (source, target, axis, axis, "bicubic", False, "portable")
    thread = threading.Thread(target=_kernel.resample, args=arguments)
    thread.start()
    seen = set()
    while thread.is_alive():
        seen.add(tuple(target[::2998, 0, 0].tolist()))
    assert (9, 0) in seen  # The first row was written, and the last not yet.


@pytest.mark.parametrize(
    "change",
    [
        {"source": noise(7, 8, 3)},
        {"source": noise(8, 8)},
        {"source": noise(8, 8, 2), "target": noise(4, 4, 2)},
        {"source": noise(8, 16, 3)[:, ::2]},
        {"source": noise(8, 8, 3)[:, :, ::-1]},
        {"source": noise(8, 8, 3).view(np.int8)},
        {"source": bytes(192)},
        {"target": noise(4, 3, 3)},
        {"target": noise(4, 4, 1)},
        {"target": np.broadcast_to(noise(4, 3), (4, 4, 3))},
        {"y": (8, 4, 1, 4)},
        {"y": (8, 4, -1, 4)},
        {"y": (8, 0, 0, 0)},
        {"x": (2**62, 4, 0, 4)},
        {"x": (8, 4, 0)},
        {"x": (8, 4, 0, 4, 4, 0)},
        {"x": (16, 4, 0, 4, 2, 2)},
        {"interpolation": "nearest"},
        {"path": "mmx"},
    ],
)
def test_bad_arguments_are_refused(change):
    good = {"source": noise(8, 8, 3), "target": noise(4, 4, 3), "y": (8, 4, 0, 4)}
    good |= {"x": (8, 4, 0, 4), "interpolation": "bilinear", "flip": False, "path": None}
    _kernel.resample(*good.values())
    with pytest.raises((ValueError, TypeError)):
        _kernel.resample(*(good | change).values())

"""Training goes on, with the same batches, through what a machine can do to its cache and files."""

import io
import shutil
import subprocess

import numpy as np
import pytest
from PIL import Image

import feedline as fl
from support import frozen, run, write_tar

# It needs every kind of entry: copies, indexes, seek tables, and small and large records.
PIPELINE = """(
    fl.webdataset(folder, fields={"image": "jpg", "label": "cls"})
    .decode_image("image", fl.image.CenterCrop(110)).cache(name="kept").shuffle().batch(4)
)"""
TRAINING = f"""if True:
    import logging, os, subprocess, sys
    import feedline as fl
    from support import frozen, run
    logging.basicConfig()
    folder, cache = sys.argv[1], os.environ["FEEDLINE_CACHE"]
    data = {PIPELINE}
"""


@pytest.fixture(scope="module")
def shards(tmp_path_factory):
    """Their folder, and two epochs of it."""
    folder, random = tmp_path_factory.mktemp("shards"), np.random.default_rng(0)
    for shard in range(4):
        files = {}
        for number in range(8 * shard, 8 * shard + 8):
            Image.fromarray(random.integers(256, size=(200, 200, 3), dtype="u1")).save(
                jpeg := io.BytesIO(), "jpeg"
            )
            files |= {f"{number}.jpg": jpeg.getvalue(), f"{number}.cls": b"%d" % number}
        write_tar(path := folder / f"{shard}.tar", files)
        subprocess.run(["gzip", "-1", path], check=True)
    return folder, frozen(run(eval(PIPELINE), epochs=2))


@pytest.fixture
def on_a_small_disk(folder, shards, start, request):
    """Runs statements while the cache is a disk of its own, trains, and gives what was said."""
    private = [shutil.which("unshare") or "false", "--map-root-user", "--mount"]
    folder.mkdir()
    if subprocess.run([*private, "mount", "-t", "tmpfs", "none", folder]).returncode:
        pytest.skip("this system allows no private mounts")

    def train(size, before, after=""):
        program = f"""{TRAINING}
    mount = lambda *options: subprocess.run(["mount", *options, cache], check=True)
    mount("-t", "tmpfs", "-o", "size={size}", "none")
    {before}
    print(frozen(run(data, epochs=2, workers=2)))
    {after}
"""
        process = start(
            "-c", program, shards[0], prefix=private, cwd=request.config.rootpath / "tests"
        )
        said = process.communicate()[0]
        assert process.returncode == 0 and str(shards[1]) in said, said
        return said

    return train


def test_a_disk_that_is_full(on_a_small_disk):
    said = on_a_small_disk("64k", "open(f'{cache}/theirs', 'wb').write(bytes(65536))")
    assert "No space left on device" in said and said.count("WARNING") <= 8
    assert "make room on this one" in said and "FEEDLINE_CACHE_SIZE" not in said


def test_a_disk_that_the_cache_would_fill_keeps_some_room(on_a_small_disk):
    fill = "assert open(f'{{cache}}/{0}', 'wb', 0).write(bytes({0})) == {0}".format
    said = on_a_small_disk("20m", fill(18_500_000), fill(500_000))
    assert "its disk is nearly full" in said and "No space" not in said
    assert "make room on this one" in said and "FEEDLINE_CACHE_SIZE" not in said


def test_a_read_only_cache(on_a_small_disk):
    before = "len(fl.webdataset(f'{folder}/0.tar.gz')); mount('-o', 'remount,ro')"
    said = on_a_small_disk("9m", before)
    assert "Read-only file system" in said and said.count("WARNING") <= 8
    assert "to a writable folder" in said and "FEEDLINE_CACHE_SIZE" not in said


def test_a_cache_that_is_deleted_after_every_batch(folder, shards):
    batches = []
    with fl.Loader(eval(PIPELINE, {"fl": fl, "folder": shards[0]}), workers=2) as loader:
        for _ in range(2):
            for batch in loader:
                batches.append(batch)
                shutil.rmtree(folder, ignore_errors=True)
    assert frozen(batches) == shards[1]


def test_few_descriptors_are_enough_for_many_remote_files(folder, publish, start, tmp_path):
    (tmp_path / "lines").mkdir()
    for number in range(150):
        (tmp_path / "lines" / f"{number}.txt").write_text(f"{number}\n")
    program = """if True:
        import resource, sys
        resource.setrlimit(resource.RLIMIT_NOFILE, (48, 48))
        import feedline as fl
        lines = fl.text_lines(sys.argv[1] + "/{0..149}.txt").cache().batch(150)
        names = fl.source([{"text": f"{sys.argv[1]}/{n}.txt"} for n in range(150)])
        for data in (lines, names.read("text").batch(150)):
            with fl.Loader(data, workers=1) as loader:
                print([list(map(int, batch["text"])) for batch in loader] == [list(range(150))])
    """
    url = publish("http", tmp_path / "lines")
    said = start("-c", program, url, env={"FEEDLINE_IO_RETRIES": "0"}).communicate()[0]
    assert said == "True\nTrue\n"

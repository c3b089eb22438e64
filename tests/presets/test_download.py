"""Every download here names a mirror on loopback."""

import dataclasses
import functools
import hashlib
import http.server
import os
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

import feedline as fl
from feedline.presets.origin import Download
from presets import building as b
from presets.building import real_rows
from support import frozen, run

NAMES = ["t10k-images-idx3-ubyte.gz", "t10k-labels-idx1-ubyte.gz"]


@pytest.fixture
def mirror(tmp_path, shared_data):
    """Serves its `folder`, in which `good/` has MNIST's real test files."""

    class Handler(http.server.SimpleHTTPRequestHandler):
        def log_message(self, *_):
            server.asked.append(self.path)

    folder = tmp_path / "mirror"
    for name in NAMES:
        b.put(folder / "good" / name, (shared_data / "mnist" / name).read_bytes())
    handler = functools.partial(Handler, directory=folder)
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        server.folder, server.asked = folder, []
        server.url = f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        yield server
        server.shutdown()


def with_origin(recipe, **changes):
    return dataclasses.replace(recipe, _origin=dataclasses.replace(recipe._origin, **changes))


def test_ranks_download_each_file_once(mirror, tmp_path, digits):
    folder = tmp_path / "new" / "folder"
    preset = fl.presets.mnist(folder, "test", 5000, download=f"{mirror.url}/good")
    assert not folder.exists()
    with ThreadPoolExecutor() as ranks:
        list(ranks.map(lambda rank: run(preset.data, rank=rank, world_size=2, workers=1), (0, 1)))
    assert frozen(real_rows(preset)) == frozen(digits)
    assert sorted(mirror.asked) == [f"/good/{name}" for name in NAMES]
    assert sorted(os.listdir(folder)) == NAMES

    (folder / NAMES[1]).unlink()  # As a kill between the two files leaves it.
    assert preset.size == 10_000
    assert mirror.asked[2:] == [f"/good/{NAMES[1]}"]


def test_nothing_is_fetched_for_a_split_that_is_there(mirror, tmp_path, digits):
    b.write_idx(tmp_path / "data/MNIST/raw", "t10k", digits[0][:5], digits[1][:5])
    assert fl.presets.mnist(tmp_path / "data", "test", download=f"{mirror.url}/good").size == 5
    assert not mirror.asked


def test_a_wrong_file_is_never_kept(mirror, tmp_path):
    data = (mirror.folder / "good" / NAMES[0]).read_bytes()
    b.put(mirror.folder / "bad" / NAMES[0], data[:-1] + b"?")
    with pytest.raises(fl.FeedlineError, match=r"SHA-256 \w+, not 1,648,877 with 8d42.*download="):
        run(fl.presets.mnist(tmp_path / "data", "test", download=f"{mirror.url}/bad").data)
    assert not os.listdir(tmp_path / "data")

    mirrors = tuple(f"{mirror.url}/{name}/" for name in ("gone", "bad", "good"))
    recipe = with_origin(fl.presets.mnist, mirrors=mirrors)
    assert recipe(tmp_path / "data", "test", download=True).size == 10_000


def test_cifars_archive_beside_other_data(mirror, tmp_path, cifar):
    files = b.cifar_files(cifar, b.binary_batch, ".bin")
    archive = b.write_archive(mirror.folder / "cifar-10-binary.tar.gz", files, "batches")
    data = archive.read_bytes()
    file = Download(archive.name, ("train", "test"), len(data), hashlib.sha256(data).hexdigest())
    b.write_records(tmp_path / "data" / "svhn-test.tfrecord", [b""], [0])
    recipe = with_origin(fl.presets.cifar10, downloads=(file,))
    preset = recipe(tmp_path / "data", "test", download=mirror.url)
    assert frozen(real_rows(preset)) == frozen(cifar["test"])


def test_what_cannot_be_downloaded(mirror, tmp_path):
    with pytest.raises(fl.FeedlineError, match="imagenet cannot be downloaded"):
        fl.presets.imagenet(tmp_path, download=mirror.url)
    with pytest.raises(fl.FeedlineError, match="one folder"):
        fl.presets.mnist(f"{tmp_path}/*.gz", download=mirror.url)

import contextlib
import pickle
import shutil
from pathlib import Path
from types import SimpleNamespace

import pytest

from formats.wire import UNUSUAL, framed


@pytest.fixture(scope="session")
def tensorflow(tmp_path_factory, shared_data, warm_server):
    """What TensorFlow wrote and read. It runs apart: its import is slow and starts threads."""
    folder = tmp_path_factory.mktemp("tensorflow")
    (folder / "unusual.tfrecord").write_bytes(framed(*UNUSUAL.values()))
    (folder / "lines.txt").write_bytes("a\r\n\n b\u2028c\x0c\x85\x1c\n\r\nlast".encode())
    for path in (shared_data / "tfrecord").glob("*.tfrecord"):
        shutil.copyfile(path, folder / path.name)
    peer = Path(__file__).with_name("tensorflow_peer.py")
    with contextlib.closing(warm_server("tensorflow").start(peer, folder)) as process:
        output = process.communicate()[0]
    assert process.returncode == 0, output
    return SimpleNamespace(folder=folder, read=pickle.loads((folder / "read.pickle").read_bytes()))

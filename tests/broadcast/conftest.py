import contextlib
import os

import pytest

from services import held_port


@pytest.fixture(scope="session")
def tensorcom():
    try:
        import tensorcom
    except ImportError:
        (pytest.fail if os.environ.get("CI") == "true" else pytest.skip)("tensorcom is missing")
    return tensorcom


@pytest.fixture
def peer(tensorcom):
    """Opens real tensorcom connections, which fail rather than hang, and end with the test."""
    opened = []

    def connect(url, **options):
        opened.append(tensorcom.Connection(url, **options))
        opened[-1].socket.rcvtimeo = opened[-1].socket.sndtimeo = 60_000
        return opened[-1]

    yield connect
    for connection in opened:
        connection.context.destroy(linger=0)


@pytest.fixture
def new_place():
    """Gives what follows the scheme in a URL. Its port is held, so no other test can take it."""
    with contextlib.ExitStack() as held:
        yield lambda: f"://127.0.0.1:{held.enter_context(held_port())}"


@pytest.fixture
def place(new_place):
    return new_place()

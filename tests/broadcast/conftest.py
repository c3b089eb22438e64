import os

import pytest

from support import free_port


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
def place():
    """What follows the scheme in a URL."""
    return f"://127.0.0.1:{free_port()}"

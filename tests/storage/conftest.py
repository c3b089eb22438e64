import pytest


@pytest.fixture
def folder(tmp_path, monkeypatch):
    """A cache of this test's own."""
    monkeypatch.setenv("FEEDLINE_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache"

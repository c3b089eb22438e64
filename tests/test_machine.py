import os

import pytest

from feedline.core import machine


@pytest.fixture
def host(tmp_path, monkeypatch):
    """A 64-core host, with control groups laid out in a folder."""

    def lay_out(membership="0::/", files=(), pinned_to=64):
        (tmp_path / "membership").write_text(membership)
        for name, text in dict(files).items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(text)
        monkeypatch.setattr(machine, "_CGROUPS", tmp_path)
        monkeypatch.setattr(machine, "_MEMBERSHIP", tmp_path / "membership")
        monkeypatch.setattr(os, "sched_getaffinity", lambda pid: range(64 if pid else pinned_to))

    return lay_out


def test_the_tightest_quota_above_a_process_applies(host):
    files = {"a/b/cpu.max": "max 100000", "a/cpu.max": "250000 100000", "a/memory.max": "4096"}
    host("0::/a/b", files)
    assert (machine.usable_cores(), machine.rank_memory()) == (3, 4096)


@pytest.mark.parametrize(("quota", "cores"), [("400000", 4), ("-1", 64)])
def test_version_1_quotas(host, quota, cores):
    host("4:cpu,cpuacct:/x", {"cpu/cpu.cfs_quota_us": quota, "cpu/cpu.cfs_period_us": "100000"})
    assert machine.usable_cores() == cores


@pytest.mark.parametrize(("pinned_to", "share"), [(64, 8), (32, 8), (8, 8), (2, 2)])
def test_cores_are_divided_once_among_local_ranks(host, monkeypatch, pinned_to, share):
    host(pinned_to=pinned_to)
    monkeypatch.setenv("LOCAL_WORLD_SIZE", "8")
    assert machine.rank_cores() == share

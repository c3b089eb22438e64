"""The hosts of a job list and scan a bucket once between them, though each has its own cache."""

import collections
import os

import pytest

import feedline as fl
import servers
from feedline.core.job_store import JobStore
from feedline.planning import exchange, scanning
from feedline.storage import recent
from support import frozen, run, write_tar

SHARDS, HOSTS = 6, 3
URL = "s3://bucket/shards/"


class Values(dict):
    """A store for ranks that take turns in one process. Real ones are in tests/frameworks."""

    def set(self, key, value):
        self[key] = value

    def add(self, key, amount):
        self[key] = self.get(key, 0) + amount
        return self[key]

    def compare_set(self, key, absent, value):
        return self.setdefault(key, value)

    def check(self, keys):
        return all(key in self for key in keys)


@pytest.fixture
def bucket(tmp_path, monkeypatch):
    (folder := tmp_path / "root/bucket/shards").mkdir(parents=True)
    for shard in range(SHARDS):
        count = {0: 2, 1: 400}.get(shard, 4)  # The longest has an index in a file of its own.
        write_tar(folder / f"{shard}.tar", {f"{shard}-{n}.cls": b"%d" % n for n in range(count)})
    with servers.NginxBucket(tmp_path) as nginx:
        monkeypatch.setenv("AWS_ENDPOINT_URL", nginx.url)
        yield nginx


@pytest.fixture
def host(tmp_path, monkeypatch):
    """`host(rank)` makes this process that rank's, and returns the job's store."""
    values, passes = Values(), collections.defaultdict(collections.Counter)

    def become(rank):
        monkeypatch.setenv("FEEDLINE_CACHE", str(tmp_path / f"cache-{rank}"))
        monkeypatch.setattr(recent, "indexes", recent.Recent(100))
        monkeypatch.setattr(exchange, "_passes", passes[rank])
        monkeypatch.setattr(exchange, "job_store", lambda: JobStore(values, rank, HOSTS))
        return values

    return become


def epoch(files, rank, **options):
    return frozen(
        run(
            fl.webdataset(files).shuffle().batch(50, remainder="pad"),
            rank=rank,
            world_size=HOSTS,
            **options,
        )
    )


def test_later_hosts_ask_only_for_samples(bucket, host, tmp_path):
    for rank in range(HOSTS):
        host(rank)
        batches = epoch(URL, rank, workers=int(rank < 2))  # Indexes leave one, and reach another.
        assert batches == epoch(tmp_path / "root/bucket/shards", rank)
        found = bucket.requests()
        assert (found["listings"], found["whole files"]) == ((0, 0) if rank else (1, SHARDS))
        assert bool(found["versions"]) == (rank == 0)


def test_a_datasets_length_is_shared_too(bucket, host):
    for rank in range(2):
        host(rank)
        assert len(fl.webdataset(URL)) == 418 and bool(bucket.requests()) == (rank == 0)


def test_indexes_past_the_bound_are_made_by_each_host(bucket, host, tmp_path, monkeypatch, caplog):
    monkeypatch.setattr(scanning, "_MAX_POSTED_BYTES", 0)
    scanning._warn_too_large.cache_clear()
    for rank in range(2):
        host(rank)
        assert epoch(URL, rank) == epoch(tmp_path / "root/bucket/shards", rank)
        assert bucket.requests()["whole files"]
    assert caplog.text.count("feedline index") == 1


def test_an_old_pass_is_not_joined(bucket, host, monkeypatch):
    monkeypatch.setattr(scanning, "_MAX_AGE", 0)
    for rank in range(2):
        host(rank)
        len(fl.webdataset(URL))
        assert bucket.requests()["listings"] == 1


def test_no_secret_and_no_local_path_passes_through_the_store(bucket, host, tmp_path):
    values = host(0)
    assert len(fl.webdataset(tmp_path / "root/bucket/shards")) == 418 and not values
    assert len(fl.webdataset(f"{bucket.url}/bucket/shards/0.tar?token=hidden")) == 2
    store = exchange.job_store()
    keys = [key for key in values if f"{key} 0" in values and type(values[key]) is bytes]
    said = repr([list(values), *(exchange.posted(store, key) for key in keys)])
    assert "FEEDLINE" in said and "hidden" not in said
    assert scanning._if_public([[("pipe:cat a", b"")]]) is None


def test_a_large_value_goes_in_pieces(host, monkeypatch):
    monkeypatch.setattr(exchange, "_PIECE_BYTES", 100)
    values, data = host(0), os.urandom(1000)
    exchange.post(exchange.job_store(), "key", exchange.encoded(data))
    assert exchange.posted(exchange.job_store(), "key") == data
    assert max(map(len, values.values())) == 100

"""The dispatcher's directory of workers and ranks."""

import contextlib

import msgspec
import pytest

from feedline.service import dispatcher as dispatching
from feedline.service.net.listener import Address
from feedline.service.net.network import connect
from feedline.workers.wire.messages import Ready
from feedline.workers.wire.reports import Directory, Offer, Progress, Report
from feedline.workers.wire.trust import Role, load_token
from support import wait_until

RANK = Progress("t", "train.py on a, process 1", None, 0, 1, 1, 0, 0, 0, 0.0, 0.0, 0.0)


@pytest.fixture
def dispatcher():
    with contextlib.closing(dispatching.Dispatcher(Address("127.0.0.1", 0))) as made:
        yield made


@pytest.fixture
def peer(dispatcher):
    with contextlib.ExitStack() as stack:
        yield lambda: stack.enter_context(
            connect(dispatcher.address, Role.DISPATCHER, load_token())
        )


def report(identity, port=1, running=0, is_draining=False):
    return Report(Offer(identity, "", port, 2), running, is_draining)


def tell(worker, report):
    worker.send(report)
    worker.expect(Ready)


def news(trainer, progress=RANK):
    trainer.send(progress)
    offers = trainer.expect(Directory).offers
    return offers and [offer.identity for offer in offers]


def leave(peer):
    """The dispatcher hangs up on a message that is not for it, once it has forgotten the peer."""
    peer.send(Ready())
    with pytest.raises(ConnectionError):
        peer.receive()


def test_a_directory_is_sent_again_only_once_it_has_changed(peer):
    trainer, first, second = peer(), peer(), peer()
    assert (news(trainer), news(trainer)) == ([], None)
    tell(first, report("a"))
    tell(second, report("b", port=2))
    assert (news(trainer), news(trainer)) == (["a", "b"], None)
    tell(first, report("a", running=2))
    assert news(trainer) is None
    tell(first, report("a", is_draining=True))
    assert news(trainer) == ["b"]
    leave(second)
    assert news(trainer) == []


def test_a_trainer_that_connects_again_gets_the_whole_directory(peer):
    tell(peer(), report("a"))
    assert news(peer()) == news(peer()) == ["a"]


@pytest.mark.parametrize("again", [report("a"), report("a", port=2), report("restarted")])
def test_a_worker_that_comes_back_is_listed_once(again, dispatcher, peer):
    tell(old := peer(), report("a"))
    tell(peer(), again)
    tell(old, report("a"))  # Delayed, on the old connection.
    assert dispatcher.overview().workers == [again]
    leave(old)
    assert news(peer()) == [again.offer.identity]


def test_a_rank_is_listed_once_with_its_last_seconds(dispatcher, peer):
    news(old := peer())
    new = peer()
    for seconds in range(200):
        news(new, msgspec.structs.replace(RANK, seconds=seconds))
    news(old)
    leave(old)
    (rank,) = dispatcher.overview().ranks
    assert (rank.earlier.seconds, rank.latest.seconds) == (194, 199)
    leave(new)
    assert not dispatcher.overview().ranks


def test_silent_peers_drop_out(monkeypatch, dispatcher, peer):
    monkeypatch.setattr(dispatching, "SILENCE_SECONDS", 1)
    tell(peer(), report("a"))
    assert news(peer()) == ["a"]
    wait_until(lambda: not (dispatcher.overview().workers or dispatcher.overview().ranks))

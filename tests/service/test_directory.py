"""The dispatcher's directory: its rules in memory, and then over TCP."""

import contextlib

import msgspec
import pytest

from feedline.service import dispatcher as dispatching
from feedline.service.directory import Registry
from feedline.service.net.network import Address, connect
from feedline.workers.wire.messages import Ready
from feedline.workers.wire.reports import Directory, Lookup, Offer, Progress, Report
from feedline.workers.wire.trust import Role, load_token
from support import wait_until

RANK = Progress("t", "train.py on a, process 1", None, 0, 1, 1, 0, 0, 0, 0.0, 0.0, 0.0)


def report(identity, port=1, running=0, is_draining=False):
    return Report(Offer(identity, "", port, 2), running, is_draining)


def listed(register):
    return [offer.identity for offer in register.look_up(99, Lookup("", RANK)).offers]


def test_a_directory_is_sent_again_only_once_it_has_changed():
    register, edition = Registry(), ""

    def news():
        nonlocal edition
        directory = register.look_up(9, Lookup(edition, RANK))
        edition = directory.edition
        return directory.offers and [offer.identity for offer in directory.offers]

    assert (news(), news()) == ([], None)
    register.report(0, report("a"))
    register.report(1, report("b", port=2))
    assert (news(), news()) == (["a", "b"], None)
    register.report(0, report("a", running=2))
    assert news() is None
    register.report(0, report("a", is_draining=True))
    assert news() == ["b"]
    register.forget(1)
    assert news() == []


def test_no_edition_survives_a_restart():
    before, after = Registry(), Registry()
    before.report(0, report("a"))
    after.report(0, report("b"))
    edition = before.look_up(1, Lookup("", RANK)).edition
    assert after.look_up(1, Lookup(edition, RANK)).offers == [report("b").offer]


@pytest.mark.parametrize("again", [report("a"), report("a", port=2), report("restarted")])
def test_a_worker_that_comes_back_is_listed_once(again):
    register = Registry()
    register.report(0, report("a"))
    register.report(1, again)
    register.report(0, report("a"))  # Delayed, on the old connection.
    assert register.overview().workers == [again]
    assert register.forget(0) is None
    assert listed(register) == [again.offer.identity]


def test_a_rank_is_listed_once_with_its_last_seconds():
    register = Registry()
    register.look_up(0, Lookup("", RANK))
    for seconds in range(1000):
        register.look_up(1, Lookup("", msgspec.structs.replace(RANK, seconds=seconds)))
    register.look_up(0, Lookup("", RANK))
    register.forget(0)
    (rank,) = register.overview().ranks
    assert (rank.earlier.seconds, rank.latest.seconds) == (994, 999)
    register.forget(1)
    assert not register.overview().ranks


def test_silent_peers_drop_out(monkeypatch):
    monkeypatch.setattr(dispatching, "SILENCE_SECONDS", 2)
    with (
        contextlib.closing(dispatching.Dispatcher(Address("127.0.0.1", 0))) as dispatcher,
        connect(dispatcher.address, Role.DISPATCHER, load_token()) as worker,
        connect(dispatcher.address, Role.DISPATCHER, load_token()) as trainer,
    ):
        worker.send(report("a"))
        worker.expect(Ready)
        trainer.send(Lookup("", RANK))
        assert trainer.expect(Directory).offers == [report("a").offer]
        wait_until(lambda: not (dispatcher.overview().workers or dispatcher.overview().ranks))

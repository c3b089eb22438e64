"""Many small downloads at once, from one thread: send every request, then take what arrives.

A thread for each would cost more CPU, and would fight the decoder for the GIL. Only
the plain case is handled here. Whatever needs a new connection, a redirect or a pause is left
unfinished, and goes on from where it stopped in `Download.rest`.
"""

import select

from feedline.core.settings import io_timeout
from feedline.storage.remote import web
from feedline.storage.remote.download import Download
from feedline.storage.remote.replies import Fault

Sent = dict[int, tuple[Download, web.Exchange]]  # By descriptor.


def send(download: Download, sent: Sent) -> bool:
    if exchange := web.send_ahead(download.url, download.position, download.stop):
        sent[exchange.fileno()] = download, exchange
    return exchange is not None


def receive(sent: Sent) -> None:
    poller, milliseconds = select.poll(), 1000 * io_timeout()
    for descriptor in sent:
        poller.register(descriptor, select.POLLIN)
    while sent and (ready := poller.poll(milliseconds)):
        for descriptor, _ in ready:
            if not _advance(*sent[descriptor]):
                poller.unregister(descriptor)
                _end(*sent.pop(descriptor))
    for download, _ in sent.values():
        download.fail(Fault("the server fell silent"))


def abandon(sent: Sent) -> None:
    while sent:
        _end(*sent.popitem()[1])


def _advance(download: Download, exchange: web.Exchange) -> bool:
    """Take what has arrived, and say whether more is to come."""
    try:
        if not exchange.status:
            exchange.receive()
            if not web.is_data(exchange):
                exchange.drain()
                return False
            download.accept(exchange)
        else:
            download.collect()
        while download.is_open and not download.is_done:
            if exchange.must_wait:
                return True
            download.collect()
    except web.Unanswered:
        pass
    except Fault as fault:
        download.fail(fault)
    return False


def _end(download: Download, exchange: web.Exchange) -> None:
    download.close()
    exchange.close()

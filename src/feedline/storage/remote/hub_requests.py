"""Requests to the Hugging Face Hub itself, which alone is sent the token, and limits their rate."""

import collections
import itertools
import logging
import os
import time
from pathlib import Path

from feedline.core.errors import FeedlineError, UsageError
from feedline.core.settings import io_retries
from feedline.storage.names import GaveUpError, MissingError, is_web, shown
from feedline.storage.remote import web
from feedline.storage.remote.replies import Fault

log = logging.getLogger("feedline")

_LONGEST_WAIT = 600  # The hub's windows last five minutes.
_TOKEN_FIX = "Set HF_TOKEN, or run `hf auth login`, where the workers run"

# For resolves and for other requests, which have separate limits, in this whole process.
_closed_until: dict[bool, float] = collections.defaultdict(float)
_answered: collections.Counter[bool] = collections.Counter()


def endpoint() -> str:
    if not is_web(url := os.environ.get("HF_ENDPOINT") or "https://huggingface.co"):
        raise UsageError(
            "HF_ENDPOINT does not start with https:// or http://. Fix it, or unset it."
        )
    return url.rstrip("/")


def is_the_hub(target: str) -> bool:
    return web.origin(target) == web.origin(endpoint())


def ask(url: str, target: str, start: int = -1, stop: int | None = None) -> web.Exchange:
    """One request for the file or folder `url`, by default with no range. It waits out a limit."""
    if not is_the_hub(target):
        return web.ask(url, target, start, stop)
    is_resolve, in_vain = "/resolve" in target, 0
    while True:
        time.sleep(max(0, _closed_until[is_resolve] - time.monotonic()))
        before, token = _answered[is_resolve], _token()
        exchange = web.ask(url, target, start, stop, token and f"Authorization: Bearer {token}\r\n")
        if (wait := web.limit_ends_in(exchange)) is None:
            _answered[is_resolve] += 1
            return exchange
        exchange.drain()
        _close(is_resolve, min(wait, _LONGEST_WAIT), bool(token))
        time.sleep(max(0, _closed_until[is_resolve] - time.monotonic()))
        # To lose a window to this process's other threads is no fault.
        in_vain = in_vain + 1 if _answered[is_resolve] == before else 0
        if in_vain > io_retries():
            raise GaveUpError(
                f"Gave up on {shown(url)}: the hub's rate limit has let nothing through in "
                f"{in_vain} of its windows. Run fewer jobs at once, or download the files."
            )


def follow(url: str, target: str) -> tuple[str, web.Exchange]:
    """Where the hub's redirects end, and its last reply: the data, or the way to another host."""
    for _ in range(web.MAX_REDIRECTS):
        if web.is_data(exchange := ask(url, target)):
            return target, exchange
        exchange.drain()
        if not (onward := web.redirect(target, exchange)):
            raise refusal(url, exchange)
        if not is_the_hub(target := onward):
            return target, exchange
    raise FeedlineError(f"The hub redirects {shown(url)} in a circle. Check HF_ENDPOINT.")


def body(exchange: web.Exchange, limit: int) -> bytes:
    pieces, size = [], 0
    for piece in itertools.takewhile(bool, map(exchange.read, itertools.repeat(1 << 20))):
        pieces.append(piece)
        if (size := size + len(piece)) > limit:
            exchange.close()
            raise Fault("the hub's answer is too long")
    exchange.close()
    return b"".join(pieces)


def refusal(url: str, exchange: web.Exchange) -> FeedlineError:
    status, code = exchange.status, exchange.headers.get("x-error-code", "")
    start = f"Cannot read {shown(url)}"
    if code == "GatedRepo":
        fix = "Use the token of that account" if _token() else _TOKEN_FIX
        return FeedlineError(
            f"{start}: it is gated. Accept its terms on its page on the hub. {fix}."
        )
    if code == "RevisionNotFound":
        return FeedlineError(
            f"{start}: the hub has no such revision. Check the name after the @. If a saved state "
            "names the commit, the repository's history has been rewritten since."
        )
    if code == "RepoNotFound" or status in (401, 403):
        fix = "Check that the token is valid and may read it" if _token() else _TOKEN_FIX
        return FeedlineError(
            f"{start}: the hub answered {status}, so the repository is private or does not exist. "
            f"A data set's name starts with hf://datasets/. {fix}."
        )
    if status == 404:
        return MissingError(f"{shown(url)} does not exist on the hub. Check the path.")
    return FeedlineError(f"{start}: the hub answered {status}. Check the name, and HF_ENDPOINT.")


def _close(is_resolve: bool, seconds: float, has_token: bool) -> None:
    if (now := time.monotonic()) >= _closed_until[is_resolve]:
        advice = "" if has_token else " With HF_TOKEN set, the limit is higher."
        log.warning("The hub's rate limit is reached, so reading waits %.0f s.%s", seconds, advice)
    _closed_until[is_resolve] = max(_closed_until[is_resolve], now + seconds)


def _token() -> str:
    """From where `huggingface_hub` keeps it. It is read each time, since a login may renew it."""
    setting = os.environ.get
    if setting("HF_HUB_DISABLE_IMPLICIT_TOKEN", "").lower() in ("1", "on", "yes", "true"):
        return ""
    if not (token := setting("HF_TOKEN") or setting("HUGGING_FACE_HUB_TOKEN")):
        home = setting("HF_HOME") or f"{setting('XDG_CACHE_HOME') or '~/.cache'}/huggingface"
        path = os.path.expandvars(os.path.expanduser(setting("HF_TOKEN_PATH") or f"{home}/token"))
        try:
            token = Path(path).read_text("utf-8-sig", "replace")
        except OSError:
            return ""
    if not all("!" <= character <= "~" for character in token.strip()):
        raise UsageError(f"The hub's token has spaces or other odd characters in it. {_TOKEN_FIX}.")
    return token.strip()

"""Credentials for S3, found and refreshed by AWS's own library, and a bucket's region."""

import contextlib
import datetime
import functools
import os
import re
import threading
import time
from typing import Any

from feedline.core.errors import FeedlineError
from feedline.storage.remote import web
from feedline.storage.remote.replies import Fault

_VARIABLES = (
    *("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY", "AWS_SESSION_TOKEN", "AWS_PROFILE"),
    *("AWS_ENDPOINT_URL", "AWS_REGION", "AWS_SKIP_SIGNATURE", "AWS_CONFIG_FILE"),
)
# A profile's settings, obstore's names for them, and the variables that come first.
_FROM_PROFILE = {
    "region": ("region", "AWS_REGION", "AWS_DEFAULT_REGION"),
    "endpoint_url": ("endpoint", "AWS_ENDPOINT_URL", "AWS_ENDPOINT", "AWS_ENDPOINT_URL_S3"),
}
_YES = ("1", "true", "on", "yes", "y")  # As obstore reads them.
# How long obstore may keep keys. Its 30 minutes would outlast those that boto3 has yet to renew.
_KEPT = datetime.timedelta(seconds=1)

_SEARCH_SECONDS = 5.0
_REQUESTED = re.compile(r"Error performing [A-Z]+ (https?://[^/\s]+)(/[^/?\s]*)")

_guard = threading.Lock()
_searches = 0  # For credentials, after the first.
_searching_since: float | None = None


class CredentialsError(Exception):
    """There are none just now, which may pass: a file is being written, or a server is busy."""


def version() -> object:
    """What changes when the options may. Tools that sign in write new keys over the old file."""
    path = os.environ.get("AWS_SHARED_CREDENTIALS_FILE", "~/.aws/credentials")
    written = None
    with contextlib.suppress(OSError):
        status = os.stat(os.path.expanduser(path))
        written = status.st_mtime_ns, status.st_size, status.st_ino
    return written, _searches, *map(os.environ.get, _VARIABLES)


def store_options(version: object) -> dict[str, Any]:
    with _guard:  # Or each of many threads would sign in.
        return _options(version)


def is_unsigned() -> bool:
    """Whether requests go unsigned for want of credentials."""
    with contextlib.suppress(CredentialsError):
        return "skip_signature" in store_options(version())
    return False


def search_again() -> bool:
    """Say whether that is worth waiting for. A machine's role may be out of reach for a moment."""
    global _searches, _searching_since
    _searches, _searching_since = _searches + 1, _searching_since or time.monotonic()
    return time.monotonic() - _searching_since < _SEARCH_SECONDS


def region_of(bucket: str, complaint: str) -> str | None:
    """The server that obstore complains of names it in a header, even to a stranger."""
    if not (match := _REQUESTED.search(complaint)):
        return None
    url = f"{match[1]}/{bucket if match[2] == f'/{bucket}' else ''}?max-keys=0"
    try:
        (exchange := web.ask(url, url, -1, None)).drain()
    except (FeedlineError, Fault):
        return None
    region = exchange.headers.get("x-amz-bucket-region", "")
    return region if re.fullmatch(r"[a-z0-9-]{1,40}", region) else None


@functools.lru_cache(maxsize=1)
def _options(version: object) -> dict[str, Any]:
    from botocore.exceptions import BotoCoreError, ClientError
    from botocore.session import Session

    try:
        profile = (session := Session()).get_scoped_config()
        options = {
            option: profile[name]
            for name, (option, *variables) in _FROM_PROFILE.items()
            if name in profile and not any(map(os.environ.get, variables))
        }
        is_public = os.environ.get("AWS_SKIP_SIGNATURE", "").lower() in _YES
        if is_public or os.environ.get("AWS_ACCESS_KEY_ID"):  # Nothing can renew these.
            return options
        if session.get_credentials() is None:
            if os.environ.get("AWS_PROFILE"):  # Then it was meant to have some.
                raise CredentialsError("no credentials were found")
            return {**options, "skip_signature": True}  # The bucket may be public.
        from obstore.auth.boto3 import Boto3CredentialProvider

        provider = Boto3CredentialProvider(session, ttl=_KEPT)
        provider()  # A role or SSO signs in only now.
    except (BotoCoreError, ClientError, OSError, ValueError) as error:
        raise CredentialsError(f"signing in failed: {error}") from None
    return {**options, "credential_provider": provider}

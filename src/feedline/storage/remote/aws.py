"""Credentials for S3, found and refreshed by AWS's own library."""

import contextlib
import datetime
import functools
import os
import threading
from typing import Any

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

_guard = threading.Lock()


class CredentialsError(Exception):
    """There are none just now, which may pass: a file is being written, or a server is busy."""


def version() -> object:
    """What changes when the options may. Tools that sign in write new keys over the old file."""
    path = os.environ.get("AWS_SHARED_CREDENTIALS_FILE", "~/.aws/credentials")
    written = None
    with contextlib.suppress(OSError):
        status = os.stat(os.path.expanduser(path))
        written = status.st_mtime_ns, status.st_size, status.st_ino
    return written, *map(os.environ.get, _VARIABLES)


def store_options(version: object) -> dict[str, Any]:
    with _guard:  # Or each of many threads would sign in.
        return _options(version)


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
            raise CredentialsError("no credentials were found")
        from obstore.auth.boto3 import Boto3CredentialProvider

        provider = Boto3CredentialProvider(session, ttl=_KEPT)
        provider()  # A role or SSO signs in only now.
    except (BotoCoreError, ClientError, OSError, ValueError) as error:
        raise CredentialsError(f"signing in failed: {error}") from None
    return {**options, "credential_provider": provider}

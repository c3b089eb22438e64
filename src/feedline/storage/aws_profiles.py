"""The keys, region and endpoint in ~/.aws, which AWS's own tools read and obstore does not."""

import configparser
import os
from typing import Any

from feedline.core.errors import FeedlineError

_OTHER_CREDENTIALS = ("AWS_ACCESS_KEY_ID", "AWS_WEB_IDENTITY_TOKEN_FILE", "AWS_SKIP_SIGNATURE")
_KEYS = ("access_key_id", "secret_access_key", "session_token")


def settings() -> dict[str, Any]:
    """Options for `S3Store`: what the profile has and the environment lacks."""
    name = os.environ.get("AWS_PROFILE") or "default"
    section = name if name == "default" else f"profile {name}"
    profile = _section("AWS_CONFIG_FILE", "~/.aws/config", section)
    profile |= _section("AWS_SHARED_CREDENTIALS_FILE", "~/.aws/credentials", name)
    found = {}
    if "region" in profile and not _is_set("AWS_REGION", "AWS_DEFAULT_REGION"):
        found["region"] = profile["region"]
    if "endpoint_url" in profile and not _is_set("AWS_ENDPOINT_URL", "AWS_ENDPOINT"):
        found["endpoint"] = profile["endpoint_url"]
    if _is_set(*_OTHER_CREDENTIALS):
        return found
    if "aws_access_key_id" in profile and "role_arn" not in profile:
        return found | {key: profile[f"aws_{key}"] for key in _KEYS if f"aws_{key}" in profile}
    if _is_set("AWS_PROFILE"):  # Going on would sign in as the machine, not as that profile.
        raise FeedlineError(
            f"AWS_PROFILE={name} has no keys in ~/.aws, and Feedline cannot sign in by SSO, a role "
            'or a process. Run `eval "$(aws configure export-credentials --format env)"` before '
            "starting workers."
        )
    return found


def _is_set(*names: str) -> bool:
    return any(map(os.environ.get, names))


def _section(variable: str, default: str, name: str) -> dict[str, str]:
    path = os.path.expanduser(os.environ.get(variable) or default)
    parser = configparser.RawConfigParser(strict=False)
    try:
        parser.read(path, "utf-8-sig")
    except (configparser.Error, UnicodeError):  # Its message would quote a line with a secret.
        raise FeedlineError(f"{path} is not valid. Mend it with `aws configure`.") from None
    return dict(parser[name]) if name in parser else {}

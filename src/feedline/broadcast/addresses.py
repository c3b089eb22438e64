"""tensorcom's URLs, `scheme[+transport]://place`. The scheme gives a socket's type and its side."""

import re
from collections.abc import Iterable
from typing import Literal, NamedTuple

from braceexpand import braceexpand

from feedline.core.errors import UsageError
from feedline.storage.names import shown

Addresses = str | Iterable[str]
Role = Literal["sender", "receiver"]


class Scheme(NamedTuple):
    role: Role
    publishes: bool  # A copy for every receiver, which may be dropped. Otherwise one gets it.
    binds: bool
    partner: str


SCHEMES = {
    "zpub": Scheme("sender", True, True, "zsub"),
    "zrpub": Scheme("sender", True, False, "zrsub"),
    "zpush": Scheme("sender", False, False, "zpull"),
    "zrpush": Scheme("sender", False, True, "zrpull"),
    "zsub": Scheme("receiver", True, False, "zpub"),
    "zrsub": Scheme("receiver", True, True, "zrpub"),
    "zpull": Scheme("receiver", False, True, "zpush"),
    "zrpull": Scheme("receiver", False, False, "zrpush"),
}

_URL = re.compile(r"(\w+)(?:\+(\w+))?://(.*)")
_HOST_AND_PORT = re.compile(r"(\*|\w[\w.-]*|\[[\da-f:.]+\]):(\d{1,5})/?", re.ASCII | re.IGNORECASE)


class Address(NamedTuple):
    url: str
    scheme: Scheme
    place: str  # A host, or a Unix socket's path.
    port: int | None  # None for a Unix socket.

    @property
    def partner(self) -> str:
        """The URL that the other end needs."""
        return re.sub(r"^\w+", self.scheme.partner, self.url)


def parse(addresses: Addresses, role: Role) -> list[Address]:
    is_several = isinstance(addresses, Iterable) and not isinstance(addresses, str)
    patterns = list(addresses) if is_several else [addresses]
    if not (patterns and all(isinstance(pattern, str) for pattern in patterns)):
        raise UsageError(
            f"addresses={addresses!r} is not allowed. Pass a URL such as {_example(role)}, or a "
            "list of them."
        )
    return [_parse_one(url, role) for pattern in patterns for url in _expanded(str(pattern))]


def _expanded(pattern: str) -> list[str]:
    try:
        return list(braceexpand(pattern))
    except ValueError:
        raise UsageError(
            f"The braces in {shown(pattern)!r} do not match. Write 788{{0..3}}."
        ) from None


def _parse_one(url: str, role: Role) -> Address:
    # ZeroMQ would end a path at a NUL, and delete the file of that name.
    match = _URL.fullmatch(url) if url.isprintable() else None
    if not match or match[1].lower() not in SCHEMES:
        *names, last = (name for name, scheme in SCHEMES.items() if scheme.role == role)
        raise UsageError(
            f"{shown(url)!r} is not a broadcast address. "
            f"A {role}'s begins with {', '.join(names)} or "
            f"{last}, as in {_example(role)}."
        )
    if "@" in match[3] and (match[2] or "").lower() != "ipc":
        raise UsageError(f"{shown(url)} has a user or a password. Write {match[1]}://HOST:PORT.")
    scheme, transport, place = SCHEMES[match[1].lower()], (match[2] or "tcp").lower(), match[3]
    if scheme.role != role:
        partner = Address(url, scheme, place, None).partner
        raise UsageError(f"{url} is a {scheme.role}'s address. Its {role} uses {partner}.")
    if transport == "ipc" and place:
        return Address(url, scheme, place, None)
    if transport != "tcp":
        raise UsageError(
            f"{url!r} is neither TCP nor a Unix socket. Write {match[1]}://HOST:PORT or "
            f"{match[1]}+ipc:///PATH."
        )
    where = _HOST_AND_PORT.fullmatch(place)
    if not (where and 0 < int(where[2]) < 65536):
        raise UsageError(
            f"{url!r} must end in a host and a port from 1 to 65535, as in "
            f"{match[1]}://127.0.0.1:7880."
        )
    if where[1] == "*" and not scheme.binds:
        raise UsageError(f"{url} connects, so * means nothing. Name the other end's host.")
    return Address(url, scheme, where[1], int(where[2]))


def _example(role: Role) -> str:
    return f"{'zpub' if role == 'sender' else 'zsub'}://127.0.0.1:7880"

"""Keeping credentials out of all that is printed or stored."""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping
from typing import NamedTuple
from urllib.parse import quote, unquote

_USER = re.compile(r"[^/:@]*:[^@]*@(?:[^/@]*@)*|[^/]*@")  # A password may hold a slash, as AWS's do.
_HOST_AND_PORT = re.compile(r"(?!s3|gs|gcs)\w+://([^/:@]*|\[[^/@]*\]):\d+/", re.IGNORECASE)  # A bucket has no port.
_QUERY = re.compile(r"\?[^/?=]*=.*", re.DOTALL)  # Without `=`, the question mark is a glob's.
_QUERY_IN_TEXT = re.compile(r"\?[^\s/?='\"]*=[^\s'\"]*")
_NAMES_BEFORE_AT = ("abfs", "abfss", "az", "hf")  # container@account, or repository@revision.
_PUBLIC_OPTION = re.compile(r"endpoint|region|profile|project|account_name|host", re.IGNORECASE)
_SHORTEST_SECRET = 4


class Address(NamedTuple):
    """A URL's parts. `user` ends with its `@` and `query` starts with its `?`; both are secret."""

    scheme: str
    user: str
    path: str
    query: str

    @classmethod
    def parse(cls, url: str) -> Address:
        scheme, _, rest = url.partition("://")
        query = found[0] if (found := _QUERY.search(rest)) else ""
        rest = rest.removesuffix(query)
        user = found[0] if (found := _USER.match(rest)) else ""
        if _HOST_AND_PORT.match(url) or (scheme.lower() in _NAMES_BEFORE_AT and ":" not in user):
            user = ""
        return cls(scheme.lower(), user, rest.removeprefix(user).rstrip("/"), query)


def without_secrets(text: str, address: Address, options: Mapping[str, object]) -> str:
    """Another library's message, which may quote what it was given, or a URL that it signed itself."""
    secrets = {*address.user.removesuffix("@").split(":", 1), *_secrets_in(options)}
    secrets |= {pair.partition("=")[2] for pair in address.query.split("&")}
    spellings = {spelt for secret in secrets for spelt in (secret, unquote(secret), quote(secret, safe=""))}
    text = re.sub(r"(?<=://)[^\s/]*@", "", _QUERY_IN_TEXT.sub("", text.replace(address.user, "")))
    for secret in sorted(spellings, key=len, reverse=True):
        if len(secret) >= _SHORTEST_SECRET:
            text = text.replace(secret, "***")
    return text


def _secrets_in(value: object) -> Iterator[str]:
    """Any option may be one, except the few that say where a server is."""
    if isinstance(value, str):
        yield value
    elif isinstance(value, Mapping):
        for name, inner in value.items():
            if not _PUBLIC_OPTION.search(str(name)):
                yield from _secrets_in(inner)
    elif isinstance(value, list | tuple):
        for inner in value:
            yield from _secrets_in(inner)

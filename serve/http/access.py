"""Who may use the server."""

import hashlib
import hmac
import json
from collections.abc import Mapping
from dataclasses import replace
from ipaddress import ip_address
from urllib.parse import urlsplit

from intentkv_jax.api.errors import RequestError
from serve.api import Call
from serve.http.settings import ServerSettings


class Access:
    """A key, if there is one, is all that counts. With none, the server still keeps web pages out."""

    def __init__(self, settings: ServerSettings, *, loopback: bool) -> None:
        self._digests = [_digest(key) for key in settings.api_keys]
        self._hosts = {name.lower() for name in ("localhost", settings.host, *settings.allowed_hosts)}
        self._loopback = loopback

    def check(self, headers: Mapping[str, str]) -> bytes | None:
        """The digest of the caller's key, if the server has keys."""
        if self._digests:
            scheme, _, key = headers.get("authorization", "").partition(" ")
            given = _digest(key.strip())
            matches = [hmac.compare_digest(given, digest) for digest in self._digests]
            if scheme.lower() != "bearer" or not any(matches):
                raise RequestError("Send a valid API key, as `Authorization: Bearer KEY`.", code="invalid_api_key")
            return given
        if "origin" in headers:
            # Any page can post to loopback, and a browser marks every such post with this header.
            raise RequestError("A server with no --api-key takes no requests from web pages.", code="forbidden")
        if self._loopback and not self._is_own(headers.get("host", "localhost")):
            # A page whose own name has been pointed at loopback reads with no Origin, but under that name.
            raise RequestError("Set --api-key, or add this host name to --allowed-hosts.", code="forbidden")
        return None

    def _is_own(self, host: str) -> bool:
        """An address cannot be pointed elsewhere, as a name can."""
        try:
            name = urlsplit(f"//{host}").hostname or ""
            return name in self._hosts or bool(ip_address(name))
        except ValueError:
            return False


def isolate(call: Call, key_digest: bytes) -> Call:
    """Salt the caches with the key. No `cache_salt` that another key's holder chooses can give the same salt."""
    salt = hmac.digest(key_digest, json.dumps(call.requests[0].cache_salt).encode(), "sha256").hex()
    return replace(call, requests=tuple(replace(request, cache_salt=salt) for request in call.requests))


def _digest(key: str) -> bytes:
    """Digests are compared, so that the time taken does not tell a key's length either."""
    return hashlib.sha256(key.encode()).digest()

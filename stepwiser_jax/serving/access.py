"""Who may ask: the address that is served, and the key."""

import base64
import hmac
import ipaddress
import os
import socket
from contextlib import suppress

from stepwiser_jax.runtime.errors import UserError

KEY_VARIABLE = "STEPWISER_SERVE_KEY"


def read_key() -> str | None:
    """From the environment, since other users can read a command line."""
    key = os.environ.get(KEY_VARIABLE, "").strip()
    if not (key.isascii() and key.isprintable()):
        raise UserError(f"{KEY_VARIABLE} goes in a header, so it must be printable ASCII")
    return key or None


def bind(host: str, port: int, key: str | None) -> socket.socket:
    """It doesn't listen yet, so clients are refused, and not kept waiting, while the judge loads."""
    try:
        # Of a name's addresses, IPv4's is the one that every client tries.
        family, *_, address = min(socket.getaddrinfo(host, port, type=socket.SOCK_STREAM))
    except (OSError, UnicodeError) as error:
        raise UserError(f"can't serve on {host!r}: {error}") from None
    if not key and not ipaddress.ip_address(address[0]).is_loopback:
        raise UserError(f"other machines can reach {host}, so set a key in {KEY_VARIABLE}")
    bound = socket.socket(family)
    try:
        bound.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        bound.bind(address)
    except OSError as error:
        bound.close()
        raise UserError(f"can't serve on {host}, port {port}: {error.strerror}") from None
    return bound


def has_key(authorization: str, key: str) -> bool:
    """As a bearer token, or as a password. OpenRLHF and verl set no header, but do send one that is in the URL."""
    scheme, _, token = authorization.strip().partition(" ")
    given = token.strip().encode(errors="replace")
    if scheme.lower() == "basic":
        with suppress(ValueError):
            return hmac.compare_digest(base64.b64decode(given).partition(b":")[2], key.encode())
    return scheme.lower() == "bearer" and hmac.compare_digest(given, key.encode())

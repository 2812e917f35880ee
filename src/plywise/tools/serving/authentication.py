"""Bearer token authentication, and restrictions on the listening address."""

import errno
import hmac
import ipaddress
import os
import socket
from pathlib import Path
from urllib.parse import urlsplit

from plywise.core.errors import UsageError
from plywise.tools.serving.options import TOKEN_VARIABLE, ServeOptions
from plywise.tools.serving.request_codec import RequestError

MIN_TOKEN_LENGTH = 16
TOKEN_HINT = "`openssl rand -hex 32` generates one"


def read_token(options: ServeOptions) -> str | None:
    """Returns the token from `options.token_file` or the environment, or None if unset."""
    source, text = options.token_file or TOKEN_VARIABLE, os.environ.get(TOKEN_VARIABLE)
    if options.token_file is not None:
        try:
            text = Path(options.token_file).expanduser().read_text("utf-8-sig")
        except (OSError, UnicodeError) as error:
            raise UsageError(f"could not read the token in {source}: {error}") from error
    if text is None:
        return None
    token = text.strip()
    if len(token) < MIN_TOKEN_LENGTH or not all("!" <= character <= "~" for character in token):
        raise UsageError(
            f"the token in {source} must be at least {MIN_TOKEN_LENGTH} ASCII characters, without "
            f"spaces; {TOKEN_HINT}"
        )
    return token


def _parse_address(host: str) -> ipaddress.IPv4Address | ipaddress.IPv6Address:
    return ipaddress.ip_address("127.0.0.1" if host == "localhost" else host)


def open_listener(options: ServeOptions, token: str | None) -> socket.socket:
    """Returns a socket bound to the host and port. A non-loopback host requires a `token`."""
    try:
        address = _parse_address(options.host)
    except ValueError:
        raise UsageError(f"host must be an IP address or localhost, got {options.host!r}") from None
    if not (address.is_loopback or token):
        raise UsageError(
            f"host {address} is reachable from other machines, so it requires a token: set "
            f"{TOKEN_VARIABLE} or pass --token-file; {TOKEN_HINT}"
        )
    family = socket.AF_INET if address.version == 4 else socket.AF_INET6
    try:
        listener = socket.create_server((str(address), options.port), family=family)
    except OSError as error:
        cause = "it is in use" if error.errno == errno.EADDRINUSE else os.strerror(error.errno or 0)
        raise UsageError(
            f"cannot listen on port {options.port} of {address}: {cause}; choose another port or "
            "host, or port 0 for any free port"
        ) from error
    # Connections inherit TCP_NODELAY. Without it, Nagle's algorithm delays each response body by 40
    # ms.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener


def require_token(headers: dict[bytes, bytes], token: str) -> None:
    """Raises a 401 `RequestError` unless `headers` contain the bearer `token`."""
    scheme, _, received_token = headers.get(b"authorization", b"").partition(b" ")
    if not (
        hmac.compare_digest(received_token.strip(), token.encode()) and scheme.lower() == b"bearer"
    ):
        raise RequestError(
            401, "the token is missing or invalid; send `Authorization: Bearer TOKEN`"
        )


def is_loopback_host(host: bytes) -> bool:
    """Returns whether the Host header `host` is a loopback address, to prevent DNS rebinding.

    A web page can resolve its own domain to loopback, but the browser then sends that domain.
    """
    try:
        return _parse_address(urlsplit(f"//{host.decode()}").hostname or "").is_loopback
    except ValueError:
        return False

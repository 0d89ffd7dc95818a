"""Where the server listens, and who may use it. All of this is settled before the model loads."""

import socket
from ipaddress import ip_address
from typing import NamedTuple

from dlmengine.errors import InputError

KEY_VARIABLE = "DLMENGINE_API_KEY"


class Access(NamedTuple):
    key: str | None = None
    is_open: bool = False  # it has no key, on purpose

    @property
    def is_local_only(self) -> bool:
        return self.key is None and not self.is_open

    def check(self, host: str) -> None:
        if self.key is not None and self.is_open:
            raise InputError(f"There is a key, from --api-key or {KEY_VARIABLE}, and --no-api-key.")
        if self.key is not None and not (self.key and all("!" <= c <= "~" for c in self.key)):
            raise InputError("An API key is one or more visible ASCII characters, with no space.")
        if self.is_local_only and not is_loopback(host):
            raise InputError(
                f"Other machines could reach --host {host!r}. Give --api-key or set "
                f"{KEY_VARIABLE}, or pass --no-api-key if anyone there may use the server."
            )


def is_loopback(host: str) -> bool:
    """No name is looked up, as another lookup might give another answer."""
    try:
        return ip_address(host).is_loopback
    except ValueError:
        return host.lower() == "localhost"


def bound(host: str, port: int) -> socket.socket:
    """Not yet listening, so that a load balancer is refused while the model loads."""
    # asyncio turns off Nagle's algorithm only if the protocol is named.
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    listener = socket.socket(family, socket.SOCK_STREAM, socket.IPPROTO_TCP)
    listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    try:
        listener.bind((host, port))
    except OSError as failure:
        listener.close()
        raise InputError(f"Cannot listen on {host}, port {port}: {failure.strerror}.") from None
    return listener


def url_of(listener: socket.socket) -> str:
    host, port = listener.getsockname()[:2]
    return f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"

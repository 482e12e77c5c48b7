"""An HTTP server with OpenAI's interface. It uses only the engine's public names."""

import contextlib
import ipaddress
import socket
import sys
from collections.abc import Iterator

import uvicorn

from portakern._server.app import application
from portakern._server.served import Served

_DRAINING_SECONDS = 300  # for the requests in flight, after SIGTERM


@contextlib.contextmanager
def bound(host: str, port: int, api_key: str | None) -> Iterator[socket.socket]:
    """It refuses connections until `serve` listens on it."""
    if api_key is not None and not (
        api_key.isascii() and api_key.isprintable() and api_key.strip()
    ):
        raise ValueError("The API key must be printable ASCII, and not blank.")
    if not 0 <= port < 2**16:
        raise ValueError(f"--port must be from 0 to 65535, got {port}.")
    found = socket.getaddrinfo(host or None, port, type=socket.SOCK_STREAM, flags=socket.AI_PASSIVE)
    family, kind, protocol, _, address = found[0]
    if api_key is None and not ipaddress.ip_address(address[0]).is_loopback:
        raise ValueError(
            f"Other machines could reach --host {host!r}, so it needs --api-key, or "
            "PORTAKERN_API_KEY in the environment."
        )
    with socket.socket(family, kind, protocol) as listener:
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        listener.bind(address)
        yield listener


def server_for(served: Served, api_key: str | None) -> uvicorn.Server:
    options = {"log_level": "warning", "timeout_graceful_shutdown": _DRAINING_SECONDS}
    return uvicorn.Server(uvicorn.Config(application(served, api_key), **options))  # type: ignore[arg-type]


def serve(served: Served, listener: socket.socket, api_key: str | None) -> None:
    """Until SIGTERM or Ctrl-C, and then until the requests in flight have their answers."""
    listener.listen()
    host, port = listener.getsockname()[:2]
    url = f"http://{f'[{host}]' if ':' in host else host}:{port}/v1"
    print(f"Serving {served.name} at {url}", file=sys.stderr, flush=True)
    server_for(served, api_key).run([listener])

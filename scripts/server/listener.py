"""The listening socket, and uvicorn on it."""

import ipaddress
import socket
from collections.abc import Callable, Sequence

import uvicorn
from fastapi import FastAPI

from pocketmind.errors import InputError


def listen(host: str, port: int) -> socket.socket:
    try:
        family, _, _, _, address = min(socket.getaddrinfo(host, port, type=socket.SOCK_STREAM))  # IPv4 first
        listener = socket.create_server((str(address[0]), port), family=family, backlog=1024)
    except (OSError, UnicodeError) as error:
        raise InputError(f"Cannot listen on {host} port {port}: {error}. Change --host or --port.") from error
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)  # send each token as it comes
    return listener


def host_names(address: str, named: Sequence[str]) -> Sequence[str]:
    """The names to answer to. On a network, we cannot know what others call this machine."""
    return named if ipaddress.ip_address(address).is_loopback else ["*"]


def exposure_warning(address: str, api_key: str | None) -> str | None:
    if api_key or ipaddress.ip_address(address).is_loopback:
        return None
    return (
        f"WARNING: listening on {address} with no --api_key. Anyone who can reach this machine can use the "
        "model. Give --api_key, or leave --host at 127.0.0.1."
    )


def url_of(listener: socket.socket) -> str:
    address, port = listener.getsockname()[:2]
    address = {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(
        address, address
    )  # an address that a browser can open
    return f"http://[{address}]:{port}" if ":" in address else f"http://{address}:{port}"


class Server(uvicorn.Server):
    """uvicorn waits for open responses before it exits, so `close` first ends those being generated."""

    def __init__(self, app: FastAPI, close: Callable[[], None]) -> None:
        options = uvicorn.Config(
            app, log_level="warning", access_log=False, ws="none", timeout_graceful_shutdown=5
        )
        super().__init__(options)
        self._close = close

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        self._close()
        await super().shutdown(sockets)

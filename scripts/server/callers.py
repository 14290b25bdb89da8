"""Who may call. Any page that the user has open can make the browser send requests to this machine.

Such a page shows itself in one of two headers. Usually `Origin` names it. But its owner can also point
the page's own name at 127.0.0.1 ("DNS rebinding"), and then `Host` holds that name.
"""

import ipaddress
import re
from collections.abc import Sequence

from starlette.datastructures import Headers
from starlette.responses import JSONResponse
from starlette.types import ASGIApp, Receive, Scope, Send

from pocketmind.scripts.server.bodies import ApiError

# Nobody can buy a name with these endings. Docker, Podman and others use host.docker.internal and the like.
_PRIVATE_ENDINGS = ("localhost", "internal")


class CheckCaller:
    """Middleware that refuses other origins and host names than these. "*" stands for all."""

    def __init__(self, app: ASGIApp, origins: Sequence[str], hosts: Sequence[str]) -> None:
        self.app, self.origins, self.hosts = app, origins, hosts

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        answer = self.app
        if scope["type"] == "http":
            headers = Headers(scope=scope)
            if error := self._foreign_host(headers) or self._foreign_origin(headers):
                answer = JSONResponse(error.body(), error.status)
        await answer(scope, receive, send)

    def _foreign_host(self, headers: Headers) -> ApiError | None:
        host = headers.get("host", "localhost").lower()
        name = re.sub(r":\d*$", "", host).removesuffix(".")  # any port will do: a tunnel has its own
        if "*" in self.hosts or name in self.hosts or _is_private(name):
            return None
        message = (
            f"This server has no API key, so it does not answer to the name {name[:200]}. "
            f"Start it with --allowed_host {name[:200]}, or with --api_key."
        )
        return ApiError(403, message, "host_not_allowed")

    def _foreign_origin(self, headers: Headers) -> ApiError | None:
        origin = headers.get("origin", "").lower()
        if not origin or "*" in self.origins or origin in self.origins or _is_own_page(origin, headers):
            return None
        # A file or a sandboxed frame has no name: it says "null". Any page can make such a frame.
        flag = origin[:200] if origin.partition("://")[2] else '"*", which lets in every page'
        message = f"Pages from {origin[:200]} may not call this server. Start it with --cors_origin {flag}."
        return ApiError(403, message, "origin_not_allowed")


def _is_private(name: str) -> bool:
    try:
        ipaddress.ip_address(name.strip("[]"))
    except ValueError:
        return name.rpartition(".")[2] in _PRIVATE_ENDINGS
    return True  # an address is not looked up, so nobody can point it elsewhere


def _is_own_page(origin: str, headers: Headers) -> bool:
    # A reverse proxy may rewrite Host, so that it no longer matches. Browsers then say "same-origin", but
    # not over plain HTTP, so the chat page adds a header of its own. A foreign page cannot add one: its
    # browser first asks for permission (the CORS preflight), and that request is refused.
    return (
        origin.partition("://")[2] == headers.get("host", "localhost").lower()
        or headers.get("sec-fetch-site") == "same-origin"
        or "x-pocketmind-page" in headers
    )

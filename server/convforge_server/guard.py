"""Keeps a server without tokens to its own machine, and away from other sites' web pages."""

from urllib.parse import urlsplit

from starlette.datastructures import Headers
from starlette.responses import Response
from starlette.types import ASGIApp, Receive, Scope, Send

from convforge_server.loopback import is_loopback
from convforge_server.problems import problem

MAX_BODY_BYTES = 2**20


class Guard:
    def __init__(self, app: ASGIApp) -> None:
        self._app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        refusal = _refusal(Headers(scope=scope)) if scope["type"] == "http" else None
        await (refusal or self._app)(scope, receive, send)


def _refusal(headers: Headers) -> Response | None:
    host = headers.get("host", "")
    # A page can point its own host name at 127.0.0.1, but cannot then hide that name.
    if not is_loopback(_host_name(host)):
        return problem(403, "forbidden_host", "Reach this server as localhost or 127.0.0.1.")
    if _from_another_origin(headers, host):
        return problem(403, "forbidden_origin", "Pages of other origins cannot use this server.")
    # Starlette enforces the limit on any body, but answers a declared length in plain text.
    if int(headers.get("content-length", 0)) > MAX_BODY_BYTES:
        return problem(413, "body_too_large", f"A body may hold {MAX_BODY_BYTES:,} bytes at most.")
    return None


def _host_name(host: str) -> str:
    try:
        return urlsplit(f"//{host}").hostname or ""
    except ValueError:
        return ""


def _from_another_origin(headers: Headers, host: str) -> bool:
    if "origin" in headers:
        return headers["origin"] != f"http://{host}"
    # Images and scripts are fetched without an Origin. Following a link here is harmless.
    foreign = headers.get("sec-fetch-site") in ("cross-site", "same-site")
    return foreign and headers.get("sec-fetch-dest") != "document"

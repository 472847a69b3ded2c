"""Keeps a server without tokens to its own machine, away from other sites' web pages, and from
bodies past their limit."""

from urllib.parse import urlsplit

from starlette.datastructures import Headers
from starlette.middleware.body_limit import RequestBodyLimitMiddleware
from starlette.responses import Response
from starlette.types import ASGIApp, Receive, Scope, Send

from convforge_server.loopback import is_loopback
from convforge_server.problems import problem, too_large

MAX_BODY_BYTES = 2**20
MAX_PREDICT_BYTES = 2**30


class Guard:
    def __init__(self, app: ASGIApp, upload_bytes: int) -> None:
        self._app = app
        self._upload_bytes = upload_bytes

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self._app(scope, receive, send)
        limit = self._body_limit(scope["path"])
        refusal = _refusal(Headers(scope=scope), limit)
        await (refusal or RequestBodyLimitMiddleware(self._app, limit))(scope, receive, send)
        return None

    def _body_limit(self, path: str) -> int:
        if path == "/datasets":
            return self._upload_bytes
        return MAX_PREDICT_BYTES if path.endswith("/predict") else MAX_BODY_BYTES


def _refusal(headers: Headers, body_limit: int) -> Response | None:
    host = headers.get("host", "")
    # A page can point its own host name at 127.0.0.1, but cannot then hide that name.
    if not is_loopback(_host_name(host)):
        return problem(403, "forbidden_host", "Reach this server as localhost or 127.0.0.1.")
    if _from_another_origin(headers, host):
        return problem(403, "forbidden_origin", "Pages of other origins cannot use this server.")
    # Starlette enforces the limit on any body, but answers a declared length in plain text.
    if int(headers.get("content-length", 0)) > body_limit:
        return too_large(body_limit)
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

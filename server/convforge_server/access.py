"""Decides who a request comes from: a token's holder, or someone at the server's own machine."""

import time
from urllib.parse import urlsplit

from starlette.concurrency import run_in_threadpool
from starlette.datastructures import Headers
from starlette.types import Scope

from convforge_server.errors import ForbiddenError, UnauthorizedError
from convforge_server.loopback import is_loopback
from convforge_server.records import LOCAL_ADMIN, Caller
from convforge_server.store.tokens import TRUSTED_SECONDS, Tokens

PUBLIC_PATHS = frozenset({"/", "/docs", "/openapi.json", "/health"})
DASHBOARD_FILES = "/web/"
PROXY_HEADERS = ("forwarded", "x-forwarded-for", "x-forwarded-host", "x-real-ip", "via")
HOW = (
    "Set CONVFORGE_TOKEN, or send the header Authorization: Bearer TOKEN. The server's operator "
    "makes one with `convforge-server token create NAME`."
)


class Access:
    def __init__(self, tokens: Tokens, *, tokens_required: bool) -> None:
        self._tokens = tokens
        self._tokens_required = tokens_required
        self._trusted: dict[str, tuple[Caller, float]] = {}

    async def caller(self, scope: Scope) -> Caller | None:
        """None on a public path. Raises `RefusalError` for whoever may not come in."""
        headers = Headers(scope=scope)
        scheme, _, secret = headers.get("authorization", "").partition(" ")
        has_token = scheme.lower() == "bearer"
        # A browser sends no token by itself, so another site's page cannot borrow one.
        if not has_token and not self._tokens_required:
            _refuse_other_sites(headers)
        if scope["path"] in PUBLIC_PATHS or scope["path"].startswith(DASHBOARD_FILES):
            return None
        if has_token:
            return await self._holder(secret.strip())
        if self._tokens_required:
            raise UnauthorizedError("token_required", f"This server needs a token. {HOW}")
        # Unless told otherwise, nginx adds no header, but has long passed requests on as HTTP/1.0.
        if scope["http_version"] == "1.0" or any(name in headers for name in PROXY_HEADERS):
            message = f"A request through a proxy, or in HTTP/1.0, needs a token. {HOW}"
            raise UnauthorizedError("token_required", message)
        return LOCAL_ADMIN

    async def _holder(self, secret: str) -> Caller:
        now = time.monotonic()
        holder, until = self._trusted.get(secret, (None, now))
        if holder and now < until:
            return holder
        if holder := await run_in_threadpool(self._tokens.holder, secret):
            self._trusted[secret] = holder, now + TRUSTED_SECONDS
            return holder
        self._trusted.pop(secret, None)
        message = f"The token is not one of this server's, or has been revoked. {HOW}"
        raise UnauthorizedError("invalid_token", message)


def _refuse_other_sites(headers: Headers) -> None:
    host = headers.get("host", "")
    # A page can point its own host name at 127.0.0.1, but cannot then hide that name.
    if not is_loopback(_host_name(host)):
        message = "Reach this server as localhost or 127.0.0.1, or send a token."
        raise ForbiddenError("forbidden_host", message)
    if _from_another_origin(headers, host):
        raise ForbiddenError("forbidden_origin", "Pages of other origins cannot use this server.")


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

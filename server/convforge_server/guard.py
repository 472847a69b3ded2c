"""Stands before every route, and refuses what it must before any of a request's body is read."""

from starlette.datastructures import Headers
from starlette.middleware.body_limit import RequestBodyLimitMiddleware
from starlette.requests import Request
from starlette.types import ASGIApp, Receive, Scope, Send

from convforge_server.access import Access
from convforge_server.errors import BadRequestError, RefusalError
from convforge_server.problems import DATABASE_ERRORS, database_failed, refused, too_large

MAX_BODY_BYTES = 2**20
MAX_PREDICT_BYTES = 2**30


class Guard:
    def __init__(self, app: ASGIApp, access: Access, upload_bytes: int) -> None:
        self._app = app
        self._access = access
        self._upload_bytes = upload_bytes

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        answer = await self._admit(scope) if scope["type"] == "http" else self._app
        await answer(scope, receive, send)

    async def _admit(self, scope: Scope) -> ASGIApp:
        limit = self._body_limit(scope["path"])
        try:
            scope["user"] = await self._access.caller(scope)
            if "\0" in scope["path"] or b"%00" in scope["query_string"]:
                raise BadRequestError("bad_request", "A URL may not hold a NUL character.")
        except RefusalError as error:
            return await refused(Request(scope), error)
        except DATABASE_ERRORS as error:
            return await database_failed(Request(scope), error)
        # Starlette enforces the limit on any body, but answers a declared length in plain text.
        if int(Headers(scope=scope).get("content-length", 0)) > limit:
            return too_large(limit)
        return RequestBodyLimitMiddleware(self._app, limit)

    def _body_limit(self, path: str) -> int:
        if path == "/datasets":
            return self._upload_bytes
        return MAX_PREDICT_BYTES if path.endswith("/predict") else MAX_BODY_BYTES

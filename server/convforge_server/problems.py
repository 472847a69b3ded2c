"""Every error leaves as RFC 9457 problem details, with a stable code."""

import difflib
import errno
import json
import logging
import os
import time
from collections.abc import Mapping
from functools import lru_cache
from http import HTTPStatus
from typing import Any, get_args

from fastapi import FastAPI, Request, Response
from fastapi.exceptions import RequestValidationError
from sqlalchemy import exc
from starlette.exceptions import HTTPException
from starlette.middleware.body_limit import MAX_BODY_SIZE_SCOPE_KEY
from starlette.requests import ClientDisconnect

from convforge_engine.errors import DatasetError
from convforge_engine.records import Record
from convforge_engine.spec import Augment, Block, Optimizer, Strict
from convforge_server.errors import RefusalError, cause
from convforge_server.logs import LOG_FILE
from convforge_server.records import JobSpec
from convforge_server.sweeps.records import SweepSpec

log = logging.getLogger(__name__)

MEDIA_TYPE = "application/problem+json"
MAX_FIELD_ERRORS = 10
BLOCKS = get_args(get_args(Block)[0])
REQUEST_PARTS: tuple[type[Strict], ...] = (JobSpec, SweepSpec, Optimizer, Augment, *BLOCKS)
FIELD_NAMES = {name for part in REQUEST_PARTS for name in part.model_fields}
NESTED_FIELDS = {
    name: f"{field}.{name}"
    for field, part in (("optimizer", Optimizer), ("augment", Augment))
    for name in part.model_fields.keys() - JobSpec.model_fields.keys()
}
BLOCK_TYPES = " or ".join(f'"{block.model_fields["type"].default}"' for block in BLOCKS)
HTTP_CODES = {404: "route_not_found", 405: "method_not_allowed"}
DATABASE_ERRORS = (exc.OperationalError, exc.InterfaceError, exc.InternalError, exc.TimeoutError)
DISK_FULL = {"SQLITE_FULL", "SQLITE_IOERR_WRITE", "SQLITE_IOERR_SHMSIZE", "53100"}


class FieldError(Record):
    field: str
    """A path such as `optimizer.learning_rate` or `model.2`, counting blocks from 0."""
    message: str


class Problem(Record):
    type: str = "about:blank"
    title: str
    status: int
    code: str
    """Stable, for programs to act on."""
    detail: str
    """What is wrong and what to do, for people."""
    errors: list[FieldError]


def documented(*statuses: int | str) -> dict[int | str, dict[str, Any]]:
    """Entries for a route's `responses`."""
    content = {MEDIA_TYPE: {"schema": {"$ref": "#/components/schemas/Problem"}}}
    return {status: {"content": content} for status in statuses}


def problem(
    status: int,
    code: str,
    detail: str,
    errors: list[FieldError] | None = None,
    headers: Mapping[str, str] | None = None,
) -> Response:
    title = HTTPStatus(status).phrase
    body = Problem(title=title, status=status, code=code, detail=detail, errors=errors or [])
    # `json.dumps` escapes the lone surrogates that a request's own text may hold.
    return Response(json.dumps(body.model_dump()), status, headers, MEDIA_TYPE)


def too_large(limit: int) -> Response:
    return problem(413, "body_too_large", f"This request may hold {limit:,} bytes at most.")


async def refused(_: Request, error: RefusalError) -> Response:
    if error.field is not None:
        return _about_fields(error.code, [FieldError(field=error.field, message=str(error))])
    headers = {"WWW-Authenticate": "Bearer"} if error.status == 401 else None
    return problem(error.status, error.code, str(error), headers=headers)


async def database_failed(_: Request, error: Exception) -> Response:
    """The driver's words name hosts and users, so they go to the log alone."""
    _log_outage("the database", error)
    original = getattr(error, "orig", None)
    if {getattr(original, name, None) for name in ("sqlite_errorname", "sqlstate")} & DISK_FULL:
        detail = "The disk of the server's database is full. Free some space on it."
        return problem(507, "storage_failed", detail)
    detail = "The server cannot use its database. Try again shortly."
    return problem(503, "database_unavailable", detail, headers={"Retry-After": "1"})


def _log_outage(what: str, error: BaseException) -> None:
    _log_once(f"could not use {what}: {cause(error)}", in_second=int(time.monotonic()))


@lru_cache(16)
def _log_once(message: str, in_second: int) -> None:
    log.error(message)


def handle_problems(app: FastAPI) -> None:
    app.exception_handler(RefusalError)(refused)
    for error_type in DATABASE_ERRORS:
        app.exception_handler(error_type)(database_failed)

    @app.exception_handler(RequestValidationError)
    async def invalid(_: Request, error: RequestValidationError) -> Response:
        errors = [field_error(each) for each in error.errors()[:MAX_FIELD_ERRORS]]
        return _about_fields("invalid_request", errors)

    @app.exception_handler(HTTPException)
    async def unroutable(request: Request, error: HTTPException) -> Response:
        if error.status_code == 413:
            return too_large(request.scope[MAX_BODY_SIZE_SCOPE_KEY])
        code = HTTP_CODES.get(error.status_code, "bad_request")
        detail = f"{error.detail}. The API is described at /docs."
        return problem(error.status_code, code, detail, headers=error.headers)

    @app.exception_handler(ClientDisconnect)
    async def abandoned(_: Request, __: ClientDisconnect) -> Response:
        return problem(400, "bad_request", "The connection closed before the body ended.")

    @app.exception_handler(DatasetError)
    async def unavailable(_: Request, error: DatasetError) -> Response:
        return problem(503, error.code, str(error))

    @app.exception_handler(OSError)
    async def not_stored(_: Request, error: OSError) -> Response:
        _log_outage("the stored files", error)
        if error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
            detail = f"The server cannot store this: {os.strerror(error.errno)}. Free some space."
            return problem(507, "storage_failed", detail)
        detail = f"The server cannot use its stored files. The cause is in its {LOG_FILE}."
        return problem(503, "storage_unavailable", detail)

    @app.exception_handler(Exception)
    async def unexpected(_: Request, __: Exception) -> Response:
        detail = f"The server failed. The cause is in {LOG_FILE} in its data folder."
        return problem(500, "internal_error", detail)


def _about_fields(code: str, errors: list[FieldError]) -> Response:
    detail = " ".join(f"{error.field}: {error.message}" for error in errors)
    return problem(422, code, detail, errors)


def field_error(error: Mapping[str, Any]) -> FieldError:
    source, *path = error["loc"]
    if error["type"] == "json_invalid":
        message = f"Not valid JSON: {error['ctx']['error']} at character {path[0]}."
        return FieldError(field=source, message=message)
    if not path:
        message = "Send a JSON object, with the header Content-Type: application/json."
        return FieldError(field=source, message=message)
    if path[0] == "model":
        del path[1:4:2]  # pydantic's union tags, as in `model.blocks.0.conv.filters`
    elif path[0] == "seeds":
        del path[1:2]
    return FieldError(field=".".join(map(str, path)), message=_explain(error))


def _explain(error: Mapping[str, Any]) -> str:
    match error["type"]:
        case "extra_forbidden":
            name = error["loc"][-1]
            close = difflib.get_close_matches(name[:100], FIELD_NAMES - {name}, n=1)
            meant = NESTED_FIELDS.get(name) or next(iter(close), None)
            return f"Unknown field. Did you mean {meant!r}?" if meant else "Unknown field."
        case "union_tag_invalid" | "union_tag_not_found":
            return f'A block needs a "type" of {BLOCK_TYPES}.'
        case "string_pattern_mismatch":
            return "It may not hold a NUL character."
        case "list_type" if "grid" in error["loc"][:2]:
            return "Give a list of values."
        case "list_type":
            return "Give a preset's name or a list of blocks."
        case "model_type" | "model_attributes_type" | "dict_type":
            return "Input should be an object."
    return f"{error['msg']}."

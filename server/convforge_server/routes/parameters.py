"""What routes take besides their own input: the caller, the server's services, and paging."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Annotated, Protocol, TypeVar

from fastapi import Depends, Header, Query, Request

from convforge_server.errors import ForbiddenError
from convforge_server.predictions import Predictors
from convforge_server.records import Caller, Page
from convforge_server.services import Services
from convforge_server.streams import Streams


class _HasId(Protocol):
    @property
    def id(self) -> str: ...


Listed = TypeVar("Listed", bound=_HasId)


@dataclass(frozen=True)
class Paging:
    after: str | None
    limit: int

    def of(self, items: Sequence[Listed]) -> "Page[Listed]":
        """A page of a short list that is held in memory, in order of id."""
        later = [item for item in items if item.id > (self.after or "")]
        later.sort(key=lambda item: item.id)
        return Page(data=later[: self.limit], has_more=len(later) > self.limit)


# These are coroutines because FastAPI would hand each plain function to a thread.
async def _services(request: Request) -> Services:
    services: Services = request.app.state.services
    return services


async def _caller(request: Request) -> Caller:
    caller: Caller = request.user
    return caller


async def _admin(request: Request) -> Caller:
    caller = await _caller(request)
    if not caller.admin:
        raise ForbiddenError("admin_required", "Only an admin's token may do this.")
    return caller


async def _streams(request: Request) -> Streams:
    streams: Streams = request.app.state.streams
    return streams


async def _predictors(request: Request) -> Predictors:
    predictors: Predictors = request.app.state.predictors
    return predictors


async def _paging(
    after: Annotated[str | None, Query(description="The last id of the page before.")] = None,
    limit: Annotated[int, Query(ge=1, le=1000)] = 100,
) -> Paging:
    return Paging(after, limit)


IdempotencyKey = Annotated[str | None, Header(min_length=1, max_length=255)]
UseServices = Annotated[Services, Depends(_services)]
UseCaller = Annotated[Caller, Depends(_caller)]
UseAdmin = Annotated[Caller, Depends(_admin)]
UseStreams = Annotated[Streams, Depends(_streams)]
UsePredictors = Annotated[Predictors, Depends(_predictors)]
UsePaging = Annotated[Paging, Depends(_paging)]

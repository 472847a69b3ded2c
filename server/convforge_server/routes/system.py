"""The server itself: its workers, limits, health and metrics."""

import asyncio
from dataclasses import asdict
from pathlib import Path
from typing import Literal

import sqlalchemy as sa
from anyio import to_thread
from fastapi import APIRouter, Request, Response
from fastapi.responses import PlainTextResponse
from prometheus_client import CONTENT_TYPE_PLAIN_0_0_4
from sqlalchemy.exc import SQLAlchemyError

from convforge_engine.records import Record
from convforge_server import VERSION
from convforge_server.problems import database_failed
from convforge_server.records import Page, Worker
from convforge_server.routes.parameters import UseAdmin, UseCaller, UsePaging, UseServices
from convforge_server.settings import MB
from convforge_server.store.database import is_postgres, read_all
from convforge_server.store.tables import tokens

router = APIRouter(tags=["server"])

HEALTH_SECONDS = 3


class WorkerPage(Page[Worker]):
    gpu_unusable: str | None
    """Why there is no GPU worker: the driver, the card's age or a missing extra."""
    dataset_workers: list[Worker]
    """The workers that decode uploads. Those in `data` train."""


class UserLimits(Record):
    upload_bytes: int
    unpacked_bytes: int
    decoded_bytes: int
    files: int
    """These four are for one upload."""
    queued_jobs: int
    """Of one user, paused ones included."""
    stored_bytes: int
    """Of one user's uploads, models and checkpoints."""


class Me(Record):
    user: str
    admin: bool
    queued_jobs: int
    stored_bytes: int


class Health(Record):
    status: Literal["ok"]
    version: str


@router.get("/workers")
def list_workers(services: UseServices, caller: UseCaller, paging: UsePaging) -> WorkerPage:
    workers = services.workers.all()
    if not caller.admin:
        own = services.queries.owned(caller.user, [job for each in workers for job in each.jobs])
        workers = [each.model_copy(update={"jobs": sorted(own & {*each.jobs})}) for each in workers]
    return WorkerPage(
        **dict(paging.of([worker for worker in workers if worker.type != "dataset"])),
        gpu_unusable=services.workers.why_none("gpu"),
        dataset_workers=[worker for worker in workers if worker.type == "dataset"],
    )


@router.get("/limits")
async def get_limits(services: UseServices) -> UserLimits:
    """Lets a client refuse an upload before sending any of it."""
    settings = services.settings
    return UserLimits(
        **asdict(settings.limits),
        queued_jobs=settings.max_queued_jobs,
        stored_bytes=settings.max_stored_mb * MB,
    )


@router.get("/me")
def get_me(services: UseServices, caller: UseCaller) -> Me:
    """Whose token this is, and how much of the `/limits` they have used."""
    return Me(
        **caller._asdict(),
        queued_jobs=services.queries.lines.of(caller.user).waiting,
        stored_bytes=services.quotas.stored_bytes(caller.user),
    )


@router.get("/metrics", response_class=PlainTextResponse)
def get_metrics(request: Request, _: UseAdmin) -> Response:
    """For Prometheus, with an admin's token."""
    return Response(request.app.state.metrics.text(), media_type=CONTENT_TYPE_PLAIN_0_0_4)


@router.get("/health", response_model=Health)
async def get_health(request: Request, services: UseServices) -> Health | Response:
    """Needs no token. It is 503 while the database does not answer."""
    try:
        async with asyncio.timeout(HEALTH_SECONDS):
            await to_thread.run_sync(_probe, services.database, abandon_on_cancel=True)
    except (OSError, SQLAlchemyError) as error:  # a timeout is an OSError
        return await database_failed(request, error)
    return Health(status="ok", version=VERSION)


def _probe(database: sa.Engine) -> None:
    if not is_postgres(database):
        Path(str(database.url.database)).stat()  # an open connection outlives its deleted file
    read_all(database, sa.select(tokens.c.name).limit(1))

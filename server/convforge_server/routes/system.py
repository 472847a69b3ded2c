"""The server itself: its workers and its health."""

from typing import Literal

from fastapi import APIRouter
from fastapi.responses import RedirectResponse

from convforge_server import VERSION
from convforge_server.records import Page, Record, Worker
from convforge_server.routes.parameters import UsePaging, UseServices

router = APIRouter(tags=["server"])


class WorkerPage(Page[Worker]):
    gpu_unusable: str | None
    """Why there is no GPU worker: the driver, the card's age or a missing extra."""


class Health(Record):
    status: Literal["ok"]
    version: str


@router.get("/workers")
def list_workers(services: UseServices, paging: UsePaging) -> WorkerPage:
    page = paging.of(services.workers.usable())
    return WorkerPage(**dict(page), gpu_unusable=services.workers.why_none("gpu"))


@router.get("/health")
async def get_health() -> Health:
    return Health(status="ok", version=VERSION)


@router.get("/", include_in_schema=False)
async def home() -> RedirectResponse:
    return RedirectResponse("/docs")

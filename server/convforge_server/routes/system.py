"""The server itself: its workers, limits and health."""

from typing import Literal

from fastapi import APIRouter
from fastapi.responses import RedirectResponse

from convforge_engine.data.limits import Limits
from convforge_server import VERSION
from convforge_server.records import Page, Record, Worker
from convforge_server.routes.parameters import UsePaging, UseServices

router = APIRouter(tags=["server"])


class WorkerPage(Page[Worker]):
    gpu_unusable: str | None
    """Why there is no GPU worker: the driver, the card's age or a missing extra."""
    dataset_workers: list[Worker]
    """The workers that decode uploads. Those in `data` train."""


class Health(Record):
    status: Literal["ok"]
    version: str


@router.get("/workers")
def list_workers(services: UseServices, paging: UsePaging) -> WorkerPage:
    workers = services.workers.all()
    return WorkerPage(
        **dict(paging.of([worker for worker in workers if worker.type != "dataset"])),
        gpu_unusable=services.workers.why_none("gpu"),
        dataset_workers=[worker for worker in workers if worker.type == "dataset"],
    )


@router.get("/limits")
async def get_limits(services: UseServices) -> Limits:
    """Lets a client refuse an upload before sending any of it."""
    return services.settings.limits


@router.get("/health")
async def get_health() -> Health:
    return Health(status="ok", version=VERSION)


@router.get("/", include_in_schema=False)
async def home() -> RedirectResponse:
    return RedirectResponse("/docs")

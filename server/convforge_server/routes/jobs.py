"""Submit, follow and manage jobs."""

from collections.abc import AsyncIterator
from typing import Annotated

from fastapi import APIRouter, Body, Depends, Header, Query, Response
from fastapi.openapi.models import Example
from fastapi.sse import EventSourceResponse, ServerSentEvent

from convforge_server.records import Job, JobSpec, Page, Status
from convforge_server.routes.parameters import UsePaging, UseServices, UseStreams
from convforge_server.submission import submit

router = APIRouter(prefix="/jobs", tags=["jobs"])

EXAMPLES = {
    "defaults": Example(summary="Only a dataset", value={"dataset": "digits"}),
    "preset": Example(
        summary="A preset, with part of its recipe changed",
        value={
            "dataset": "mnist",
            "model": "paper",
            "epochs": 5,
            "seed": 1,
            "optimizer": {"name": "adamw", "learning_rate": 0.003},
            "name": "first try",
        },
    ),
    "blocks": Example(
        summary="A network of your own, on the CPU",
        value={
            "dataset": "digits",
            "type": "cpu",
            "model": [
                {"type": "conv", "filters": 32, "kernel": 3, "padding": "same", "pool": 2},
                {"type": "dense", "units": 128, "dropout": 0.2},
            ],
            "epochs": 20,
            "batch_size": 32,
        },
    ),
}


@router.post("", status_code=201)
def submit_job(
    spec: Annotated[JobSpec, Body(openapi_examples=EXAMPLES)],
    services: UseServices,
    response: Response,
    idempotency_key: Annotated[str | None, Header(min_length=1, max_length=255)] = None,
) -> Job:
    """Queues a job. Sent again with the same `Idempotency-Key`, it returns the first job."""
    job = submit(services, spec, idempotency_key)
    response.headers["Location"] = f"/jobs/{job.id}"
    return job


@router.get("")
def list_jobs(
    services: UseServices,
    paging: UsePaging,
    status: Annotated[list[Status] | None, Query(description="May be repeated.")] = None,
) -> Page[Job]:
    """Newest first."""
    return services.queries.page(status or (), paging.after, paging.limit)


@router.get("/{job_id}")
def get_job(job_id: str, services: UseServices) -> Job:
    return services.queries.get(job_id)


@router.delete("/{job_id}", status_code=204)
def delete_job(job_id: str, services: UseServices) -> None:
    """Removes a finished job, with its events, report and weights."""
    services.jobs.delete(job_id)


@router.post("/{job_id}/cancel")
def cancel_job(job_id: str, services: UseServices) -> Job:
    return services.queries.describe(services.jobs.cancel(job_id))


def _require_job(job_id: str, services: UseServices) -> None:
    """A stream's own body runs too late to answer 404."""
    services.queries.row(job_id)


@router.get(
    "/{job_id}/events", response_class=EventSourceResponse, dependencies=[Depends(_require_job)]
)
async def stream_events(
    job_id: str, streams: UseStreams, last_event_id: Annotated[int, Header(ge=0, lt=2**31)] = 0
) -> AsyncIterator[ServerSentEvent]:
    """Server-sent `status`, `progress` and `epoch` events, from the job's first or from the one
    after `Last-Event-ID`. The stream ends after the last status."""
    async for event in streams.follow(job_id, last_event_id):
        yield ServerSentEvent(id=str(event.number), event=event.kind, raw_data=event.data)

"""Submit, follow and manage jobs."""

from collections.abc import AsyncIterator
from contextlib import suppress
from typing import Annotated

from fastapi import APIRouter, Body, Depends, Header, Query, Request, Response
from fastapi.concurrency import run_in_threadpool
from fastapi.openapi.models import Example
from fastapi.sse import EventSourceResponse, ServerSentEvent

from convforge_server.errors import RefusalError
from convforge_server.problems import DATABASE_ERRORS
from convforge_server.records import Job, JobSpec, Page, Status
from convforge_server.routes.parameters import (
    IdempotencyKey,
    UseCaller,
    UsePaging,
    UseServices,
    UseStreams,
)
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


# The busiest routes are coroutines, as a plain function's answer is checked on a second thread.
@router.post("", status_code=201)
async def submit_job(
    spec: Annotated[JobSpec, Body(openapi_examples=EXAMPLES)],
    services: UseServices,
    caller: UseCaller,
    response: Response,
    idempotency_key: IdempotencyKey = None,
) -> Job:
    """Queues a job. Sent again with the same `Idempotency-Key`, it returns the first job."""
    job = await run_in_threadpool(submit, services, caller, spec, idempotency_key)
    response.headers["Location"] = f"/jobs/{job.id}"
    return job


@router.get("")
def list_jobs(
    services: UseServices,
    caller: UseCaller,
    paging: UsePaging,
    status: Annotated[list[Status] | None, Query(description="May be repeated.")] = None,
    owner: Annotated[str | None, Query(description="Only this user's.")] = None,
    sweep: Annotated[
        str | None, Query(description="Only this sweep's runs or, with `none`, no sweep's.")
    ] = None,
    setting: Annotated[int | None, Query(ge=0, lt=2**31, description="Of that sweep.")] = None,
    history: Annotated[bool, Query(description="If false, each `history` is empty.")] = True,
) -> Page[Job]:
    """Yours or, for an admin, everyone's. Newest first."""
    if owner is not None and not caller.manages(owner):
        return Page[Job](data=[], has_more=False)
    owner = owner if caller.admin else caller.user
    return services.queries.page(
        owner,
        status or (),
        paging.after,
        paging.limit,
        sweep=sweep,
        setting=setting,
        history=history,
    )


@router.get("/{job_id}")
async def get_job(job_id: str, services: UseServices, caller: UseCaller) -> Job:
    return await run_in_threadpool(services.queries.get, job_id, caller)


def _own_job(job_id: str, services: UseServices, caller: UseCaller) -> str:
    services.queries.row(job_id, caller)
    return job_id


OwnJob = Annotated[str, Depends(_own_job)]


@router.delete("/{job_id}", status_code=204)
def delete_job(job: OwnJob, services: UseServices) -> None:
    """Removes a finished job, with its events, report and weights."""
    services.jobs.delete(job)


@router.post("/{job_id}/cancel")
def cancel_job(job: OwnJob, services: UseServices) -> Job:
    return services.queries.describe(services.jobs.cancel(job))


@router.post("/{job_id}/pause")
def pause_job(job: OwnJob, services: UseServices) -> Job:
    """Frees the job's worker. Once resumed, it ends with the weights that it would have had."""
    return services.queries.describe(services.jobs.pause(job))


@router.post("/{job_id}/resume")
def resume_job(job: OwnJob, services: UseServices) -> Job:
    """Queues a paused job, to go on from where it stopped."""
    return services.queries.describe(services.jobs.resume(job))


@router.get("/{job_id}/events", response_class=EventSourceResponse)
async def stream_events(
    job: OwnJob,
    request: Request,
    streams: UseStreams,
    last_event_id: Annotated[int, Header(ge=0, lt=2**31)] = 0,
) -> AsyncIterator[ServerSentEvent]:
    """Server-sent `status`, `progress` and `epoch` events, from the job's first or from the one
    after `Last-Event-ID`. The stream ends after the last status."""
    with suppress(RefusalError, *DATABASE_ERRORS):  # the client learns why when it reconnects
        async for event in streams.follow(job, last_event_id):
            await request.app.state.access.caller(request.scope)  # its token may be revoked
            yield ServerSentEvent(id=str(event.number), event=event.kind, raw_data=event.data)

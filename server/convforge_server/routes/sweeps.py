"""Submit, follow and manage sweeps."""

from collections.abc import AsyncIterator
from contextlib import aclosing, suppress
from typing import Annotated

from fastapi import APIRouter, Body, Depends, Request, Response
from fastapi.concurrency import run_in_threadpool
from fastapi.openapi.models import Example
from fastapi.sse import EventSourceResponse, ServerSentEvent

from convforge_server.errors import RefusalError
from convforge_server.jobs import ACTIVE
from convforge_server.problems import DATABASE_ERRORS
from convforge_server.records import Page
from convforge_server.routes.downloads import attachment
from convforge_server.routes.parameters import (
    IdempotencyKey,
    UseCaller,
    UsePaging,
    UseServices,
    UseStreams,
)
from convforge_server.store.database import Row
from convforge_server.sweeps import submission
from convforge_server.sweeps.records import ListedSweep, Sweep, SweepSpec
from convforge_server.sweeps.table import runs_csv

router = APIRouter(prefix="/sweeps", tags=["sweeps"])

EXAMPLES = {
    "grid": Example(
        summary="Three learning rates, five seeds each",
        value={
            "job": {"dataset": "digits", "epochs": 5},
            "grid": {"optimizer.learning_rate": [0.001, 0.003, 0.01]},
            "seeds": 5,
        },
    ),
    "seeds": Example(summary="Seeds alone", value={"job": {"dataset": "digits"}, "seeds": [1, 7]}),
}


class Csv(Response):
    media_type = "text/csv"


def _own_sweep(sweep_id: str, services: UseServices, caller: UseCaller) -> Row:
    return services.sweep_queries.row(sweep_id, caller)


OwnSweep = Annotated[Row, Depends(_own_sweep)]


@router.post("", status_code=201)
def submit_sweep(
    spec: Annotated[SweepSpec, Body(openapi_examples=EXAMPLES)],
    services: UseServices,
    caller: UseCaller,
    response: Response,
    idempotency_key: IdempotencyKey = None,
) -> Sweep:
    """Queues every run, or none. `GET /jobs?sweep=ID` lists them. Sent again with the same
    `Idempotency-Key`, it returns the first sweep."""
    sweep = submission.submit_sweep(services, caller, spec, idempotency_key)
    response.headers["Location"] = f"/sweeps/{sweep.id}"
    return sweep


@router.get("")
def list_sweeps(services: UseServices, caller: UseCaller, paging: UsePaging) -> Page[ListedSweep]:
    """Yours or, for an admin, everyone's. Newest first, and without their rows."""
    return services.sweep_queries.page(caller, paging.after, paging.limit)


@router.get("/{sweep_id}")
def get_sweep(sweep: OwnSweep, services: UseServices) -> Sweep:
    return services.sweep_queries.describe(sweep)


@router.delete("/{sweep_id}", status_code=204)
def delete_sweep(sweep: OwnSweep, services: UseServices) -> None:
    """Removes a sweep that has ended, with its runs and their weights."""
    services.sweeps.delete(sweep)


@router.post("/{sweep_id}/cancel")
def cancel_sweep(sweep: OwnSweep, services: UseServices) -> Sweep:
    """Cancels the runs that have not ended. The others stay in the summary."""
    services.sweeps.cancel(sweep)
    return services.sweep_queries.describe(sweep)


@router.get("/{sweep_id}/runs.csv", response_class=Csv)
def download_runs(sweep: OwnSweep, services: UseServices) -> Response:
    """A row for each run. Text that a spreadsheet would run as a formula gets a leading `'`."""
    content = runs_csv(SweepSpec.model_validate(sweep.spec), services.sweep_queries.runs(sweep.id))
    return Csv(content, headers=attachment(f"{sweep.id}.csv"))


@router.get("/{sweep_id}/events", response_class=EventSourceResponse)
async def stream_sweep(
    sweep: OwnSweep, request: Request, services: UseServices, streams: UseStreams
) -> AsyncIterator[ServerSentEvent]:
    """Server-sent `progress` events, each holding the whole sweep: one at once, and then as runs
    start and end, ten a second at most. The stream ends with the sweep."""
    queries, sent = services.sweep_queries, None
    with suppress(RefusalError, *DATABASE_ERRORS):  # the client learns why when it reconnects
        async with aclosing(streams.changes(sweep.id)) as changes:
            async for _ in changes:
                progress = (await run_in_threadpool(queries.listed, sweep)).progress
                if (counts := progress.model_dump(exclude={"seconds_left"})) == sent:
                    continue
                await request.app.state.access.caller(request.scope)  # its token may be revoked
                now, sent = await run_in_threadpool(queries.describe, sweep), counts
                yield ServerSentEvent(event="progress", raw_data=now.model_dump_json())
                if now.status not in ACTIVE:
                    return

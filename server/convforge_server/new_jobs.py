"""A job that is ready to be queued, and the rows that it starts as."""

import time
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from convforge_engine.data.dataset import DatasetInfo
from convforge_engine.data.named import NAMED
from convforge_engine.network import Network
from convforge_server.ids import new_id
from convforge_server.records import JobSpec, Progress, StatusChange

# A small job takes a large GPU about two seconds at most, and little of its memory.
SMALL_JOB_FLOP = 2e14
SMALL_JOB_PARAMETERS = 10**7
LEAST_STEP_FLOP = 2e9  # what a GPU could have done in the time that any step takes

_QUEUED = StatusChange(status="queued", attempt=1).model_dump_json()


@dataclass(frozen=True)
class NewJob:
    owner: str
    spec: JobSpec  # completed
    network: Network
    dataset_name: str
    dataset: DatasetInfo
    steps: int
    idempotency_key: str | None = None
    request_sha256: str | None = None

    @property
    def is_small(self) -> bool:
        """Whether so much of its time is set-up and hand-off that others should run beside it."""
        flop = self.steps * max(self.network.training_flop * self.spec.batch_size, LEAST_STEP_FLOP)
        return flop <= SMALL_JOB_FLOP and self.network.parameter_count <= SMALL_JOB_PARAMETERS


def first_row(job: NewJob) -> dict[str, Any]:
    spec = job.spec
    return _arrival() | {
        "owner": job.owner,
        "idempotency_key": job.idempotency_key,
        "request_sha256": job.request_sha256,
        "type": spec.type,
        "priority": spec.priority,
        "seed": spec.seed,
        "small": job.is_small,
        "status": "queued",
        "attempt": 1,
        "turn": 1,
        "last_event": 1,
        "spec": spec.model_dump(),
        "dataset_id": None if spec.dataset in NAMED else spec.dataset,
        "parent_id": spec.parent,
        "dataset_name": job.dataset_name,
        "image": job.dataset.image._asdict(),
        "blocks": [block.model_dump() for block in job.network.blocks],
        "progress": Progress(epoch=0, epochs=spec.epochs, step=0, steps=job.steps).model_dump(),
    }


def run_rows(
    sweep_id: str, settings: Sequence[NewJob], seeds: Sequence[int]
) -> list[dict[str, Any]]:
    """Seed by seed, so that a sweep which is cut short has tried its settings alike."""
    rows: list[dict[str, Any]] = [
        first_row(job) | {"sweep_id": sweep_id, "setting": n} for n, job in enumerate(settings)
    ]
    return [
        row | _arrival() | {"seed": seed, "spec": row["spec"] | {"seed": seed}}
        for seed in seeds
        for row in rows
    ]


def first_event(job_id: str) -> dict[str, object]:
    return {"job_id": job_id, "number": 1, "kind": "status", "data": _QUEUED}


def _arrival() -> dict[str, Any]:
    now = time.time()
    return {"id": new_id(), "created_at": now, "queued_at": now}

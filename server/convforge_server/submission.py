"""Turns a request into a queued job: checks it, fills in its defaults, and replays a repeat."""

import hashlib
import json

from sqlalchemy.exc import IntegrityError

from convforge_engine import presets
from convforge_engine.checkpoint import TrainedModel
from convforge_engine.data.named import NAMED
from convforge_engine.errors import InvalidSpecError
from convforge_server.errors import InvalidError, NotFoundError, RefusalError
from convforge_server.jobs import NewJob
from convforge_server.records import LOCAL_OWNER, Job, JobSpec
from convforge_server.services import Services
from convforge_server.store.database import Row
from convforge_server.store.dataset_queries import Trainable


def submit(services: Services, request: JobSpec, idempotency_key: str | None) -> Job:
    asked = json.dumps(request.model_dump(exclude_unset=True), sort_keys=True)
    request_sha256 = hashlib.sha256(asked.encode()).hexdigest()

    def attempt() -> Row:
        return _earlier(services, idempotency_key, request_sha256) or services.jobs.create(
            _complete(services, request, idempotency_key, request_sha256)
        )

    try:
        row = attempt()
    except IntegrityError:  # another request has just used the key, or deleted what this one names
        row = attempt()
    return services.queries.describe(row)


def _earlier(services: Services, idempotency_key: str | None, request_sha256: str) -> Row | None:
    row = services.queries.row_with_key(LOCAL_OWNER, idempotency_key) if idempotency_key else None
    if row and row.request_sha256 != request_sha256:
        raise InvalidError(
            "idempotency_key_reused",
            f"This key made job {row.id} from a different body. Use a new key.",
            "Idempotency-Key",
        )
    return row


def _complete(
    services: Services, request: JobSpec, idempotency_key: str | None, request_sha256: str
) -> NewJob:
    dataset_id, name, dataset = _find_dataset(services, request.dataset)
    parent = _find_parent(services, request.parent) if request.parent else None
    try:
        spec = presets.complete(request, dataset, parent)
    except InvalidSpecError as error:
        raise InvalidError(error.code, str(error), error.field) from error
    device_type = spec.type or ("cpu" if services.workers.why_none("gpu") else "gpu")
    spec = spec.model_copy(update={"dataset": dataset_id, "type": device_type})
    blocks = presets.network_of(spec, dataset).blocks
    steps = presets.total_steps(spec, dataset)
    return NewJob(
        LOCAL_OWNER, idempotency_key, request_sha256, spec, blocks, name, dataset.image, steps
    )


def _find_dataset(services: Services, key: str) -> Trainable:
    try:
        return services.dataset_queries.trainable(key)
    except NotFoundError as error:
        message = f"{error} Choose from: {', '.join(NAMED)}; or upload your own."
        raise InvalidError("unknown_dataset", message, "dataset") from error


def _find_parent(services: Services, job_id: str) -> TrainedModel:
    try:
        return services.trained_model(job_id)
    except RefusalError as error:
        raise InvalidError("unknown_parent", str(error), "parent") from error

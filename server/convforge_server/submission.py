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
from convforge_server.records import Caller, Job, JobSpec
from convforge_server.services import Services
from convforge_server.store.database import Row
from convforge_server.store.dataset_queries import Trainable


def submit(
    services: Services, caller: Caller, request: JobSpec, idempotency_key: str | None
) -> Job:
    asked = json.dumps(request.model_dump(exclude_unset=True), sort_keys=True)
    request_sha256 = hashlib.sha256(asked.encode()).hexdigest()

    def attempt() -> Job:
        if idempotency_key and (row := _earlier(services, caller, idempotency_key, request_sha256)):
            return services.queries.describe(row)
        job = _complete(services, caller, request, idempotency_key, request_sha256)
        services.quotas.check_not_full(caller.user)
        with services.queries.lines.admitting(caller.user, services.settings.max_queued_jobs):
            return services.new_jobs.write(job)

    try:
        return attempt()
    except IntegrityError:  # another request has just used the key, or deleted what this one names
        return attempt()


def _earlier(services: Services, caller: Caller, key: str, request_sha256: str) -> Row | None:
    row = services.queries.row_with_key(caller.user, key)
    if row and row.request_sha256 != request_sha256:
        raise InvalidError(
            "idempotency_key_reused",
            f"This key made job {row.id} from a different body. Use a new key.",
            "Idempotency-Key",
        )
    return row


def _complete(
    services: Services,
    caller: Caller,
    request: JobSpec,
    idempotency_key: str | None,
    request_sha256: str,
) -> NewJob:
    dataset_id, name, dataset = _find_dataset(services, caller, request.dataset)
    parent = _find_parent(services, caller, request.parent) if request.parent else None
    try:
        spec = presets.complete(request, dataset, parent)
    except InvalidSpecError as error:
        raise InvalidError(error.code, str(error), error.field) from error
    device_type = spec.type or ("cpu" if services.workers.why_none("gpu") else "gpu")
    spec = spec.model_copy(update={"dataset": dataset_id, "type": device_type})
    blocks = presets.network_of(spec, dataset).blocks
    steps = presets.total_steps(spec, dataset)
    return NewJob(
        caller.user, idempotency_key, request_sha256, spec, blocks, name, dataset.image, steps
    )


def _find_dataset(services: Services, caller: Caller, key: str) -> Trainable:
    try:
        return services.dataset_queries.trainable(key, caller)
    except NotFoundError as error:
        message = f"{error} Choose from: {', '.join(NAMED)}; or upload your own."
        raise InvalidError("unknown_dataset", message, "dataset") from error


def _find_parent(services: Services, caller: Caller, job_id: str) -> TrainedModel:
    try:
        return services.trained_model(services.queries.row(job_id, caller).id)
    except RefusalError as error:
        raise InvalidError("unknown_parent", str(error), "parent") from error

"""Turns a request into a queued job: checks it, fills in its defaults, and replays a repeat."""

import hashlib
import json

from sqlalchemy.exc import IntegrityError

from convforge_engine import presets
from convforge_engine.data.dataset import DatasetInfo
from convforge_engine.data.named import NAMED
from convforge_engine.errors import InvalidSpecError
from convforge_engine.schedule import Schedule
from convforge_server.errors import InvalidError
from convforge_server.jobs import NewJob
from convforge_server.records import Job, JobSpec
from convforge_server.services import Services

LOCAL_OWNER = "local"  # everyone on loopback


def submit(services: Services, request: JobSpec, idempotency_key: str | None) -> Job:
    asked = json.dumps(request.model_dump(exclude_unset=True), sort_keys=True)
    request_sha256 = hashlib.sha256(asked.encode()).hexdigest()
    dataset = _find_dataset(request.dataset)
    try:
        spec = presets.complete(request, dataset)
    except InvalidSpecError as error:
        raise InvalidError(error.code, str(error), error.field) from error
    if spec.type is None:
        spec = spec.model_copy(
            update={"type": "cpu" if services.workers.why_none("gpu") else "gpu"}
        )
    blocks = presets.network_of(spec, dataset).blocks
    steps = Schedule(spec, dataset.splits["train"]).total_steps
    try:
        row = services.jobs.create(
            NewJob(LOCAL_OWNER, idempotency_key, request_sha256, spec, blocks, steps)
        )
    except IntegrityError:
        earlier = idempotency_key and services.queries.row_with_key(LOCAL_OWNER, idempotency_key)
        if not earlier:
            raise
        if earlier.request_sha256 != request_sha256:
            raise InvalidError(
                "idempotency_key_reused",
                f"This key made job {earlier.id} from a different body. Use a new key.",
                "Idempotency-Key",
            ) from None
        row = earlier
    return services.queries.describe(row)


def _find_dataset(name: str) -> DatasetInfo:
    if name not in NAMED:
        raise InvalidError(
            "unknown_dataset",
            f"There is no dataset {name!r}. Choose from: {', '.join(NAMED)}.",
            "dataset",
        )
    return NAMED[name]

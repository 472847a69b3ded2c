"""Turns a request into a queued job: checks it, fills in its defaults, and replays a repeat."""

import hashlib
import json
from collections.abc import Callable
from dataclasses import replace
from typing import TypeVar

from pydantic import BaseModel
from sqlalchemy.exc import IntegrityError

from convforge_engine import presets
from convforge_engine.checkpoint import TrainedModel
from convforge_engine.data.named import NAMED
from convforge_engine.devices import DeviceType
from convforge_engine.errors import InvalidSpecError
from convforge_server.errors import InvalidError, NotFoundError, RefusalError
from convforge_server.new_jobs import NewJob
from convforge_server.records import Caller, Job, JobSpec
from convforge_server.services import Services
from convforge_server.store.database import Row
from convforge_server.store.dataset_queries import Trainable

T = TypeVar("T")


def submit(
    services: Services, caller: Caller, request: JobSpec, idempotency_key: str | None
) -> Job:
    request_sha256 = sha256_of(request)

    def attempt() -> Job:
        queries = services.queries
        if idempotency_key and (row := queries.row_with_key(caller.user, idempotency_key)):
            check_repeat("job", row, request_sha256)
            return queries.describe(row)
        job = Completion(services, caller).job(request)
        job = replace(job, idempotency_key=idempotency_key, request_sha256=request_sha256)
        services.quotas.check_not_full(caller.user)
        with queries.lines.admitting(caller.user, services.settings.max_queued_jobs):
            return services.new_jobs.write(job)

    return retried(attempt)


def sha256_of(request: BaseModel) -> str:
    asked = json.dumps(request.model_dump(exclude_unset=True), sort_keys=True)
    return hashlib.sha256(asked.encode()).hexdigest()


def check_repeat(kind: str, earlier: Row, request_sha256: str) -> None:
    if earlier.request_sha256 != request_sha256:
        raise InvalidError(
            "idempotency_key_reused",
            f"This key made {kind} {earlier.id} from a different body. Use a new key.",
            "Idempotency-Key",
        )


def retried(attempt: Callable[[], T], also_after: type[Exception] = IntegrityError) -> T:
    """Once more if another request has just used the key, or deleted what this one names."""
    try:
        return attempt()
    except (IntegrityError, also_after):
        return attempt()


class Completion:
    """Completes the jobs of one request. What they share is looked up once.

    If `frugal`, its GPU jobs get a CPU's lighter defaults too.
    """

    def __init__(self, services: Services, caller: Caller, frugal: bool = False) -> None:
        self._frugal = frugal
        self._services = services
        self._caller = caller
        self._datasets: dict[str, Trainable] = {}
        self._parent: tuple[str, TrainedModel] | None = None  # the latest, as models are large
        self._default_type: DeviceType | None = None

    def job(self, request: JobSpec) -> NewJob:
        dataset_id, name, dataset = self.dataset(request.dataset)
        parent = self._model_of(request.parent) if request.parent else None
        device_type = request.type or self._type()
        try:
            spec = presets.complete(request, dataset, parent, self._frugal or device_type == "cpu")
        except InvalidSpecError as error:
            raise InvalidError(error.code, str(error), error.field) from error
        spec = spec.model_copy(update={"dataset": dataset_id, "type": device_type})
        network, steps = presets.network_of(spec, dataset), presets.total_steps(spec, dataset)
        return NewJob(self._caller.user, spec, network, name, dataset, steps)

    def dataset(self, key: str) -> Trainable:
        if key not in self._datasets:
            try:
                self._datasets[key] = self._services.dataset_queries.trainable(key, self._caller)
            except NotFoundError as error:
                message = f"{error} Choose from: {', '.join(NAMED)}; or upload your own."
                raise InvalidError("unknown_dataset", message, "dataset") from error
        return self._datasets[key]

    def _model_of(self, job_id: str) -> TrainedModel:
        if self._parent is None or self._parent[0] != job_id:
            try:
                self._services.queries.row(job_id, self._caller)
                self._parent = job_id, self._services.trained_model(job_id)
            except RefusalError as error:
                raise InvalidError("unknown_parent", str(error), "parent") from error
        return self._parent[1]

    def _type(self) -> DeviceType:
        if self._default_type is None:
            self._default_type = "cpu" if self._services.workers.why_none("gpu") else "gpu"
        return self._default_type

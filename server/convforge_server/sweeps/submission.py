"""Turns a request into a queued sweep. One setting that could not run refuses it whole."""

from pydantic import ValidationError

from convforge_engine import defaults
from convforge_engine.data.holdout import default_fraction
from convforge_server.errors import InvalidError, QuotaError
from convforge_server.new_jobs import NewJob
from convforge_server.problems import field_error
from convforge_server.records import Caller, JobSpec
from convforge_server.services import Services
from convforge_server.store.database import Row
from convforge_server.submission import Completion, check_repeat, retried, sha256_of
from convforge_server.sweeps.grid import in_words, job_with, settings_of, spelled_out
from convforge_server.sweeps.records import Metric, Sweep, SweepSpec, Values
from convforge_server.sweeps.writes import NewSweep


def submit_sweep(
    services: Services, caller: Caller, request: SweepSpec, idempotency_key: str | None
) -> Sweep:
    spec, seeds = spelled_out(request)
    request_sha256 = sha256_of(request)

    def attempt() -> Row:
        queries = services.sweep_queries
        if idempotency_key and (row := queries.row_with_key(caller.user, idempotency_key)):
            check_repeat("sweep", row, request_sha256)
            return row
        # A grid over `type` compares devices, so each must get the same defaults.
        completion = Completion(services, caller, frugal="cpu" in spec.grid.get("type", ()))
        settings = settings_of(spec)
        jobs = [_job(completion, spec, values, len(settings) > 1) for values in settings]
        uneven = any(defaults.is_uneven(job.dataset) for job in jobs)
        metric: Metric = "balanced_accuracy" if uneven else "accuracy"
        sweep = NewSweep(caller.user, idempotency_key, request_sha256, spec, metric, jobs, seeds)
        services.quotas.check_storage(caller.user, len(seeds) * sum(map(_model_bytes, jobs)))
        limit, runs = services.settings.max_queued_jobs, len(jobs) * len(seeds)
        with services.queries.lines.admitting(caller.user, limit, runs):
            return services.sweeps.create(sweep)

    # A request with the same key may also have just taken the places that this one needs.
    return services.sweep_queries.describe(retried(attempt, QuotaError))


def _job(completion: Completion, sweep: SweepSpec, values: Values, chooses: bool) -> NewJob:
    """A sweep that chooses among settings must not do so by the test split."""
    fields = job_with({"name": sweep.name} | sweep.job, values)
    try:
        request = JobSpec.model_validate(fields)
        dataset = completion.dataset(request.dataset).info
        if chooses and "validation" not in dataset.splits and not request.validation_fraction:
            fraction = default_fraction(dataset.splits["train"])
            request = request.model_copy(update={"validation_fraction": fraction})
        return completion.job(request)
    except ValidationError as error:
        first = error.errors()[0]
        found = field_error({**first, "loc": ("body", *first["loc"])})
        raise _refusal("invalid_request", found.field, found.message, values) from error
    except InvalidError as error:
        raise _refusal(error.code, error.field or "", str(error), values) from error


def _refusal(code: str, field: str, message: str, values: Values) -> InvalidError:
    """Names the part of the sweep's request that the job's field came from."""
    in_setting = f"{message} The setting is {in_words(values):.300}."
    for path in values:
        if f"{field}.".startswith(f"{path}.") or path.startswith(f"{field}."):
            return InvalidError(code, in_setting, f"grid.{path}")
    if values and code == "invalid_spec":  # the field may be wrong for this setting alone
        message = in_setting
    return InvalidError(code, message, f"job.{field}")


def _model_bytes(job: NewJob) -> int:
    """Its weights, and a digest of each image that it was trained on."""
    return 4 * job.network.parameter_count + 8 * job.dataset.splits["train"]

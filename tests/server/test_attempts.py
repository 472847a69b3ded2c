"""The rules that keep a job right when its worker is cancelled, superseded or broken."""

from types import SimpleNamespace

import pytest

from convforge_engine.cpu.device import Cpu
from convforge_engine.errors import GpuFaultError
from convforge_server.jobs import MAX_WORKERS_LOST
from convforge_server.queue import Attempt
from convforge_server.records import LOCAL_ADMIN, Failure, JobSpec
from convforge_server.services import Services
from convforge_server.settings import Settings
from convforge_server.submission import submit
from convforge_server.worker import recovery, runner
from convforge_server.worker.datasets import RecentDatasets
from convforge_server.worker.runner import Runner
from tests.live_server import QUICK


class BrokenDevice:
    name = "broken"

    def __init__(self, error):
        self.error = error

    def open(self, *_):
        raise self.error


@pytest.fixture
def job(services):
    return submit(
        services, LOCAL_ADMIN, JobSpec.model_validate({"dataset": "digits"} | QUICK), None
    )


def run(services, attempt, device=None):
    Runner(services, "worker", device or Cpu(), RecentDatasets(services)).run(attempt)
    return services.queries.get(attempt.id)


def test_a_superseded_attempt_can_write_nothing(services, job):
    stale = Attempt(job.id, 1)
    services.jobs.start(stale, "thought dead")
    services.jobs.requeue(stale, worker_lost=True)
    services.jobs.start(Attempt(job.id, 2), "its successor")
    before = services.queries.row(job.id)

    assert not services.jobs.is_wanted(stale)
    assert not services.jobs.report(stale, job.progress)
    services.jobs.fail(stale, Failure(code="late", message="late"))
    services.jobs.requeue(stale, worker_lost=True)
    assert services.queries.row(job.id) == before


def test_weights_that_lose_the_race_with_a_cancel_are_not_kept(services, job, monkeypatch):
    write = services.files.write

    def cancel_meanwhile(*arguments):
        services.jobs.cancel(job.id)
        return write(*arguments)

    monkeypatch.setattr(services.files, "write", cancel_meanwhile)
    assert run(services, Attempt(job.id, 1)).status == "cancelled"
    assert not list(services.settings.data_dir.rglob("*.safetensors"))


def test_only_lost_workers_count_against_a_job(services, job):
    losses = [False] * 5 + [True] * MAX_WORKERS_LOST
    for number, lost in enumerate(losses, 1):
        assert services.jobs.start(Attempt(job.id, number), "worker")
        services.jobs.requeue(Attempt(job.id, number), worker_lost=lost)
    failed = services.queries.get(job.id)
    assert (failed.status, failed.attempt, failed.error.code) == ("failed", 3, "worker_lost")


def test_a_worker_lost_before_it_started_a_job_does_not_count(services, job):
    services.jobs.requeue(Attempt(job.id, 1), worker_lost=True)
    assert services.jobs.start(Attempt(job.id, 2), "worker").attempt == 1


def test_after_an_outage_workers_get_time_to_be_heard(services, monkeypatch):
    now = [0]
    monkeypatch.setattr(recovery, "time", SimpleNamespace(monotonic=lambda: now[0]))
    watch = recovery.Recovery(services)
    services.workers.update(worker_id := services.workers.add("cpu"), heartbeat_at=0)
    for now[0] in range(100, 100 + services.settings.worker_timeout_seconds + 1):
        assert services.workers.registered() == {worker_id: False}
        watch.note_heartbeat()
        watch.release_silent()
    assert not services.workers.registered()


def test_lack_of_memory_fails_the_job_and_spares_the_worker(services, job):
    error = run(services, Attempt(job.id, 1), BrokenDevice(MemoryError())).error
    assert error.code == "out_of_memory"
    assert "batch_size" in error.message


def test_weights_that_cannot_be_saved_fail_the_job(services, job, monkeypatch):
    monkeypatch.setattr(runner, "STORAGE_WAIT_SECONDS", (0, 0))
    services.files.write("jobs", b"in the way")
    assert run(services, Attempt(job.id, 1)).error.code == "storage_failed"


@pytest.mark.parametrize(
    ("error", "code"), [(GpuFaultError("fault"), "gpu_fault"), (KeyError("bug"), "internal_error")]
)
def test_a_fault_fails_the_job_and_ends_the_worker(services, job, error, code):
    with pytest.raises(type(error)):
        run(services, Attempt(job.id, 1), BrokenDevice(error))
    assert services.queries.get(job.id).error.code == code


def test_the_default_type_is_gpu_even_while_its_worker_starts(services):
    services.workers.add("gpu", problem="Too old.")
    assert submit(services, LOCAL_ADMIN, JobSpec(dataset="digits"), None).type == "cpu"
    services.workers.add("gpu")
    job = submit(services, LOCAL_ADMIN, JobSpec(dataset="digits"), None)
    assert (job.type, job.progress.waiting) == ("gpu", "The GPU worker is starting.")


@pytest.mark.parametrize(("megabytes", "kept"), [(1, True), (0, False)])
def test_a_worker_keeps_its_datasets_within_a_budget(monkeypatch, tmp_path, megabytes, kept):
    services = Services(Settings(data_dir=tmp_path, dataset_memory_mb=megabytes))
    load = services.arrays.load
    monkeypatch.setattr(services.arrays, "load", lambda _: load("digits"))
    datasets = RecentDatasets(services)
    first = datasets.get("digits")
    assert datasets.get("digits") is first
    datasets.get("mnist")
    assert (datasets.get("digits") is first) == kept

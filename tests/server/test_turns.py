"""A job lets go of its worker, and goes on later with nothing lost and nothing left behind."""

import errno

import pytest

from convforge_engine import training
from convforge_engine.cpu.device import Cpu
from convforge_server import jobs
from convforge_server.errors import ConflictError
from convforge_server.queue import Attempt
from convforge_server.records import Caller, JobSpec
from convforge_server.submission import submit
from convforge_server.worker.datasets import RecentDatasets
from convforge_server.worker.runner import Runner
from tests.live_server import QUICK

SPEC = JobSpec.model_validate({"dataset": "digits", "seed": 1} | QUICK | {"batch_size": 512})
CPU = Cpu(threads=1)
STEPS = 9


class Bench:
    """A worker in this process. `at[n]` is called during the nth step that it takes."""

    def __init__(self, services, monkeypatch):
        self.services, self.at, self.steps = services, {}, 0
        self.runner = Runner(services, "worker", CPU, RecentDatasets(services))
        dataset = self.runner.datasets.get("digits")
        *_, finished = training.train(SPEC, dataset, CPU)
        self.undisturbed = finished.result.weights_sha256
        monkeypatch.setattr(training._Run, "_slice_steps", lambda _: self._step())

    def _step(self):
        self.steps += 1
        self.at.get(self.steps, lambda: None)()
        return 1

    def submit(self, user="ann"):
        return submit(self.services, Caller(user, admin=False), SPEC, None).id

    def run(self, job_id):
        self.runner.run(Attempt(job_id, self.services.queries.row(job_id).turn))
        return self.services.queries.get(job_id)

    def files(self, job_id):
        return sorted(key.rpartition("/")[2] for key in self.services.files.keys(f"jobs/{job_id}"))

    def ends_undisturbed(self, job_id):
        job = self.run(job_id)
        assert [epoch.epoch for epoch in job.history] == [1, 2, 3]
        assert job.result.weights_sha256 == self.undisturbed
        [model] = self.files(job_id)
        assert model.endswith("-model.safetensors")
        return job


@pytest.fixture
def bench(open_services, tmp_path, backend, monkeypatch):
    settings = {"CONVFORGE_CHECKPOINT_SECONDS": 1000, "CONVFORGE_TURN_SECONDS": 1000}
    return Bench(open_services(tmp_path, **backend, **settings), monkeypatch)


@pytest.mark.parametrize("step", [3, 4], ids=["as an epoch ends", "within one"])
def test_a_paused_job_goes_on_where_it_was(bench, step):
    job_id, writes = bench.submit(), bench.services.jobs
    bench.at[step] = lambda: writes.pause(job_id)
    assert bench.run(job_id).status == writes.pause(job_id).status == "paused"
    assert bench.files(job_id) == [f"1-checkpoint-{step}.safetensors"]
    assert writes.resume(job_id).turn == writes.resume(job_id).turn == 2
    assert bench.ends_undisturbed(job_id).attempt == 1
    assert bench.steps == STEPS
    for refused in (writes.pause, writes.resume):
        with pytest.raises(ConflictError, match="already succeeded"):
            refused(job_id)


def test_a_job_resumed_before_its_worker_saw_the_pause_loses_no_step(bench):
    job_id, writes = bench.submit(), bench.services.jobs
    bench.at[5] = lambda: (writes.pause(job_id), writes.resume(job_id))
    assert bench.run(job_id).status == "queued"
    bench.ends_undisturbed(job_id)
    assert bench.steps == STEPS


def test_a_stopping_worker_saves_and_requeues_without_spending_an_attempt(bench):
    job_id = bench.submit()
    for step in (2, 4, 5, 7):
        bench.at[step] = bench.runner.stopping.set
        assert bench.run(job_id).status == "queued"
        [checkpoint] = bench.files(job_id)
        assert checkpoint.endswith(f"checkpoint-{step}.safetensors")
        bench.runner.stopping.clear()
    assert bench.ends_undisturbed(job_id).attempt == 1
    assert bench.steps == STEPS


def test_cancelling_a_paused_job_frees_its_checkpoint(bench):
    job_id = bench.submit()
    bench.at[2] = lambda: bench.services.jobs.pause(job_id)
    bench.run(job_id)
    assert bench.services.queries.row(job_id).stored_bytes > 0
    assert bench.services.jobs.cancel(job_id).stored_bytes == 0
    assert not bench.services.files.keys("jobs")


def test_a_damaged_checkpoint_costs_only_time(bench, caplog):
    job_id = bench.submit()
    bench.at[5] = lambda: bench.services.jobs.pause(job_id)
    bench.run(job_id)
    bench.services.files.write(bench.services.jobs.resume(job_id).checkpoint_file, b"damaged")
    bench.ends_undisturbed(job_id)
    assert "starts again" in caplog.text


def test_on_a_full_disk_the_last_checkpoint_stays(bench, monkeypatch, caplog):
    def full(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    job_id, writes = bench.submit(), bench.services.jobs
    bench.at = dict.fromkeys((2, 5), lambda: writes.pause(job_id))
    bench.run(job_id)
    with monkeypatch.context() as disk:
        disk.setattr(bench.services.files, "write", full)
        bench.run(writes.resume(job_id).id)
    assert "No space left" in caplog.text
    bench.ends_undisturbed(writes.resume(job_id).id)
    assert bench.steps == STEPS + 3


def test_writes_whose_answers_are_lost_are_not_made_twice(bench, monkeypatch):
    job_id, dialect, commits = bench.submit(), bench.services.database.dialect, []
    commit = dialect.do_commit

    def unanswered(connection):
        commit(connection)
        commits.append(connection)
        raise dialect.loaded_dbapi.OperationalError("the connection was lost")

    with monkeypatch.context() as outage:
        once = iter([unanswered, commit] * 100)
        outage.setattr(dialect, "do_commit", lambda connection: next(once)(connection))
        bench.run(job_id)
    assert len(commits) >= 4
    bench.ends_undisturbed(job_id)
    events = bench.services.queries.events_after(job_id, 0, 100)
    assert [event.kind for event in events].count("status") == 3


def test_a_long_job_gives_way_to_another_user_but_not_to_its_owner(bench, monkeypatch):
    fairness = bench.runner.fairness
    bench.at = dict.fromkeys((2, 5), lambda: monkeypatch.setattr(fairness, "_check_at", 0))
    long, own, others = bench.submit(), bench.submit(), []
    bench.at[4] = lambda: others.extend(bench.submit("bob") for _ in range(2))
    assert bench.run(long).status == "queued"
    assert bench.steps == 5
    for other in others:  # whichever of ann's jobs the queue offers meanwhile is passed over
        assert bench.run(long).status == bench.run(own).status == "queued"
        bench.ends_undisturbed(other)
    assert bench.ends_undisturbed(long).attempt == 1
    assert bench.steps == 3 * STEPS


def test_old_progress_events_are_dropped_and_no_others(bench):
    job_id, writes = bench.submit(), bench.services.jobs
    attempt, progress = Attempt(job_id, 1), bench.services.queries.get(job_id).progress
    writes.start(attempt, "worker")
    for _ in range(jobs.RECENT_EVENTS + 10):
        writes.report(attempt, progress)
    kinds = [event.kind for event in bench.services.queries.events_after(job_id, 0, 1000)]
    assert kinds == ["status"] * 2 + ["progress"] * jobs.RECENT_EVENTS

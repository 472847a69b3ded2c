"""Small jobs share a worker, and none comes to harm by it."""

import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import pytest

from convforge_engine.cpu.device import Cpu
from convforge_engine.errors import GpuFaultError
from convforge_server.queue import Attempt
from convforge_server.records import LOCAL_ADMIN, JobSpec
from convforge_server.submission import submit
from convforge_server.worker import pulse
from convforge_server.worker.datasets import RecentDatasets
from convforge_server.worker.failures import SharedFaultError
from convforge_server.worker.pulse import Doing
from convforge_server.worker.recovery import Recovery
from convforge_server.worker.runner import Runner
from tests.live_server import QUICK

LARGE = {"model": [{"type": "dense", "units": 4096}] * 2}


class Worker:
    """Is its own device, which calls `on_open` with the job's spec and the seeds then open."""

    name = "shared"

    def __init__(self, services):
        self.services, self.seeds, self.on_open = services, set(), lambda *_: None
        self.runner = Runner(services, "worker", self, RecentDatasets(services), places=3)

    @contextmanager
    def open(self, network, spec, dataset):
        self.seeds.add(spec.seed)
        try:
            self.on_open(spec, set(self.seeds))
            with Cpu(threads=1).open(network, spec, dataset) as backend:
                yield backend
        finally:
            self.seeds.remove(spec.seed)

    def submit(self, seed, **fields):
        spec = JobSpec.model_validate({"dataset": "digits", "seed": seed} | QUICK | fields)
        return submit(self.services, LOCAL_ADMIN, spec, None).id

    def run(self, *ids):
        with ThreadPoolExecutor(3) as threads:
            for job_id in ids:
                attempt = Attempt(job_id, self.services.queries.row(job_id).turn)
                self.runner.run(attempt, threads.submit)
        return [self.services.queries.get(job_id) for job_id in ids]


@pytest.fixture
def worker(services):
    return Worker(services)


def test_small_jobs_run_together_and_get_the_weights_that_they_would_alone(worker):
    alone = [worker.run(worker.submit(seed))[0].result.weights_sha256 for seed in range(6)]
    three, most = threading.Barrier(3, timeout=30), []
    worker.on_open = lambda _, seeds: (most.append(len(seeds)), three.wait())
    together = worker.run(*map(worker.submit, range(6)))
    assert [job.result.weights_sha256 for job in together] == alone
    assert max(most) == 3


def test_a_large_job_runs_alone_and_fails_if_it_lacks_memory_even_so(worker):
    def on_open(spec, seeds):
        if 2 in seeds:
            seen.append(seeds)
            raise MemoryError

    seen, worker.on_open = [], on_open
    jobs = worker.run(worker.submit(1), worker.submit(2, **LARGE), worker.submit(3))
    assert seen == [{2}]
    assert [job.error and job.error.code for job in jobs] == [None, "out_of_memory", None]


def test_a_job_that_lacks_memory_beside_others_goes_on_alone(worker):
    def on_open(spec, seeds):
        tries.append(seeds)
        if len(tries) <= 3:
            three.wait()
            if spec.seed:
                raise MemoryError

    three, tries, worker.on_open = threading.Barrier(3, timeout=30), [], on_open
    jobs = worker.run(*map(worker.submit, range(3)))
    assert [(job.status, job.attempt) for job in jobs] == [("succeeded", 1)] * 3
    assert tries[3:] in ([{1}, {2}], [{2}, {1}])


def test_after_a_fault_only_a_job_that_faults_alone_fails(worker, services):
    def fault(*_):
        raise GpuFaultError("CUDA reported an illegal address.")

    job_id, worker.on_open = worker.submit(1), fault
    with pytest.raises(SharedFaultError):
        worker.runner.run(Attempt(job_id, 1))
    Recovery(services).release("worker", lost=True)
    successor = Worker(services)
    successor.on_open = fault
    with pytest.raises(GpuFaultError):
        successor.runner.run(Attempt(job_id, 2))
    assert services.queries.get(job_id).error.code == "gpu_fault"


def test_jobs_that_get_on_do_not_hide_one_that_hangs(monkeypatch, capfd):
    monkeypatch.setattr(pulse, "REPEAT_SECONDS", -1)
    beat = pulse.Pulse()
    with ThreadPoolExecutor(1) as hanging:
        hanging.submit(beat, Doing.ON_GPU).result()
        for doing in (Doing.COMPUTING, Doing.ON_GPU, Doing.WAITING):
            beat(doing)
        assert capfd.readouterr().out == "on the GPU\n"
        hanging.submit(beat, Doing.WAITING).result()
    assert capfd.readouterr().out == "waiting\n"

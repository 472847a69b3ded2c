"""Kills and pauses real jobs, then runs many and checks that memory stays level.

Set CONVFORGE_DATASET_DIR to a folder that holds mnist/, or it is downloaded first. `--type cpu`
runs smaller jobs on `digits`.
"""

import argparse
import os
import signal
import sys
import tempfile
import time
import traceback
from collections import Counter
from collections.abc import Callable
from functools import cached_property
from importlib import import_module
from pathlib import Path
from typing import Any, NamedTuple

import psutil

from benchmarks.cluster import DATABASES, Server, database_server, until
from convforge_client import Client, Epoch, Job, Progress

RECOVERY_SECONDS = 10
LEVEL_MB = 20  # how far memory may rise once every kind of job has run a few times
WARM_UP_JOBS = 30
REST_SECONDS = 1.3  # a worker keeps the GPU memory of its last jobs for a second
DENSE = [{"type": "dense", "units": 64, "dropout": 0.1}]


class Size(NamedTuple):
    job: dict[str, Any]  # of which each other job is a variation
    epochs: int  # of the job that is killed and paused: a second or two
    jobs: int


SIZES = {
    "gpu": Size({"dataset": "mnist", "model": "paper"}, epochs=90, jobs=500),
    "cpu": Size({"dataset": "digits", "model": DENSE, "batch_size": 32}, epochs=90, jobs=100),
}


class Survival:
    def __init__(self, server: Server, client: Client, device_type: str, log: Path) -> None:
        self.server = server
        self.client = client
        self.type = device_type
        self.size = SIZES[device_type]
        self.log = log

    def train(self, **fields: Any) -> Job:
        return self.client.train(**self.size.job | {"type": self.type} | fields)

    def worker_pid(self) -> int | None:
        workers = [worker for worker in self.client.workers() if worker.type == self.type]
        return next((worker.pid for worker in workers if worker.status == "ready"), None)

    def start(self) -> bool:
        until(self.worker_pid, "a worker")
        print(f"  on {self.train(epochs=1).wait().device}")
        return True

    @cached_property
    def undisturbed(self) -> str:
        return self.train(epochs=self.size.epochs, seed=1).wait().weights_sha256

    def half_way(self) -> Job:
        print(f"  undisturbed: {self.undisturbed}")
        job = self.train(epochs=self.size.epochs, seed=1)
        next(e for e in job.events() if isinstance(e, Epoch) and e.epoch >= self.size.epochs / 2)
        return job

    def ends_alike(self, job: Job) -> bool:
        weights = job.wait().weights_sha256
        once = [epoch.epoch for epoch in job.history] == list(range(1, self.size.epochs + 1))
        resumed = [line for line in self.log.read_text().splitlines() if f"{job.id}: goes" in line]
        print(f"  disturbed:   {weights}\n  attempt {job.attempt}; each epoch once: {once}")
        print(f"  {resumed[0].partition(' INFO ')[2] if resumed else 'It used no checkpoint.'}")
        return weights == self.undisturbed and once and bool(resumed)

    def pause(self) -> bool:
        job = self.half_way()
        began = time.perf_counter()
        job.pause()
        self.train(epochs=1).wait()
        print(f"  another job had run {time.perf_counter() - began:.2f} s after the pause")
        return self.ends_alike(job.resume())

    def kill(self) -> bool:
        pid = until(self.worker_pid, "a worker")
        job = self.half_way()
        os.kill(pid, signal.SIGKILL)
        began = time.perf_counter()
        until(lambda: job.refresh().attempt == 2, "the job to be requeued")
        print(f"  requeued after {time.perf_counter() - began:.2f} s")
        epochs = len(job.history)
        until(lambda: job.refresh().status != "queued", "the job to start again")
        print(f"  running on a new worker after {time.perf_counter() - began:.2f} s")
        until(lambda: len(job.refresh().history) > epochs, "a new epoch")
        print(f"  a new epoch after {(seconds := time.perf_counter() - began):.2f} s")
        return self.ends_alike(job) and seconds <= RECOVERY_SECONDS

    def ten_jobs(self) -> list[str]:
        """Returns how each ended."""
        choosy: dict[str, Any] = {"validation_fraction": 0.1, "keep_best": True}
        diverging = {"optimizer": {"learning_rate": 1e6}}
        kinds: list[dict[str, Any]] = [
            {},
            {"model": DENSE},
            diverging,
            choosy,
            {"model": DENSE},
            diverging,
            {},
        ]
        jobs = [self.train(epochs=1, **fields) for fields in kinds]
        endless = [self.train(epochs=10_000) for _ in range(3)]
        endless[2].cancel()  # while queued
        for job in endless[:2]:
            next(event for event in job.events() if isinstance(event, Progress))
            job.cancel()
        return [job.refresh().status for job in jobs + endless]

    def megabytes(self, pid: int) -> dict[str, float]:
        self.train(epochs=1).wait()  # a cancelled job has let go by its end
        time.sleep(REST_SECONDS)
        worker = psutil.Process(pid)
        used = {
            "worker": sum(p.memory_info().rss for p in [worker, *worker.children(recursive=True)]),
            "API": psutil.Process(self.server.process.pid).memory_info().rss,
        }
        if self.type == "gpu":  # in all: a virtual machine may not report each process's share
            nvml = import_module("pynvml")
            nvml.nvmlInit()
            used["GPU"] = nvml.nvmlDeviceGetMemoryInfo(nvml.nvmlDeviceGetHandleByIndex(0)).used
        return {name: size / 1e6 for name, size in used.items()}

    def memory(self) -> bool:
        pid = until(self.worker_pid, "a worker")
        ends: Counter[str] = Counter()
        readings = []
        while ends.total() < self.size.jobs:
            ends.update(self.ten_jobs())
            if (done := ends.total()) == WARM_UP_JOBS or done % (self.size.jobs // 2) == 0:
                readings.append(self.megabytes(pid))
                sizes = ", ".join(f"{name} {size:,.1f} MB" for name, size in readings[-1].items())
                print(f"  after {done:3} jobs: {sizes}; {dict(ends)}")
        level = all(size - readings[0][name] < LEVEL_MB for name, size in readings[-1].items())
        return level and ends.keys() == {"succeeded", "failed", "cancelled"}


def _passes(title: str, part: Callable[[], bool], seconds: int) -> bool:
    """A part that fails or runs out of time leaves the others to run."""

    def give_up(*_: object) -> None:
        raise RuntimeError(f"This part took more than {seconds} s.")

    print(title)
    began, passed = time.perf_counter(), False
    signal.signal(signal.SIGALRM, give_up)
    signal.alarm(seconds)
    try:
        passed = part()
    except Exception:
        traceback.print_exc(limit=-3, file=sys.stdout)
    signal.alarm(0)
    print(f"  {'passed' if passed else 'FAILED'} in {time.perf_counter() - began:.1f} s")
    return passed


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--type", choices=list(SIZES), default="gpu")
    parser.add_argument("--database", choices=DATABASES, default="sqlite")
    parser.add_argument("--seconds", type=int, default=68, help="after which it gives up")
    options = parser.parse_args()
    sys.stdout.reconfigure(line_buffering=True)  # type: ignore[union-attr]
    deadline = time.monotonic() + options.seconds
    settings = {
        "CONVFORGE_DATASET_DIR": os.environ.get("CONVFORGE_DATASET_DIR", ""),
        "CONVFORGE_CHECKPOINT_SECONDS": "0.2",  # the jobs are shorter than the usual interval
    }
    with tempfile.TemporaryDirectory() as folder, database_server(options.database) as postgres:
        if postgres:
            settings["CONVFORGE_DATABASE_URL"] = postgres.new_database()
        print(f"The database is {options.database}.")
        log = Path(folder, "output.log")
        server = Server("run", Path(folder, "data"), settings, log)
        with Client(server.url, token="") as client:
            survival = Survival(server, client, options.type, log)
            parts = [
                ("A server starts, and compiles for a first job", survival.start, 0.5),
                ("A job is paused and resumed", survival.pause, 0.2),
                ("A job's worker is killed", survival.kill, 0.4),
                ("Jobs succeed, fail and are cancelled", survival.memory, 1),
            ]
            passed = [
                _passes(title, part, max(1, int(share * (deadline - time.monotonic()))))
                for title, part, share in parts
            ]
        server.kill(with_workers=True)
        if not all(passed):
            warnings = [line for line in log.read_text().splitlines() if " INFO " not in line]
            sys.exit("\n".join(["The server's last warnings:", *warnings[-8:]]))


if __name__ == "__main__":
    main()

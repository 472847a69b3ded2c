"""Runs jobs while APIs, supervisors and workers are killed and frozen, and the database restarts.

Every accepted job must succeed once, with each epoch once and an undisturbed run's weights. The
seed fixes the jobs and the faults, though not the instants at which the faults land.
"""

import argparse
import io
import json
import random
import shutil
import signal
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from itertools import cycle, islice
from pathlib import Path
from typing import Any

import httpx
import numpy as np
import psutil
from httpx_sse import EventSource

from benchmarks.cluster import DATABASES, Server, database_server, until

Json = dict[str, Any]

SETTINGS = {
    "CONVFORGE_CHECKPOINT_SECONDS": "0.05",  # so that faults land while checkpoints are written
    "CUDA_VISIBLE_DEVICES": "",
}
FAULTS = (
    "kill worker",
    "freeze worker",
    "kill api",
    "kill supervisor",
    "freeze api",
    "kill worker",
    "freeze supervisor",
)
UNFINISHED = ("queued", "running")
RESTART = "restart database"


@dataclass(frozen=True)
class Plan:
    jobs: int = 200
    faults: int = 50
    recipes: int = 20  # different jobs, each also run undisturbed
    machines: int = 2  # each has an API and a supervisor with a CPU worker
    timeout_seconds: int = 3  # after which a silent worker counts as dead
    seed: int = 1


def noise(seed: int) -> bytes:
    """An upload whose labels cannot be learnt, so that some jobs run out of patience."""
    chance, arrays, content = np.random.default_rng(seed), {}, io.BytesIO()
    for split, count in (("train", 1400), ("validation", 200)):
        arrays[f"x_{split}"] = chance.integers(256, size=(count, 8, 8, 1), dtype=np.uint8)
        arrays[f"y_{split}"] = chance.integers(10, size=count, dtype=np.uint8)
    np.savez(content, allow_pickle=False, **arrays)
    return content.getvalue()


def recipe(chance: random.Random) -> Json:
    choosy = {"keep_best": True, "patience": 3} if chance.random() < 0.3 else {}
    return choosy | {
        "dataset": "noise",
        "type": "cpu",
        "model": [{"type": "dense", "units": chance.randint(8, 32), "dropout": 0.1}],
        "optimizer": {"name": chance.choice(["adamw", "sgd"])},
        "augment": {"shift": chance.randint(0, 1)},
        "epochs": chance.randint(5, 9),
        "batch_size": chance.choice([12, 16, 24]),
        "seed": chance.randrange(2**31),
    }


class FaultRun:
    def __init__(self, plan: Plan, folder: Path, postgres: Any, stack: ExitStack) -> None:
        self.plan = plan
        self.postgres = postgres
        self.chance = random.Random(plan.seed)
        self.log, self.files = folder / "servers.log", folder / "files"
        self.http = stack.enter_context(httpx.Client(timeout=2, trust_env=False))
        settings = SETTINGS | {
            "CONVFORGE_STORAGE_URL": str(self.files),
            "CONVFORGE_WORKER_TIMEOUT_SECONDS": str(plan.timeout_seconds),
        }
        if postgres:
            settings["CONVFORGE_DATABASE_URL"] = postgres.new_database()

        def start(command: str, machine: int) -> Server:
            server = Server(command, folder / str(machine if postgres else 0), settings, self.log)
            stack.callback(server.stop)
            return server

        self.apis = [start("api", machine) for machine in range(plan.machines)]
        self.supervisors = [start("worker --type cpu", machine) for machine in range(plan.machines)]
        self.urls = [api.url for api in self.apis]

    def run(self) -> list[str]:
        """Returns what went wrong."""
        plan = self.plan
        upload = {"files": ("noise.npz", noise(plan.seed))}
        self.request("POST", "/datasets", data={"name": "noise"}, files=upload)
        until(lambda: self.request("GET", "/datasets/noise").json()["examples"], "the upload")
        recipes = [recipe(self.chance) for _ in range(plan.recipes)]
        models = [self.submit(spec, f"undisturbed {n}") for n, spec in enumerate(recipes)]
        self.drain()
        faults = [*islice(cycle(FAULTS), plan.faults), RESTART]
        self.chance.shuffle(faults)
        submissions = {}
        with ThreadPoolExecutor(4) as pool:
            for index, fault in enumerate(faults):
                until(self.may_strike, "the last fault to be made good")
                for number in range(index, plan.jobs, len(faults)):
                    spec = recipes[number % plan.recipes]
                    submissions[number] = pool.submit(self.submit, spec, str(number))
                print(f"{index + 1:3}. {fault}", flush=True)
                self.strike(fault)
        self.drain()
        accepted = {each.result(): models[n % plan.recipes] for n, each in submissions.items()}
        return [*self.check_jobs(accepted), *self.check_store({*accepted, *models})]

    def request(self, method: str, path: str, **options: Any) -> httpx.Response:
        """Tries each API in turn until one can answer."""

        def answer() -> httpx.Response | None:
            for url in random.sample(self.urls, len(self.urls)):
                with suppress(httpx.TransportError):
                    response = self.http.request(method, url + path, **options)
                    if response.status_code != 503:
                        return response.raise_for_status()
            return None

        return until(answer, f"an answer to {method} {path}")

    def submit(self, spec: Json, key: str) -> str:
        response = self.request("POST", "/jobs", json=spec, headers={"Idempotency-Key": key})
        return str(response.json()["id"])

    def listed(self, path: str, **query: Any) -> Iterator[Json]:
        while True:
            page = self.request("GET", path, params=query).json()
            yield from page["data"]
            if not page["has_more"]:
                return
            query["after"] = page["data"][-1]["id"]

    def unfinished(self) -> list[Json]:
        return list(self.listed("/jobs", status=UNFINISHED))

    def drain(self) -> None:
        while left := len(self.unfinished()):
            time.sleep(0.05 * left)  # a long list costs the API time
            until(lambda: len(self.unfinished()) < left, "any job to end")

    def workers(self) -> list[Json]:
        return [worker for worker in self.listed("/workers") if worker["type"] == "cpu"]

    def may_strike(self) -> bool:
        """A fault costs a job one worker at most, so none strikes while a job has lost two."""
        jobs, workers = self.unfinished(), self.workers()
        held = {job for worker in workers if _is_alive(worker["pid"]) for job in worker["jobs"]}
        stranded = {job["id"] for job in jobs if job["status"] == "running"} - held
        return not stranded and all(job["attempt"] < 3 for job in jobs)

    def strike(self, fault: str) -> None:
        action, target = fault.split()
        # Some freezes end before anyone notices, and some after.
        seconds = self.chance.uniform(0.5, 2.5 * self.plan.timeout_seconds)
        delay, pick = self.chance.random(), self.chance.random()
        if target == "api":
            time.sleep(delay * 0.03)  # while submissions are on their way
            api = self.apis[int(pick * len(self.apis))]
            _restart(api) if action == "kill" else _freeze(api.process.pid, seconds)
            return
        workers = until(self.busy_workers, "a worker to strike")
        pid = workers[int(pick * len(workers))]["pid"]
        time.sleep(delay * 0.3)
        worker = psutil.Process(pid)
        [supervisor] = [each for each in self.supervisors if each.process.pid == worker.ppid()]
        match action, target:
            case "kill", "worker":
                worker.kill()
            case "freeze", "worker":
                _freeze(pid, seconds)
            case "kill", "supervisor":
                _restart(supervisor)
                until(lambda: not _is_alive(pid), "the worker to follow its supervisor", 20)
            case "freeze", "supervisor":
                _freeze(supervisor.process.pid, seconds)
            case _:
                self.restart_database()

    def busy_workers(self) -> list[Json]:
        """Or idle ones, if every job has ended."""
        ready = [w for w in self.workers() if w["status"] == "ready" and _is_alive(w["pid"])]
        return [worker for worker in ready if worker["jobs"]] or (
            [] if self.unfinished() else ready
        )

    def all_started(self) -> bool:
        with suppress(httpx.TransportError):
            if all(self.http.get(f"{url}/health").is_success for url in self.urls):
                return all(len(supervisor.family()) > 1 for supervisor in self.supervisors)
        return False

    def restart_database(self) -> None:
        """PostgreSQL crashes. SQLite has no server, so every process that has it open is killed."""
        if self.postgres:
            until(self.all_started, "every server, since none starts without its database")
            self.postgres.process.send_signal(signal.SIGQUIT)
            self.postgres.stop()
            time.sleep(1.5 * self.plan.timeout_seconds)
            self.postgres.start()
            return
        for server in self.apis + self.supervisors:
            server.kill(with_workers=True)
        for server in self.apis + self.supervisors:
            server.start()

    def check_jobs(self, accepted: dict[str, str]) -> Iterator[str]:
        """`accepted` gives each job's undisturbed twin."""
        jobs = {job["id"]: job for job in self.listed("/jobs")}
        if len(jobs) != self.plan.jobs + self.plan.recipes:
            yield f"{len(jobs) - self.plan.recipes} jobs exist for {self.plan.jobs} submissions"
        for job_id, twin_id in accepted.items():
            job, twin = jobs[job_id], jobs[twin_id]
            stream = EventSource(self.request("GET", f"/jobs/{job_id}/events"))
            events = [json.loads(event.data) | {"kind": event.event} for event in stream.iter_sse()]
            ends = [e["status"] for e in events if e.get("status", "queued") not in UNFINISHED]
            streamed = [event for event in events if event["kind"] == "epoch"]
            if ends != ["succeeded"] or events[-1]["kind"] != "status":
                yield f"job {job_id} ended as {ends}: {job['error']}"
            elif job["result"]["weights_sha256"] != twin["result"]["weights_sha256"]:
                yield f"job {job_id} has other weights than {twin_id}"
            if not _scores(job["history"]) == _scores(streamed) == _scores(twin["history"]):
                yield f"job {job_id} has another history than {twin_id}"
        lost = Counter(jobs[job_id]["attempt"] - 1 for job_id in accepted)
        resumed = self.log.read_text().count("goes on from step")
        print(f"{len(accepted)} jobs: {lost[1]} lost one worker, and {lost[2]} lost two.")
        print(f"{resumed} times, a job went on from a checkpoint.")

    def check_store(self, job_ids: set[str]) -> Iterator[str]:
        for job_id in job_ids:
            names = [path.name for path in (self.files / "jobs" / job_id).glob("*")]
            if len(names) != 1 or "model" not in names[0]:
                yield f"job {job_id} has the files {names}"


def _scores(epochs: list[Json]) -> list[tuple[int, float, float]]:
    return [(epoch["epoch"], epoch["accuracy"], epoch["balanced_loss"]) for epoch in epochs]


def _is_alive(pid: int | None) -> bool:
    with suppress(psutil.NoSuchProcess):
        return pid is not None and psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    return False


def _restart(server: Server) -> None:
    server.kill()
    server.start()


def _freeze(pid: int, seconds: float) -> None:
    """A worker may be killed by its supervisor meanwhile."""
    process = psutil.Process(pid)
    process.suspend()
    try:
        with suppress(TimeoutError):
            until(lambda: not _is_alive(pid), "its end", seconds)
    finally:
        with suppress(psutil.NoSuchProcess):
            process.resume()


def run(plan: Plan, folder: Path, postgres: Any = None) -> list[str]:
    """`postgres` is a running `tests.backends.Postgres`; without one, the database is SQLite."""
    with ExitStack() as stack:
        return FaultRun(plan, folder, postgres, stack).run()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--database", choices=DATABASES, default="sqlite")
    for name, default in vars(Plan()).items():
        parser.add_argument(f"--{name.replace('_', '-')}", type=int, default=default)
    options = vars(parser.parse_args())
    with database_server(options.pop("database")) as postgres:
        folder, began = Path(tempfile.mkdtemp(prefix="convforge-faults-")), time.monotonic()
        print(f"The servers' log is {folder}/servers.log, and stays if anything goes wrong.")
        if problems := run(Plan(**options), folder, postgres):
            sys.exit("\n".join(problems))
    shutil.rmtree(folder)
    print(f"Nothing was lost, repeated or changed. It took {time.monotonic() - began:.0f} s.")


if __name__ == "__main__":
    main()

"""Times what the server adds to a job: hand-off, event delivery, the CLI's start, and idling."""

import argparse
import os
import statistics
import subprocess
import sys
import tempfile
import time
from datetime import datetime
from typing import Any

import psutil

from convforge_client import Client, Epoch, StatusChange, local_server

TINY: dict[str, Any] = {"type": "cpu", "model": [], "batch_size": 256}  # the classifier alone


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--jobs", type=int, default=40)
    parser.add_argument("--commands", type=int, default=10)
    parser.add_argument("--idle-seconds", type=float, default=10)
    options = parser.parse_args()
    with (
        tempfile.TemporaryDirectory() as folder,
        local_server(folder) as url,
        Client(url) as client,
    ):
        result = client.train("digits", epochs=1, **TINY).wait()
        print(f"{result.device}; load average {os.getloadavg()[0]:.1f}\n")
        print("| Milliseconds | Median | Worst |\n|---|---|---|")
        _hand_off(client, options.jobs)
        _backlog(client, options.jobs)
        _epoch_delivery(client)
        _command_start(url, options.commands)
        print(
            f"\nIdle, all processes together use {_idle_share(options.idle_seconds):.1%} of a core."
        )


def _hand_off(client: Client, count: int) -> None:
    """Both are measured at the client, from before the POST until the event arrives."""
    to_running, overheads = [], []
    for _ in range(count):
        time.sleep(0.3)  # the worker is idle again, and wakes only because of this job
        began = time.perf_counter()
        job = client.train("digits", epochs=5, **TINY)
        arrivals = {
            event.status: time.perf_counter() - began
            for event in job.events()
            if isinstance(event, StatusChange)
        }
        result = job.wait()
        engine = result.setup_seconds + result.train_seconds + result.eval_seconds
        to_running.append(arrivals["running"])
        overheads.append(arrivals["succeeded"] - engine)
    _report("POST to the `running` event", to_running)
    _report("POST to `succeeded` of a 5-epoch job, less the engine's time", overheads)


def _backlog(client: Client, count: int) -> None:
    blocker = client.train("digits", epochs=10_000, **TINY)
    jobs = [client.train("digits", epochs=1, **TINY) for _ in range(count)]
    blocker.cancel()
    jobs[-1].wait()
    starts = [job.refresh().started_at for job in jobs]
    gaps = [
        (start - job.finished_at).total_seconds()
        for job, start in zip(jobs, starts[1:], strict=False)
        if start and job.finished_at
    ]
    _report("One job's end to the next one's start, in a backlog", gaps)


def _epoch_delivery(client: Client) -> None:
    """While training keeps every core busy."""
    delays = [
        time.time() - datetime.fromisoformat(event.finished_at).timestamp()
        for event in client.train("digits", type="cpu", epochs=30).events()
        if isinstance(event, Epoch)
    ]
    _report("An epoch's end to its event at the client", delays)


def _command_start(url: str, count: int) -> None:
    command, seconds = [sys.executable, "-m", "convforge_client", "jobs"], []
    for _ in range(count):
        began = time.perf_counter()
        subprocess.run(
            command, env=os.environ | {"CONVFORGE_URL": url}, stdout=subprocess.DEVNULL, check=True
        )
        seconds.append(time.perf_counter() - began)
    _report("`convforge jobs`", seconds)


def _idle_share(seconds: float) -> float:
    processes = psutil.Process().children(recursive=True)

    def used() -> float:
        return sum(process.cpu_times().user + process.cpu_times().system for process in processes)

    before = used()
    time.sleep(seconds)
    return (used() - before) / seconds


def _report(what: str, seconds: list[float]) -> None:
    median, worst = statistics.median(seconds), max(seconds)
    print(f"| {what} | {median * 1e3:.1f} | {worst * 1e3:.1f} |", flush=True)


if __name__ == "__main__":
    main()

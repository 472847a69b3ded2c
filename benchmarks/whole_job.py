"""Runs whole MNIST jobs through a real server: accuracy, repeatability and the waits a user sees.

Set CONVFORGE_DATASET_DIR to a folder that holds mnist/, or it is downloaded first.
"""

import argparse
import statistics
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from convforge_client import Client, ConvforgeError, Progress, Result, StatusChange, local_server

# No preset has these shapes, so none of their kernels is in the cache.
UNSEEN: dict[str, dict[str, Any]] = {
    "small": {
        "model": [
            {"type": "conv", "filters": 28, "kernel": 3, "padding": "same", "pool": 2},
            {"type": "conv", "filters": 44, "kernel": 4, "padding": "valid", "pool": 2},
            {"type": "dense", "units": 180},
        ],
        "batch_size": 96,
    },
    "deep": {
        "model": [
            {"type": "conv", "filters": filters, "pool": pool, "norm": True}
            for filters, pool in ((40, 1), (56, 2), (88, 1), (120, 2), (150, 1), (200, 2))
        ],
        "batch_size": 200,
    },
}
READY_TIMEOUT_SECONDS = 60


@dataclass(frozen=True)
class Run:
    """Times are in seconds from just before the POST until an event reached the client."""

    running: float
    succeeded: float
    result: Result


class Bench:
    def __init__(self, client: Client, device_type: str) -> None:
        self.client = client
        self.type = device_type

    def run(self, **fields: Any) -> Run:
        began = time.perf_counter()
        job = self.client.train("mnist", type=self.type, **fields)
        arrivals = {
            event.status: time.perf_counter() - began
            for event in job.events()
            if isinstance(event, StatusChange)
        }
        result = job.wait()
        run = Run(arrivals["running"], arrivals["succeeded"], result)
        print(
            f"  seed {job.spec['seed']}: {result.accuracy:.2%}; running at {_ms(run.running)}, "
            f"succeeded at {_ms(run.succeeded)} (set-up {_ms(result.setup_seconds)}, training "
            f"{_ms(result.train_seconds)}, evaluation {_ms(result.eval_seconds)})"
        )
        return run

    def print_starts(self, when: str) -> None:
        """From POST to the first progress event, for each unseen network."""
        for name, fields in UNSEEN.items():
            began = time.perf_counter()
            job = self.client.train("mnist", type=self.type, epochs=1, **fields)
            times = [time.perf_counter() - began for e in job.events() if isinstance(e, Progress)]
            job.wait()
            print(f"{when}, the {name} network starts training after {_ms(times[0])}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--type", choices=["gpu", "cpu"], default="gpu")
    parser.add_argument("--epochs", type=int, default=5, help="of `paper`")
    parser.add_argument("--paper-seeds", type=int, default=5, help="0 skips the part")
    parser.add_argument("--sprint-seeds", type=int, default=10, help="0 skips the part")
    parser.add_argument("--no-restart", action="store_true", help="skips the unseen network")
    options = parser.parse_args()
    sys.stdout.reconfigure(line_buffering=True)  # type: ignore[union-attr]
    with tempfile.TemporaryDirectory() as folder:
        with ready_server(folder, options.type) as bench:
            if options.paper_seeds:
                _paper(bench, options.epochs, options.paper_seeds)
            if options.sprint_seeds:
                _sprint(bench, options.sprint_seeds)
            if options.no_restart:
                return
            bench.print_starts("Never seen before")
        with ready_server(folder, options.type) as bench:
            bench.print_starts("After a restart")


def _paper(bench: Bench, epochs: int, seeds: int) -> None:
    print(f"\n`paper`, {epochs} epochs. The first job, which loads MNIST and compiles:")
    first = bench.run(model="paper", epochs=epochs, seed=1)
    print("On the warm worker:")
    runs = [bench.run(model="paper", epochs=epochs, seed=seed) for seed in range(1, seeds + 1)]
    same = first.result.weights_sha256 == runs[0].result.weights_sha256
    print(f"Seed 1 twice: {'the same' if same else 'DIFFERENT'} weights_sha256")
    _summarise(runs)


def _sprint(bench: Bench, seeds: int) -> None:
    print("\n`sprint`. The first job, which compiles:")
    bench.run(model="sprint", seed=0)
    print("On the warm worker:")
    _summarise([bench.run(model="sprint", seed=seed) for seed in range(1, seeds + 1)])


def _summarise(runs: list[Run]) -> None:
    accuracy = statistics.mean(run.result.accuracy for run in runs)
    training = statistics.mean(run.result.train_seconds for run in runs)
    whole = [run.succeeded for run in runs]
    print(f"Mean of {len(runs)} seeds: accuracy {accuracy:.3%}, training {_ms(training)}")
    print(f"POST to succeeded: median {_ms(statistics.median(whole))}, worst {_ms(max(whole))}")


@contextmanager
def ready_server(folder: str, device_type: str) -> Iterator[Bench]:
    """Waits until every worker is ready. A failure prints the server's log."""
    began = time.perf_counter()
    try:
        with local_server(folder) as url, Client(url) as client:
            while any(worker.status == "starting" for worker in client.workers()):
                if time.perf_counter() - began > READY_TIMEOUT_SECONDS:
                    raise ConvforgeError("The workers did not start.")
                time.sleep(0.05)
            devices = [worker.device for worker in client.workers() if worker.type == device_type]
            if not devices:
                raise ConvforgeError(client.why_no_gpu() or "There is no worker.")
            print(f"Server ready in {time.perf_counter() - began:.1f} s, with {devices[0]}")
            yield Bench(client, device_type)
    except ConvforgeError as error:
        log = Path(folder, "server.log")
        sys.exit(f"{log.read_text() if log.exists() else ''}{error}")


def _ms(seconds: float) -> str:
    return f"{seconds * 1e3:,.1f} ms"


if __name__ == "__main__":
    main()

"""Times a sweep over seeds through a real server, and checks its weights against lone jobs'.

Set CONVFORGE_DATASET_DIR to a folder that holds mnist/, or it is downloaded first.
"""

import argparse
import os
import statistics
import sys
import tempfile
import time
from typing import Any

import psutil

from benchmarks.whole_job import ready_server
from convforge_client import Client

CHECKED = 5  # runs, spread over the sweep


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--type", choices=["gpu", "cpu"], default="gpu")
    parser.add_argument("--dataset", default="mnist")
    parser.add_argument("--model", help="default: `paper` for MNIST, or else one that suits")
    parser.add_argument("--epochs", type=int, default=5)
    parser.add_argument("--seeds", type=int, default=100)
    parser.add_argument(
        "--at-once", type=int, nargs="+", default=[None], help="such as 1 2 3 4; a server for each"
    )
    options = parser.parse_args()
    options.model = options.model or ("paper" if options.dataset == "mnist" else None)
    sys.stdout.reconfigure(line_buffering=True)  # type: ignore[union-attr]
    job = {name: getattr(options, name) for name in ("dataset", "type", "model", "epochs")}
    same = []
    with tempfile.TemporaryDirectory() as folder:
        for at_once in options.at_once:
            if at_once:
                print(f"\nJobs at once: {at_once}")
                os.environ["CONVFORGE_GPU_JOBS_AT_ONCE"] = str(at_once)
            with ready_server(folder, options.type) as bench:
                same.append(_measure(bench.client, job, options.seeds))
    sys.exit(0 if all(same) else "A run's weights differ from those of the same job alone.")


def _measure(client: Client, job: dict[str, Any], seeds: int) -> bool:
    """The lone jobs come first, so that the dataset is loaded and the kernels compiled."""
    checked = sorted({1 + (seeds - 1) * place // (CHECKED - 1) for place in range(CHECKED)})
    alone = {seed: client.train(**job, seed=seed).wait() for seed in checked}
    worker = psutil.Process(next(each.pid for each in client.workers() if each.type == job["type"]))
    used, began = sum(worker.cpu_times()[:2]), time.perf_counter()
    sweep = client.sweep(**job, seeds=seeds)
    accepted = time.perf_counter() - began
    [row] = sweep.wait()
    seconds, used = time.perf_counter() - began, sum(worker.cpu_times()[:2]) - used

    results = {run.spec["seed"]: run.wait() for run in sweep.jobs()}
    same = sum(results[seed].weights_sha256 == alone[seed].weights_sha256 for seed in checked)
    print(f"POST to summary: {seconds:.2f} s for {row.succeeded} runs (201 at {accepted:.3f} s)")
    print(f"A run: {seconds / seeds * 1e3:.1f} ms, and {used / seeds * 1e3:.1f} ms of worker CPU")
    for label, group in (("alone", alone), ("in the sweep", results)):
        setup, training, evaluation = (
            1e3 * statistics.median(getattr(result, name) for result in group.values())
            for name in ("setup_seconds", "train_seconds", "eval_seconds")
        )
        print(
            f"Median {label}: set-up {setup:.1f} ms, training {training:.1f} ms, "
            f"evaluation {evaluation:.1f} ms"
        )
    if row.interval:
        print(f"Accuracy {row.accuracy:.3%} ({row.interval[0]:.3%} to {row.interval[1]:.3%})")
    print(f"The same weights as alone: {same} of {len(checked)} runs checked")
    sweep.delete()
    return same == len(checked)


if __name__ == "__main__":
    main()

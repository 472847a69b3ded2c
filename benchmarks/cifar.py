"""Trains on an upload of CIFAR-10 through a real server: the `cifar` preset, and the defaults.

A run's time is its set-up, its training and its final evaluation. The job also scores each epoch,
which is given beside it.
"""

import argparse
import statistics
import sys
import tempfile
from typing import Any

from benchmarks.whole_job import ready_server
from convforge_client import Client, Job
from convforge_engine.presets import PRESETS

HELD_OUT = {"validation_fraction": 0.1}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("upload", help="a folder or archive with train/ and test/")
    parser.add_argument("--seeds", type=int, default=10)
    parser.add_argument(
        "--defaults", type=int, default=0, metavar="SEEDS", help="also jobs with no options"
    )
    parser.add_argument("--presets", nargs="*", default=[], help="also one job of each")
    parser.add_argument(
        "--options", type=int, default=0, metavar="SEEDS", help="what each is worth, on validation"
    )
    options = parser.parse_args()
    sys.stdout.reconfigure(line_buffering=True)  # type: ignore[union-attr]
    with tempfile.TemporaryDirectory() as folder, ready_server(folder, "gpu") as bench:
        client = bench.client
        dataset = client.upload(options.upload).id
        first = _finished(client, dataset, model="cifar", seed=0)
        print(f"The first job sets up in {first.wait().setup_seconds:.2f} s, compiling included")
        if options.seeds:
            _report("`cifar`", _seeds(client, dataset, options.seeds, model="cifar"))
        if options.options:
            for label, fields in _variants(first.spec).items():
                _report(label, _seeds(client, dataset, options.options, **fields | HELD_OUT))
        for preset in options.presets:
            _report(f"`{preset}`, compiling included", _seeds(client, dataset, 1, model=preset))
        for name in (dataset, "fashion-mnist") if options.defaults else ():
            label = "the upload" if name == dataset else name
            jobs = _seeds(client, name, options.defaults)
            _report(f"No options on {label}, compiling included", jobs)


def _variants(spec: dict[str, Any]) -> dict[str, dict[str, Any]]:
    """The preset, and the same with one thing changed."""
    recipe = {
        name: value for name, value in spec.items() if name not in ("dataset", "seed", "type")
    }
    blocks = [block.model_dump() for block in PRESETS["cifar"].blocks]

    def convs(**fields: str) -> list[dict[str, Any]]:
        return [block | fields if block["type"] == "conv" else block for block in blocks]

    changes: dict[str, dict[str, Any]] = {
        "As it is": {},
        "Random initialisation": {"model": convs(init="random")},
        "ReLU": {"model": convs(activation="relu")},
        "No colour jitter": {"augment": spec["augment"] | {"brightness": 0.0, "contrast": 0.0}},
        "AdamW": {"optimizer": {"name": "adamw", "learning_rate": 0.01}, "warmup": 0.15},
    }
    return {label: recipe | change for label, change in changes.items()}


def _finished(client: Client, dataset: str, **fields: Any) -> Job:
    job = client.train(dataset, type="gpu", **fields)
    job.wait()
    return job


def _seeds(client: Client, dataset: str, count: int, **fields: Any) -> list[Job]:
    return [_finished(client, dataset, **fields, seed=seed) for seed in range(1, count + 1)]


def _report(label: str, jobs: list[Job]) -> None:
    results = [job.wait() for job in jobs]
    accuracies = [result.accuracy for result in results]
    spread = ""
    if len(jobs) > 1:
        spread = f" (deviation {statistics.stdev(accuracies):.2%}, least {min(accuracies):.2%})"
    plain = statistics.mean(result.plain_accuracy or result.accuracy for result in results)
    setup = statistics.mean(result.setup_seconds for result in results)
    training = statistics.mean(result.train_seconds for result in results)
    epochs = statistics.mean(sum(epoch.eval_seconds for epoch in job.history) for job in jobs)
    final = statistics.mean(result.eval_seconds for result in results) - epochs
    print(
        f"{label}: {statistics.mean(accuracies):.2%}{spread} on the {results[0].split} split, "
        f"{plain:.2%} without views, in {setup + training + final:.3f} s (set-up {setup:.3f}, "
        f"training {training:.3f}, final evaluation {final:.3f}; scoring epochs {epochs:.3f} more)"
    )


if __name__ == "__main__":
    main()

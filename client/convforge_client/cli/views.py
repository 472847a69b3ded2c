"""How jobs, presets and workers look in a terminal."""

import json
from collections.abc import Sequence
from itertools import zip_longest

from convforge_client.cli.terminal import counted, duration, plain, print_table, say
from convforge_client.job import Job
from convforge_client.records import Epoch, Json, Preset, Result, Worker

STATUS_STYLES = {
    "running": "cyan",
    "paused": "magenta",
    "succeeded": "green",
    "failed": "red",
    "cancelled": "yellow",
}
EPOCH_ROW = "{:>5}  {:>10}  {:>10}  {:>7}  {:>8}"


def print_heading(job: Job) -> None:
    spec, optimizer = job.spec, job.spec["optimizer"]
    say(
        f"Job {job.id}: {_model_name(job)} on {job.dataset_name}, {job.type.upper()}, "
        f"{counted(spec['epochs'], 'epoch')}, {optimizer['name']} at "
        f"{optimizer['learning_rate']:g}, seed {spec['seed']}",
        "bold",
    )


def print_epoch(epoch: Epoch) -> None:
    """Rows have fixed widths, so that they line up though printed one at a time."""
    if epoch.epoch == 1:
        say(EPOCH_ROW.format("epoch", "time", "evaluation", "loss", "accuracy"), "bold")
    times = duration(epoch.seconds), duration(epoch.eval_seconds)
    say(EPOCH_ROW.format(epoch.epoch, *times, f"{epoch.loss:.4f}", f"{epoch.accuracy:.2%}"))


def print_result(job: Job) -> None:
    if not (result := job.result):
        return
    if result.stopped_early:
        say(f"Stopped after epoch {len(job.history)}, as it was no longer improving.")
    if result.kept_epoch != len(job.history):
        say(f"Kept epoch {result.kept_epoch}, which had the lowest class-balanced validation loss.")
    _print_score(result.split, result.accuracy, result.balanced_accuracy, result.split_size)
    if result.plain_accuracy is not None:
        say(f"That averages several views of each image; one gives {result.plain_accuracy:.2%}.")
    if result.test:
        _print_score("test", **result.test)
    for warning in result.warnings:
        say(warning, "yellow")
    say(f"Trained in {time_spent(result)}")


def _print_score(split: str, accuracy: float, balanced_accuracy: float, size: int) -> None:
    balanced = f"balanced by class, {balanced_accuracy:.2%}"
    say(f"Accuracy {accuracy:.2%} on {size:,} {split} images; {balanced}.", "green")


def time_spent(result: Result) -> str:
    return (
        f"{duration(result.train_seconds)} on {result.device}; set-up took "
        f"{duration(result.setup_seconds)} and evaluation {duration(result.eval_seconds)}."
    )


def print_job(job: Job) -> None:
    print_heading(job)
    shown = ("dataset", "type", "model", "epochs", "seed", "name")
    spec_dataset = job.spec["dataset"]
    facts = {
        "name": job.spec["name"],
        "owner": job.owner,
        "status": plain(_status(job), STATUS_STYLES.get(job.status, "")),
        "dataset": spec_dataset if spec_dataset != job.dataset_name else None,
        "waiting": job.progress.waiting,
        "error": job.error and f"{job.error.message} ({job.error.code})",
        "attempt": job.attempt if job.attempt > 1 else None,
        "created": f"{job.created_at.astimezone():%Y-%m-%d %H:%M:%S}",
        **{
            name: _setting(value)
            for name, value in job.spec.items()
            if name not in shown and value is not None
        },
        "weights_sha256": job.result and job.result.weights_sha256,
    }
    layers = [*map(_block, job.blocks), "classifier"]
    rows = [fact for fact in facts.items() if fact[1] is not None]
    print_table(["", ""], [*rows, *zip_longest(["network"], layers)])
    for epoch in job.history:
        print_epoch(epoch)
    print_result(job)


def print_jobs(jobs: Sequence[Job]) -> None:
    rows = [
        [
            job.id,
            plain(_status(job), STATUS_STYLES.get(job.status, "")),
            job.type,
            job.dataset_name,
            _model_name(job),
            f"{(job.result or job.history[-1]).accuracy:.2%}" if job.history else None,
            duration(sum(epoch.seconds for epoch in job.history)) if job.history else None,
            job.spec["name"],
        ]
        for job in jobs
    ]
    headings = ["id", "status", "type", "dataset", "model", ">accuracy", ">time", "name"]
    if len({job.owner for job in jobs}) > 1:
        headings.append("owner")
        rows = [[*row, job.owner] for row, job in zip(rows, jobs, strict=True)]
    print_table(headings, rows)


def print_models(presets: Sequence[Preset]) -> None:
    rows = [[preset.name, len(preset.blocks), preset.description] for preset in presets]
    print_table(["name", ">blocks", "description"], rows)
    say("--json gives each one's blocks and recipe.", "dim")


def print_workers(workers: Sequence[Worker]) -> None:
    rows = [
        [each.type, each.status, each.host, each.pid, each.device, " ".join(each.jobs)]
        for each in workers
    ]
    print_table(["type", "status", "host", ">pid", "device", "jobs"], rows)
    for each in workers:
        if each.problem:
            say(f"The {each.type} worker is unusable. {each.problem}", "yellow")


def _status(job: Job) -> str:
    if job.status in ("running", "paused"):
        return f"{job.status} {job.progress.step / job.progress.steps:.0%}"
    return job.status


def _model_name(job: Job) -> str:
    if isinstance(model := job.spec["model"], str):
        return model
    return counted(len(model), "block") if model else "linear"


def _setting(value: object) -> str:
    if isinstance(value, dict):
        return ", ".join(f"{name} {_setting(part)}" for name, part in value.items())
    return value if isinstance(value, str) else json.dumps(value)


def _block(block: Json) -> str:
    settings = {name: value for name, value in block.items() if value and name != "type"}
    return f"{block['type']}: {_setting(settings)}"

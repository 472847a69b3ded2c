"""The command group, and the commands about jobs and the server."""

import sys
import time
from collections.abc import Callable
from dataclasses import asdict
from pathlib import Path
from typing import Any, TypeVar, get_args

import click

from convforge_client.cli import datasets, options, sweeps, trained, views
from convforge_client.cli.comparison import print_comparison, speed_up
from convforge_client.cli.spec import build_request
from convforge_client.cli.terminal import (
    EXIT_INTERRUPTED,
    answer,
    detach_from,
    print_json,
    say,
    warn,
)
from convforge_client.client import Client
from convforge_client.errors import ApiError, ConvforgeError
from convforge_client.job import Job
from convforge_client.records import Status
from convforge_client.sweep import Sweep

Item = TypeVar("Item")


class Commands(click.Group):
    def invoke(self, context: click.Context) -> Any:
        try:
            return super().invoke(context)
        except KeyboardInterrupt:  # click would exit with 1, as for a failure
            warn("", "Stopped.")
            sys.exit(EXIT_INTERRUPTED)


@click.group(cls=Commands, context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(package_name="convforge")
def app() -> None:
    """Train image classifiers on a convforge server.

    CONVFORGE_URL says where it is, and CONVFORGE_TOKEN who you are.
    """


for command in (
    datasets.upload,
    datasets.datasets,
    datasets.share,
    sweeps.sweep,
    sweeps.sweeps,
    trained.report,
    trained.predict,
    trained.export,
):
    app.add_command(command)


@app.command()
@options.training
@options.device_type
@options.detach
@options.as_json
@options.local
def train(detach: bool, as_json: bool, local: bool, **fields: Any) -> None:
    """Train a model on DATASET, a name or a path to upload, and show each epoch."""
    options.check_detach(detach, local)
    request = build_request(**fields)
    with options.connect(local, workers=True) as client:
        datasets.upload_path(client, request, quietly=as_json or detach)
        job = client.train(**request)
        if detach:
            answer(as_json, job.json, job.id)
        else:
            _watch(client, job, as_json, local)


@app.command()
@options.training
@options.as_json
@options.local
def compare(as_json: bool, local: bool, **fields: Any) -> None:
    """Run the same job on the CPU and a GPU, and compare."""
    request = build_request(**fields)
    with options.connect(local, workers=True) as client:
        datasets.upload_path(client, request, quietly=as_json)

        def run(device_type: str) -> Job:
            job = client.train(**request | {"type": device_type})
            _follow(client, job, as_json, local)
            job.wait()
            request.update(job.spec)  # the second gets the first one's seed and defaults
            return job

        # In turn, so that the CPU job cannot starve the thread that feeds the GPU.
        cpu = run("cpu")
        no_gpu = client.why_no_gpu()
        gpu = None if no_gpu else run("gpu")
    if as_json:
        halves = {"cpu": cpu.json, "gpu": gpu and gpu.json}
        print_json(halves | {"speed_up": gpu and speed_up(cpu, gpu), "gpu_unusable": no_gpu})
    elif gpu:
        say("")
        print_comparison(cpu, gpu)
    else:
        say(f"Only the CPU half ran. {no_gpu}", "yellow")


@app.command()
@click.option("--status", type=click.Choice(get_args(Status)), help="Only these jobs.")
@click.option("--sweep", metavar="SWEEP", help="Only this sweep's runs; `none` for no sweep's.")
@click.option("--limit", type=click.IntRange(1, 10**6), default=20, show_default=True)
@options.as_json
@options.local
def jobs(status: str | None, sweep: str | None, limit: int, as_json: bool, local: bool) -> None:
    """List jobs, newest first."""
    with options.connect(local) as client:
        found = list(client.jobs(status, limit + 1, sweep))
    if as_json:
        print_json([job.json for job in found[:limit]])
    elif found:
        views.print_jobs(found[:limit])
        if len(found) > limit:
            say("There are older jobs: raise --limit to see them.", "dim")
    elif sweep:
        say("No job matches.")
    else:
        say(f"No job is {status}." if status else "No jobs yet. Try: convforge train digits")


@app.command()
@options.job_or_sweep
@options.csv_file
@options.as_json
@options.local
def show(key: str, csv: Path | None, as_json: bool, local: bool) -> None:
    """Show a job's settings, epochs and result, or a sweep's summary."""
    with options.connect(local) as client:
        found = client.get_sweep(key) if csv else _job_or_sweep(client, key)
        if csv and isinstance(found, Sweep):
            found.save_csv(csv)
    if as_json:
        print_json(found.json)
    elif isinstance(found, Sweep):
        sweeps.print_sweep(found)
    else:
        views.print_job(found)


@app.command()
@options.job_or_sweep
@options.as_json
@options.local
def watch(key: str, as_json: bool, local: bool) -> None:
    """Follow a job or a sweep to its end."""
    with options.connect(local, workers=True) as client:
        if isinstance(found := _job_or_sweep(client, key), Sweep):
            sweeps.watch(found, as_json, local)
        else:
            _watch(client, found, as_json, local)


@app.command()
@options.job_or_sweep
@options.as_json
@options.local
def cancel(key: str, as_json: bool, local: bool) -> None:
    """Stop a job or a sweep for good."""
    with options.connect(local) as client:
        found = _job_or_sweep(client, key).cancel()
    answer(as_json, found.json, f"Cancelled {type(found).__name__.lower()} {found.id}.")


@app.command()
@options.job_id
@options.as_json
@options.local
def pause(job_id: str, as_json: bool, local: bool) -> None:
    """Set a job aside, and free its worker."""
    with options.connect(local) as client:
        job = client.job(job_id).pause()
    command = f"convforge resume {job.id}{' --local' * local}"
    answer(as_json, job.json, f"Paused job {job.id}. Go on with: {command}")


@app.command()
@options.job_id
@options.as_json
@options.local
def resume(job_id: str, as_json: bool, local: bool) -> None:
    """Queue a paused job, to go on from where it stopped."""
    with options.connect(local) as client:
        job = client.job(job_id).resume()
    command = f"convforge watch {job.id}{' --local' * local}"
    answer(as_json, job.json, f"Resumed job {job.id}. Follow it: {command}")


@app.command()
@click.argument("key", metavar="JOB|SWEEP|DATASET")
@options.local
def delete(key: str, local: bool) -> None:
    """Remove a finished job or sweep with its models, or an uploaded dataset."""
    with options.connect(local) as client:
        if job := _unless_missing(client.job, key):
            job.delete()
            say(f"Deleted job {job.id}.")
        elif sweep := _unless_missing(client.get_sweep, key):
            sweep.delete()
            say(f"Deleted sweep {sweep.id} and its runs.")
        elif dataset := _unless_missing(client.dataset, key):
            client.delete_dataset(dataset.id)
            say(f"Deleted dataset {dataset.id} ({dataset.name}).")
        else:
            raise ConvforgeError(f"There is no job, sweep or dataset {key!r}.")


@app.command()
@options.as_json
@options.local
def models(as_json: bool, local: bool) -> None:
    """List the preset networks."""
    with options.connect(local) as client:
        found = client.models()
    if as_json:
        print_json([asdict(preset) for preset in found])
    else:
        views.print_models(found)


@app.command()
@options.as_json
@options.local
def workers(as_json: bool, local: bool) -> None:
    """List the workers, and say why a GPU is unusable."""
    with options.connect(local, workers=True) as client:
        while local and any(worker.status == "starting" for worker in client.workers()):
            time.sleep(0.1)  # only a ready worker knows its device
        found, no_gpu = client.workers() + client.dataset_workers(), client.why_no_gpu()
    if as_json:
        print_json([asdict(worker) for worker in found])
    else:
        views.print_workers(found)
        if no_gpu:
            say(no_gpu, "yellow")


def _job_or_sweep(client: Client, key: str) -> Job | Sweep:
    if found := _unless_missing(client.job, key) or _unless_missing(client.get_sweep, key):
        return found
    raise ConvforgeError(f"There is no job or sweep {key!r}.")


def _unless_missing(fetch: Callable[[str], Item], key: str) -> Item | None:
    try:
        return fetch(key)
    except ApiError as error:
        if error.status != 404:
            raise
        return None


def _watch(client: Client, job: Job, as_json: bool, local: bool) -> None:
    _follow(client, job, as_json, local)
    if as_json:
        print_json(job.json)
    job.wait()  # raises unless it succeeded
    if not as_json:
        say(f"See what it gets wrong: convforge report {job.id}{' --local' * local}", "dim")


def _follow(client: Client, job: Job, quietly: bool, local: bool) -> None:
    from convforge_client.cli.live import follow  # other commands start sooner without it

    try:
        if quietly:
            for _ in job.events():
                pass
        else:
            follow(client, job)
    except KeyboardInterrupt:
        sys.exit(detach_from("Job", job.id, local))


def main() -> None:
    sys.stdout.reconfigure(errors="backslashreplace")  # type: ignore[union-attr]
    try:
        app(prog_name="convforge")
    except (ConvforgeError, OSError) as error:
        warn(f"Error: {error}")
        sys.exit(1)

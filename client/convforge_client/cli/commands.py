"""The commands and their options."""

import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import asdict
from pathlib import Path
from typing import Annotated

import typer
from typer import Argument, Option

from convforge_client.cli import views
from convforge_client.cli.comparison import print_comparison, speed_up
from convforge_client.cli.spec import build_request
from convforge_client.cli.terminal import print_json, say, warn
from convforge_client.client import Client
from convforge_client.errors import ConvforgeError
from convforge_client.job import Job
from convforge_client.local import local_server

app = typer.Typer(
    help="Train image classifiers on a convforge server. CONVFORGE_URL says where it is.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)

EXIT_INTERRUPTED = 130

JobId = Annotated[str, Argument(metavar="JOB", help="A job's id.")]
AsJson = Annotated[bool, Option("--json", help="Print JSON, and nothing else.")]
Local = Annotated[bool, Option("--local", help="Run a server for just this command.")]
DatasetName = Annotated[str | None, Argument(help="One of `convforge datasets`.")]
Model = Annotated[str | None, Option(help="One of `convforge models`. Default: to suit the data.")]
Epochs = Annotated[int | None, Option(help="Passes over the training images.")]
BatchSize = Annotated[int | None, Option(help="Images in a step.")]
LearningRate = Annotated[float | None, Option(help="The optimizer's peak rate.")]
Seed = Annotated[int | None, Option(help="Makes the run repeatable. Default: random.")]
SpecFile = Annotated[Path | None, Option(help="A job's fields, in TOML or JSON. Options win.")]


@app.command()
def train(
    dataset: DatasetName = None,
    model: Model = None,
    cpu: Annotated[
        bool | None, Option("--cpu/--gpu", help="Default: the GPU, if the server has one.")
    ] = None,
    epochs: Epochs = None,
    batch_size: BatchSize = None,
    learning_rate: LearningRate = None,
    seed: Seed = None,
    name: Annotated[str | None, Option(help="A label for the job.")] = None,
    priority: Annotated[int | None, Option(help="Higher runs first.")] = None,
    spec: SpecFile = None,
    detach: Annotated[bool, Option("--detach", help="Print the job's id and return.")] = False,
    as_json: AsJson = False,
    local: Local = False,
) -> None:
    """Train a model, and show each epoch as it finishes."""
    if detach and local:
        raise ConvforgeError(
            "--detach needs a server that outlasts this command: start `convforge-server run`, "
            "and leave out --local."
        )
    request = build_request(
        spec,
        learning_rate,
        dataset=dataset,
        model=model,
        type=None if cpu is None else "cpu" if cpu else "gpu",
        epochs=epochs,
        batch_size=batch_size,
        seed=seed,
        name=name,
        priority=priority,
    )
    with _connect(local, workers=True) as client:
        job = client.train(**request)
        if not detach:
            _watch(client, job, as_json, local)
        elif as_json:
            print_json(job.json)
        else:
            say(job.id)


@app.command()
def compare(
    dataset: DatasetName = None,
    model: Model = None,
    epochs: Epochs = None,
    batch_size: BatchSize = None,
    learning_rate: LearningRate = None,
    seed: Seed = None,
    spec: SpecFile = None,
    as_json: AsJson = False,
    local: Local = False,
) -> None:
    """Run the same job on the GPU and the CPU: time per epoch, accuracy and speed-up."""
    options = {"model": model, "epochs": epochs, "batch_size": batch_size, "seed": seed}
    request = build_request(spec, learning_rate, dataset=dataset, **options)
    with _connect(local, workers=True) as client:

        def run(device_type: str) -> Job:
            job = client.train(**request | {"type": device_type})
            _follow(client, job, as_json, local)
            job.wait()
            request.update(job.spec)  # the second job gets the first one's seed
            return job

        # In turn, so that the CPU job cannot starve the thread that feeds the GPU.
        no_gpu = client.why_no_gpu()
        gpu = None if no_gpu else run("gpu")
        cpu = run("cpu")
    if as_json:
        halves = {"cpu": cpu.json, "gpu": gpu and gpu.json}
        print_json(halves | {"speed_up": gpu and speed_up(cpu, gpu), "gpu_unusable": no_gpu})
    elif gpu:
        say("")
        print_comparison(cpu, gpu)
    else:
        say(f"Only the CPU half ran. {no_gpu}", "yellow")


@app.command()
def jobs(
    status: Annotated[str | None, Option(help="Only jobs with this status.")] = None,
    limit: Annotated[int, Option(min=1, max=1_000_000, help="How many to list.")] = 20,
    as_json: AsJson = False,
    local: Local = False,
) -> None:
    """List jobs, newest first."""
    with _connect(local) as client:
        found = list(client.jobs(status, limit + 1))
    if as_json:
        print_json([job.json for job in found[:limit]])
    elif found:
        views.print_jobs(found[:limit])
        if len(found) > limit:
            say("There are older jobs: raise --limit to see them.", "dim")
    else:
        say(f"No job is {status}." if status else "No jobs yet. Try: convforge train digits")


@app.command()
def show(job_id: JobId, as_json: AsJson = False, local: Local = False) -> None:
    """Show a job's settings, epochs and result."""
    with _connect(local) as client:
        job = client.job(job_id)
    if as_json:
        print_json(job.json)
    else:
        views.print_job(job)


@app.command()
def watch(job_id: JobId, as_json: AsJson = False, local: Local = False) -> None:
    """Follow a job from its first epoch to its end."""
    with _connect(local, workers=True) as client:
        _watch(client, client.job(job_id), as_json, local)


@app.command()
def cancel(job_id: JobId, as_json: AsJson = False, local: Local = False) -> None:
    """Stop a queued or running job."""
    with _connect(local) as client:
        job = client.job(job_id).cancel()
    if as_json:
        print_json(job.json)
    else:
        say(f"Cancelled job {job.id}.")


@app.command()
def delete(job_id: JobId, local: Local = False) -> None:
    """Remove a finished job and its weights."""
    with _connect(local) as client:
        client.job(job_id).delete()
    say(f"Deleted job {job_id}.")


@app.command()
def export(
    job_id: JobId,
    output: Annotated[Path | None, Option("--output", "-o", help="Default: JOB.FORMAT")] = None,
    file_format: Annotated[str, Option("--format", help="The file's format.")] = "safetensors",
    local: Local = False,
) -> None:
    """Save a job's trained model to a file."""
    with _connect(local) as client:
        path = client.job(job_id).export(output or f"{job_id}.{file_format}", file_format)
    say(f"Saved {path}.")


@app.command()
def datasets(as_json: AsJson = False, local: Local = False) -> None:
    """List the datasets to train on."""
    with _connect(local) as client:
        found = client.datasets()
    if as_json:
        print_json([asdict(dataset) for dataset in found])
    else:
        views.print_datasets(found)


@app.command()
def models(as_json: AsJson = False, local: Local = False) -> None:
    """List the preset networks."""
    with _connect(local) as client:
        found = client.models()
    if as_json:
        print_json([asdict(preset) for preset in found])
    else:
        views.print_models(found)


@app.command()
def workers(as_json: AsJson = False, local: Local = False) -> None:
    """List the workers, and say why a GPU is unusable."""
    with _connect(local, workers=True) as client:
        found, no_gpu = client.workers(), client.why_no_gpu()
    if as_json:
        print_json([asdict(worker) for worker in found])
    else:
        views.print_workers(found)
        if no_gpu:
            say(no_gpu, "yellow")


@contextmanager
def _connect(local: bool, *, workers: bool = False) -> Iterator[Client]:
    with ExitStack() as stack:
        url = stack.enter_context(local_server(workers=workers)) if local else None
        yield stack.enter_context(Client(url))


def _watch(client: Client, job: Job, as_json: bool, local: bool) -> None:
    _follow(client, job, as_json, local)
    if as_json:
        print_json(job.json)
    job.wait()  # raises unless it succeeded


def _follow(client: Client, job: Job, quietly: bool, local: bool) -> None:
    from convforge_client.cli.live import follow  # other commands start sooner without it

    try:
        if quietly:
            for _ in job.events():
                pass
        else:
            follow(client, job)
    except KeyboardInterrupt:
        state = "waits in the data folder for the next server" if local else "goes on"
        arguments = f"{job.id} --local" if local else job.id
        warn(
            "",
            f"Detached. Job {job.id} {state}.",
            f"  Follow it:  convforge watch {arguments}",
            f"  Cancel it:  convforge cancel {arguments}",
        )
        raise typer.Exit(EXIT_INTERRUPTED) from None


def main() -> None:
    try:
        app(prog_name="convforge")
    except (ConvforgeError, OSError) as error:
        warn(f"Error: {error}")
        sys.exit(1)

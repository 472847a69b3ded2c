"""Options that several commands share, and the connection that `--local` asks for."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import TypeVar

import click

from convforge_client.client import Client
from convforge_client.local import local_server

Command = TypeVar("Command", bound=Callable[..., None])

VIEWS = {
    "none": {"shift": 0, "flip": False},
    "flip": {"shift": 0, "flip": True},
    "flip-shift": {"shift": 1, "flip": True},
}


def _in_a_folder(_: click.Context, __: click.Parameter, path: Path | None) -> Path | None:
    if path and not path.parent.is_dir():
        raise click.BadParameter(f"There is no folder {path.parent}.")
    return path


def output_file(*names: str, help: str) -> Callable[[Command], Command]:
    """Checked at once, since the file may be written only after hours."""
    file = click.Path(dir_okay=False, writable=True, path_type=Path)
    return click.option(*names, type=file, callback=_in_a_folder, help=help)


job_id = click.argument("job_id", metavar="JOB")
job_or_sweep = click.argument("key", metavar="JOB|SWEEP")
as_json = click.option("--json", "as_json", is_flag=True, help="Print JSON, and nothing else.")
local = click.option("--local", is_flag=True, help="Run a server for just this command.")
size = click.option("--size", metavar="N", help="Resize uploaded images to N x N pixels.")
detach = click.option("--detach", is_flag=True, help="Print its id and return.")
csv_file = output_file("--csv", help="Save a row for each of a sweep's runs in this file.")

_TRAINING = (
    click.argument("dataset", required=False),
    click.option("--model", help="One of `convforge models`. Default: one that suits the dataset."),
    click.option("--epochs", type=int, help="Passes over the training images."),
    click.option("--batch-size", type=int, help="Images in a step."),
    click.option("--optimizer", metavar="NAME", help="adamw, sgd or muon."),
    click.option("--learning-rate", type=float, help="The optimizer's peak rate."),
    click.option("--seed", type=int, help="Makes the run repeatable. Default: random."),
    click.option("--parent", metavar="JOB", help="Start from this job's network and weights."),
    click.option(
        "--class-weights",
        type=click.Choice(["balanced", "none"]),
        help="Whether rare classes count as much as common ones. Default: where some are rare.",
    ),
    click.option("--patience", type=int, help="Stop after this many epochs without a better one."),
    click.option("--keep-best/--keep-last", default=None, help="Which epoch's weights to keep."),
    click.option(
        "--test-augment",
        type=click.Choice(list(VIEWS)),
        callback=lambda _, __, choice: VIEWS.get(choice),
        help="Also score each image mirrored, or mirrored and shifted. Default: the model's.",
    ),
    click.option("--validation-fraction", type=float, help="The share of images to hold out."),
    size,
    click.option("--name", help="A label for the job."),
    click.option("--priority", type=int, help="Higher runs first."),
    click.option(
        "--spec",
        type=click.Path(exists=True, dir_okay=False, path_type=Path),
        help="A job's fields, in TOML or JSON. Options override them.",
    ),
)


def training(command: Command) -> Command:
    """Adds the arguments of `spec.build_request`."""
    for option in reversed(_TRAINING):
        command = option(command)
    return command


def device_type(command: Command) -> Command:
    gpu = "Train on a GPU: the default, if there is one."
    command = click.option("--gpu", "type", flag_value="gpu", help=gpu)(command)
    return click.option("--cpu", "type", flag_value="cpu", help="Train on the CPU.")(command)


def check_detach(detach: bool, local: bool) -> None:
    if detach and local:
        raise click.UsageError(
            "--detach needs a server that outlasts this command: start `convforge-server run`, "
            "and leave out --local."
        )


@contextmanager
def connect(local: bool, *, workers: bool = False) -> Iterator[Client]:
    with ExitStack() as stack:
        url = stack.enter_context(local_server(workers=workers)) if local else None
        yield stack.enter_context(Client(url, token="" if local else None))

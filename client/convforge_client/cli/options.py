"""Options that several commands share."""

from collections.abc import Callable
from pathlib import Path
from typing import TypeVar

import click

Command = TypeVar("Command", bound=Callable[..., None])

job_id = click.argument("job_id", metavar="JOB")
as_json = click.option("--json", "as_json", is_flag=True, help="Print JSON, and nothing else.")
local = click.option("--local", is_flag=True, help="Run a server for just this command.")

_TRAINING = (
    click.argument("dataset", required=False),
    click.option("--model", help="One of `convforge models`. Default: one that suits the dataset."),
    click.option("--epochs", type=int, help="Passes over the training images."),
    click.option("--batch-size", type=int, help="Images in a step."),
    click.option("--learning-rate", type=float, help="The optimizer's peak rate."),
    click.option("--seed", type=int, help="Makes the run repeatable. Default: random."),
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

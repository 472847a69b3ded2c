"""The commands that use a trained model."""

import csv
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path

import click

from convforge_client.cli import options
from convforge_client.cli.report import print_report
from convforge_client.cli.terminal import counted, print_json, printable, say, warn
from convforge_client.errors import ConvforgeError
from convforge_client.records import Prediction

FORMULA_STARTS = ("=", "+", "-", "@")


@click.command()
@options.job_id
@options.as_json
@options.local
def report(job_id: str, as_json: bool, local: bool) -> None:
    """Show what a job's model gets right and wrong."""
    with options.connect(local) as client:
        found = client.job(job_id).report()
    (print_json if as_json else print_report)(found)


@click.command()
@options.job_id
@click.argument("paths", metavar="PATH...", nargs=-1, required=True)
@click.option("--csv", "as_csv", is_flag=True, help="Print CSV: file, label, probability, error.")
@options.as_json
@options.local
def predict(job_id: str, paths: Sequence[str], as_csv: bool, as_json: bool, local: bool) -> None:
    """Classify image files, or the images in folders."""
    if as_csv and as_json:
        raise click.UsageError("Give --csv or --json, not both.")
    unreadable = 0

    def noting_errors(predictions: Iterator[Prediction]) -> Iterator[Prediction]:
        nonlocal unreadable
        for each in predictions:
            if each.error:
                unreadable += 1
                warn(f"Cannot read {each.file}: {each.error}")
            yield each

    with options.connect(local) as client:
        predictions = noting_errors(client.job(job_id).predictions(paths))
        if as_json:
            print_json([vars(each) for each in predictions])
        else:
            (_print_csv if as_csv else _print_rows)(predictions)
    if unreadable:
        raise ConvforgeError(f"{counted(unreadable, 'file')} could not be read.")


@click.command()
@options.job_id
@options.output_file("--output", "-o", help="Default: JOB.FORMAT")
@click.option(
    "--format",
    "file_format",
    type=click.Choice(["onnx", "safetensors"]),
    help="Default: onnx if the output's name ends in .onnx, or else safetensors.",
)
@options.local
def export(job_id: str, output: Path | None, file_format: str | None, local: bool) -> None:
    """Save a job's trained model as ONNX or safetensors."""
    with options.connect(local) as client:
        job = client.job(job_id)
        path = job.export(output or f"{job.id}.{file_format or 'safetensors'}", file_format)
    say(f"Saved {path}.")


def _print_rows(predictions: Iterator[Prediction]) -> None:
    """As they arrive, and without a table, which takes seconds for thousands of rows."""
    width = 0
    for each in predictions:
        if each.label is not None and each.probabilities:
            width = width or min(max(len(printable(name)) for name in each.probabilities), 30)
            label, share = printable(each.label), each.probabilities[each.label]
            print(f"{label:<{width}}  {share:>6.1%}  {printable(each.file)}")


def _print_csv(predictions: Iterator[Prediction]) -> None:
    writer = csv.writer(sys.stdout, lineterminator="\n")
    writer.writerow(["file", "label", "probability", "error"])
    for each in predictions:
        share = f"{max(each.probabilities.values()):.4f}" if each.probabilities else ""
        writer.writerow([_cell(each.file), _cell(each.label), share, _cell(each.error)])


def _cell(text: str | None) -> str:
    """A spreadsheet shows it, and never runs it as a formula."""
    text = printable(text)
    return f"'{text}" if text.startswith(FORMULA_STARTS) else text

"""The commands about datasets, and how a dataset looks in a terminal."""

from collections.abc import Sequence
from dataclasses import asdict

import click

from convforge_client.cli import options
from convforge_client.cli.terminal import (
    EXIT_INTERRUPTED,
    aside,
    counted,
    print_json,
    print_table,
    say,
    warn,
)
from convforge_client.client import Client
from convforge_client.records import Dataset, Json, UploadProgress

SHOWN = 10  # of each list, after an upload


@click.command()
@click.argument("paths", metavar="PATH...", nargs=-1, required=True)
@click.option("--name", help="What jobs may call it. Default: the folder's or file's name.")
@options.size
@options.as_json
@options.local
def upload(
    paths: Sequence[str], name: str | None, size: str | None, as_json: bool, local: bool
) -> None:
    """Make a dataset of a folder, an archive, or files."""
    with options.connect(local, workers=True) as client:
        dataset = send(client, paths, name=name, size=size)
    if as_json:
        print_json(asdict(dataset))
    else:
        print_dataset(dataset, SHOWN)
        say(f"Train on it: convforge train {dataset.id}{' --local' * local}", "dim")


@click.command()
@click.argument("dataset", required=False)
@options.as_json
@options.local
def datasets(dataset: str | None, as_json: bool, local: bool) -> None:
    """List the datasets, or show all about one."""
    with options.connect(local) as client:
        found = [client.dataset(dataset)] if dataset else client.datasets()
    if as_json:
        print_json(asdict(found[0]) if dataset else [asdict(each) for each in found])
    elif dataset:
        print_dataset(found[0])
    else:
        headings = ["id", "name", "owner", "status", "image", ">classes", "images"]
        print_table(headings, map(_row, found))


@click.command()
@click.argument("dataset")
@click.option("--stop", is_flag=True, help="Make it private again.")
@options.as_json
@options.local
def share(dataset: str, stop: bool, as_json: bool, local: bool) -> None:
    """Let every user see an upload and train on it (admins only)."""
    with options.connect(local) as client:
        found = client.share_dataset(dataset, not stop)
    if as_json:
        print_json(asdict(found))
    else:
        say(f"Dataset {found.id} ({found.name}) is {'shared' if found.shared else 'private'}.")


def send(
    client: Client,
    paths: Sequence[str],
    *,
    name: str | None = None,
    size: str | None = None,
    like: str | None = None,
) -> Dataset:
    """Uploads under a progress bar."""
    from convforge_client.cli.bar import progress_bar  # other commands start sooner without it

    last = UploadProgress("listing", 0, None)

    def show(progress: UploadProgress) -> None:
        nonlocal last
        if progress.waiting and progress.waiting != last.waiting:
            warn(f"Queued. {progress.waiting}")
        last = progress
        update(_describe(progress), progress.done, progress.total)

    try:
        with progress_bar() as update:
            return client.upload(paths, name=name, size=size, like=like, on_progress=show)
    except KeyboardInterrupt:
        if last.stage == "listing" or (last.stage == "sending" and last.done != last.total):
            warn("", "Stopped. The server keeps nothing of this upload.")
        else:
            warn("", "Detached. The server has the files: `convforge datasets` shows their state.")
        raise SystemExit(EXIT_INTERRUPTED) from None


def print_dataset(dataset: Dataset, shown: int | None = None) -> None:
    """With `shown`, each list is cut to that many entries."""
    title = f"Dataset {dataset.id}" + ("" if dataset.built_in else f" ({dataset.name})")
    if dataset.status != "ready":
        say(f"{title} failed: {dataset.error.message}" if dataset.error else f"{title}: processing")
        return
    classes = counted(len(dataset.classes), "class", "classes")
    say(f"{title}: {counted(dataset.examples, 'image')} in {classes}", "bold")
    counts = [f"{name} {count:,}" for name, count in dataset.class_counts.items()]
    names = counts or dataset.classes
    drawn = " (drawn from each class)" if dataset.held_out else ""
    facts = [
        ("classes", ", ".join(names[:shown] + ["..."] * (names[:shown] != names))),
        ("splits", _splits(dataset) + drawn),
        ("size", _size(dataset)),
    ]
    print_table(["", ""], facts)
    for note in dataset.notes:
        say(note, "yellow")
    skipped = [f"{each.file}: {each.reason}" for each in dataset.skipped]
    copies = [
        "{file} ({split}) is {copy_of} ({copy_split})".format_map(each)
        for each in dataset.duplicates
    ]
    for heading, lines in (
        (f"Skipped {counted(len(skipped), 'file')}:", skipped),
        (f"Found {counted(dataset.duplicate_count, 'image')} in two splits:", copies),
    ):
        if lines:
            say(heading, "yellow")
        for line in lines[:shown]:
            say(f"  {line}")
        if lines[:shown] != lines:
            say(f"  ... `convforge datasets {dataset.id}` lists the rest.", "dim")


def _row(dataset: Dataset) -> list[object]:
    ready = dataset.status == "ready"
    image = f"{dataset.height}x{dataset.width}x{dataset.channels}"
    facts = [image, len(dataset.classes), _splits(dataset)] if ready else []
    owner = f"{dataset.owner} (shared)" if dataset.shared else dataset.owner
    return [dataset.id, dataset.name, owner, dataset.status, *facts]


def _splits(dataset: Dataset) -> str:
    return ", ".join(f"{count:,} {split}" for split, count in dataset.splits.items())


def _size(dataset: Dataset) -> str:
    kind = "grey" if dataset.channels == 1 else "colour"
    size = f"{dataset.width} x {dataset.height} {kind}"
    if not dataset.resized:
        return size
    return (
        f"{size}; {counted(dataset.resized, 'image')} resized, from a median of "
        f"{dataset.original_width} x {dataset.original_height} (--size changes this)"
    )


def _describe(progress: UploadProgress) -> str:
    if progress.stage == "sending" and progress.total:
        return f"sending {progress.done / 1e6:,.1f} of {progress.total / 1e6:,.1f} MB"
    if progress.total:
        return f"{progress.stage} {progress.done:,} of {progress.total:,}"
    return f"{progress.stage} {progress.done:,}" if progress.done else progress.stage


def upload_path(client: Client, request: Json, *, quietly: bool) -> None:
    """If the request's dataset is a path, uploads it and names the new dataset instead."""
    if client.is_path(request.get("dataset")):
        with aside(quietly):
            size, parent = request.pop("size", None), request.get("parent")
            dataset = send(client, [request["dataset"]], size=size, like=parent)
            print_dataset(dataset, SHOWN)
        request["dataset"] = dataset.id

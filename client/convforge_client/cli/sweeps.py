"""The commands about sweeps, and how one looks in a terminal."""

import json
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import click

from convforge_client.cli import datasets, options
from convforge_client.cli.spec import build_sweep
from convforge_client.cli.terminal import (
    answer,
    counted,
    detach_from,
    duration,
    plain,
    print_json,
    print_table,
    say,
)
from convforge_client.cli.views import STATUS_STYLES
from convforge_client.records import SettingRow, SweepProgress
from convforge_client.sweep import Sweep


@click.command()
@options.training
@click.option(
    "--grid",
    metavar="FIELD=A,B",
    multiple=True,
    help="A job's field and the values to try, such as learning_rate=0.001,0.003. Repeatable.",
)
@click.option("--seeds", metavar="N|A,B", help="A count, or a list. Default: 1.")
@options.device_type
@options.csv_file
@options.detach
@options.as_json
@options.local
def sweep(csv: Path | None, detach: bool, as_json: bool, local: bool, **fields: Any) -> None:
    """Train on DATASET with each setting of a grid and each seed, and compare them."""
    options.check_detach(detach, local)
    if csv and detach:
        raise click.UsageError("Save the table later, with: convforge show SWEEP --csv FILE")
    request = build_sweep(**fields)
    with options.connect(local, workers=True) as client:
        datasets.upload_path(client, request, quietly=as_json or detach)
        started = client.sweep(**request)
        if detach:
            answer(as_json, started.json, started.id)
        else:
            watch(started, as_json, local, csv)


@click.command()
@click.option("--limit", type=click.IntRange(1, 10**6), default=20, show_default=True)
@options.as_json
@options.local
def sweeps(limit: int, as_json: bool, local: bool) -> None:
    """List sweeps, newest first."""
    with options.connect(local) as client:
        found = list(client.sweeps(limit))
    if as_json:
        print_json([each.json for each in found])
    elif found:
        headings = ["id", "status", ">ended", ">runs", ">failed", "dataset", "grid", "name"]
        print_table(headings, map(_listed, found))
    else:
        say("No sweeps yet. Try: convforge sweep digits --grid epochs=2,5 --seeds 5")


def watch(sweep: Sweep, as_json: bool, local: bool, csv: Path | None = None) -> None:
    try:
        if as_json:
            for _ in sweep.updates():
                pass
        else:
            _follow(sweep)
    except KeyboardInterrupt:
        sys.exit(detach_from("Sweep", sweep.id, local))
    if as_json:
        print_json(sweep.json)
    else:
        _print_summary(sweep)
    if csv:
        sweep.save_csv(csv)
    sweep.wait()  # raises unless it succeeded
    if not as_json:
        say(f"See its runs: convforge jobs --sweep {sweep.id}{' --local' * local}", "dim")


def print_sweep(sweep: Sweep) -> None:
    _print_heading(sweep)
    say(f"{sweep.status}: {_describe(sweep.progress)}", STATUS_STYLES.get(sweep.status, ""))
    if sweep.progress.waiting:
        say(sweep.progress.waiting, "dim")
    _print_summary(sweep)


def _follow(sweep: Sweep) -> None:
    from convforge_client.cli.bar import progress_bar  # other commands start sooner without it

    _print_heading(sweep)
    said = None
    with progress_bar() as update:
        for progress in sweep.updates():
            if progress.waiting and progress.waiting != said:
                say(f"Queued. {(said := progress.waiting)}", "dim")
            update(_describe(progress), progress.ended, progress.runs)


def _print_heading(sweep: Sweep) -> None:
    settings, seeds = counted(len(sweep.rows), "setting"), counted(sweep.rows[0].runs, "seed")
    name = f" ({sweep.name})" if sweep.name else ""
    say(f"Sweep {sweep.id}{name}: {settings} x {seeds} on {sweep.dataset_name}", "bold")


def _describe(progress: SweepProgress) -> str:
    parts = [f"{progress.succeeded:,} of {counted(progress.runs, 'run')} succeeded"]
    for status in ("failed", "cancelled", "paused"):
        if count := getattr(progress, status):
            parts.append(f"{count:,} {status}")
    if progress.seconds_left:
        parts.append(f"{duration(progress.seconds_left)} left")
    return ", ".join(parts)


def _print_summary(sweep: Sweep) -> None:
    rows = sorted(sweep.rows, key=lambda row: row.rank or len(sweep.rows) + 1)
    balanced = sweep.metric == "balanced_accuracy"
    columns: dict[str, Sequence[object]] = {
        ">rank": [row.rank for row in rows],
        **{_heading(path): [_value(r.values[path]) for r in rows] for path in sweep.spec["grid"]},
        ">runs": [row.succeeded for row in rows],
        ">failed": [plain(row.failed, "red") if row.failed else None for row in rows],
        ">accuracy": [_percent(row.accuracy) for row in rows],
        ">balanced": [_percent(row.balanced_accuracy) if balanced else None for row in rows],
        ">95% interval": [_range(r.balanced_interval if balanced else r.interval) for r in rows],
        ">time": [row.train_seconds and duration(row.train_seconds) for row in rows],
    }
    shown = {name: cells for name, cells in columns.items() if any(c is not None for c in cells)}
    print_table(list(shown), zip(*shown.values(), strict=True))
    if sweep.split:
        say(f"Means over the runs that succeeded, on {sweep.split} images.", "dim")
    failed = [row for row in rows if row.error]
    for row in failed[:3] if sweep.status != "failed" else ():
        say(_failure(row), "yellow")
    if sweep.verdict:
        say(sweep.verdict.message, "green" if sweep.verdict.clear else "yellow")


def _heading(path: str) -> str:
    return path if path == "optimizer.name" else path.removeprefix("optimizer.")


def _failure(row: SettingRow) -> str:
    assert row.error
    setting = ", ".join(f"{path}={_value(value)}" for path, value in row.values.items())
    where = f" with {setting}" if setting else ""
    return f"{counted(row.failed, 'run')} failed{where}: {row.error.message}"


def _listed(sweep: Sweep) -> list[object]:
    progress, status = sweep.progress, plain(sweep.status, STATUS_STYLES.get(sweep.status, ""))
    counts = [f"{count:,}" for count in (progress.ended, progress.runs, progress.failed)]
    grid = ", ".join(sweep.spec["grid"])
    return [sweep.id, status, *counts, sweep.dataset_name, grid, sweep.name]


def _value(value: object) -> str:
    return value if isinstance(value, str) else json.dumps(value)


def _percent(share: float | None) -> str | None:
    return None if share is None else f"{share:.2%}"


def _range(interval: Sequence[float] | None) -> str | None:
    return f"{interval[0]:.2%} to {interval[1]:.2%}" if interval else None

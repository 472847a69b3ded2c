"""A sweep's runs as CSV, for a spreadsheet or a data frame."""

import csv
import io
from collections.abc import Sequence

from convforge_server.store.database import Row
from convforge_server.sweeps.grid import as_text, settings_of
from convforge_server.sweeps.records import SweepSpec

FORMULA_STARTS = ("=", "+", "-", "@")
SCORES = ("accuracy", "balanced_accuracy", "split", "split_size")
FACTS = ("kept_epoch", "train_seconds", "device", "weights_sha256")


def runs_csv(spec: SweepSpec, runs: Sequence[Row]) -> bytes:
    """UTF-8 with a byte order mark, without which Excel misreads it."""
    name, text = {"name": spec.job.get("name", spec.name)}, io.StringIO()
    settings = [name | values for values in settings_of(spec)]
    writer = csv.writer(text)
    outcome = ["status", *SCORES, "test_accuracy", *FACTS, "error_code", "error"]
    writer.writerow(["job", "setting", *settings[0], "seed", *outcome])
    for run in runs:
        result, error = run.result or {}, run.error or {}
        cells = [
            *(run.id, run.setting, *settings[run.setting].values(), run.seed),
            *(run.status, *map(result.get, SCORES), (result.get("test") or {}).get("accuracy")),
            *(*map(result.get, FACTS), error.get("code"), error.get("message")),
        ]
        writer.writerow(map(_cell, cells))
    return text.getvalue().encode("utf-8-sig")


def _cell(value: object) -> object:
    """A spreadsheet shows text, and never runs it as a formula. Numbers stay numbers."""
    if value is None or type(value) in (int, float):
        return value
    text = as_text(value)
    return f"'{text}" if text.lstrip().startswith(FORMULA_STARTS) else text

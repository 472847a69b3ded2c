"""Spells out a sweep's request: its seeds, its settings, and the job that each setting is."""

import json
import math
import re
from itertools import product
from typing import Any

from convforge_engine.spec import MAX_SEED
from convforge_server.errors import InvalidError
from convforge_server.sweeps.records import MAX_RUNS, MAX_SETTINGS, SweepSpec, Values

MAX_DEPTH = 5  # the grid, a field, one of its values, a block, a block's field
MAX_VALUE_CHARACTERS = 8000  # as JSON, in one setting; the largest model takes about 5,000


def spelled_out(request: SweepSpec) -> tuple[SweepSpec, list[int]]:
    """The request with its seeds listed, and those seeds. Refuses a grid that is too large."""
    grid, seeds = request.grid, request.seeds
    _check_storable("job", request.job)
    _check_storable("grid", grid)
    if not isinstance(seeds, list):
        first = request.job.get("seed", 1)
        if type(first) is not int or not 0 <= first <= MAX_SEED + 1 - seeds:
            raise _invalid("job.seed", f"Give a whole number from 0 to {MAX_SEED + 1 - seeds}.")
        seeds = list(range(first, first + seeds))
    if len(set(seeds)) < len(seeds):
        raise _invalid("seeds", "A seed is listed twice, and would count twice.")
    if "seed" in grid:
        raise _invalid("grid.seed", "A seed is luck, not a setting. List these as `seeds`.")
    for path, values in grid.items():
        if not values:
            raise _invalid(f"grid.{path}", "Give at least one value.")
    count = math.prod(map(len, grid.values()))
    if count > MAX_SETTINGS:
        raise _invalid("grid", f"It has {count:,} settings; the limit is {MAX_SETTINGS:,}.")
    if (runs := count * len(seeds)) > MAX_RUNS:
        raise _invalid("seeds", f"This makes {runs:,} runs; the limit is {MAX_RUNS:,}.")
    for path, values in grid.items():
        if any(values.index(value) < place for place, value in enumerate(values)):
            raise _invalid(f"grid.{path}", "A value is listed twice.")
    # The summary and the table repeat each value, even a part of it that another field replaces.
    if sum(max(map(len, map(as_text, values))) for values in grid.values()) > MAX_VALUE_CHARACTERS:
        raise _invalid("grid", f"A setting may have {MAX_VALUE_CHARACTERS:,} characters at most.")
    return request.model_copy(update={"seeds": seeds}), seeds


def settings_of(spec: SweepSpec) -> list[Values]:
    """The grid's last field changes fastest. An empty grid has one setting."""
    return [dict(zip(spec.grid, each, strict=True)) for each in product(*spec.grid.values())]


def job_with(job: dict[str, Any], values: Values) -> dict[str, Any]:
    """A whole field is set before its parts, so `optimizer` and `optimizer.momentum` combine."""
    for path in sorted(values, key=len):
        job = _with(job, path.split("."), values[path], path)
    return job


def in_words(values: Values) -> str:
    words = ", ".join(f"{path}={as_text(value)}" for path, value in values.items())
    return f"({words})" if len(values) > 1 else words


def as_text(value: object) -> str:
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)


def _check_storable(field: str, value: object, depth: int = 0) -> None:
    """A part that the grid replaces is in no job, so no other check sees it."""
    if depth > MAX_DEPTH:
        raise _invalid(field, "It is nested deeper than any part of a job.")
    if isinstance(value, float) and not math.isfinite(value):
        raise _invalid(field, "Give a finite number.")
    if isinstance(value, str) and re.search("[\ud800-\udfff]", value):
        raise _invalid(field, "It holds text that is not valid Unicode.")
    if isinstance(value, dict):
        for name, part in value.items():
            _check_storable(field, name)
            _check_storable(field if depth else f"{field}.{name}", part, depth + 1)
    for part in value if isinstance(value, list) else ():
        _check_storable(field, part, depth + 1)


def _with(whole: Any, steps: list[str], value: object, path: str) -> Any:
    """A copy. It shares with `whole` the parts that it does not change."""
    if not steps:
        return value
    step, *rest = steps
    if isinstance(whole, list) and step in map(str, range(len(whole))):
        index = int(step)
        return [*whole[:index], _with(whole[index], rest, value, path), *whole[index + 1 :]]
    if isinstance(whole, dict) and not step.isdigit() and len(rest) < MAX_DEPTH:
        return whole | {step: _with(whole.get(step, {}), rest, value, path)}
    advice = " To vary a block, give `model` as a list of blocks; they count from 0."
    raise _invalid(f"grid.{path}", "The job has no such part." + advice * path.startswith("model"))


def _invalid(field: str, message: str) -> InvalidError:
    return InvalidError("invalid_request", message, field)

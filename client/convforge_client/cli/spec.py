"""Builds a job's or a sweep's request from a spec file and the options that override it."""

import json
import re
import tomllib
from collections.abc import Iterator, Sequence
from contextlib import suppress
from itertools import starmap
from pathlib import Path

from click import UsageError

from convforge_client.cli.options import VIEWS
from convforge_client.errors import ConvforgeError
from convforge_client.records import Json

OPTIMIZER_FIELDS = {"optimizer": "name", "learning_rate": "learning_rate"}  # by option
NO_DATASET = "Name a dataset: a folder of images, or one of `convforge datasets`."


def build_request(spec: Path | None, **options: object) -> Json:
    """Options left at None change nothing."""
    request = _overridden(_read(spec) if spec else {}, options)
    if "job" in request or "grid" in request:
        raise ConvforgeError(f"{spec} describes a sweep. Run it with: convforge sweep --spec FILE")
    if "dataset" not in request:
        raise UsageError(NO_DATASET)
    return request


def build_sweep(
    spec: Path | None, grid: Sequence[str], seeds: str | None, **options: object
) -> Json:
    """The arguments of `Client.sweep`. The file holds a job, or a sweep with its `job` inside."""
    request = _read(spec) if spec else {}
    if isinstance(request.get("job"), dict):
        request = request.pop("job") | request
    request = _overridden(request, options)
    if not isinstance(in_file := request.get("grid", {}), dict):
        raise ConvforgeError(f"In {spec}, `grid` must give a list of values for each field.")
    axes = dict(map(_axis, grid))
    if len(axes) < len(grid):
        raise UsageError("A field is given to --grid twice. List its values together: A,B,C")
    request["grid"] = dict(starmap(_in_full, _flattened(in_file))) | axes
    if seeds is not None:
        request["seeds"] = _values(seeds) if "," in seeds else _value(seeds)
    if "dataset" not in request and "dataset" not in request["grid"]:
        raise UsageError(NO_DATASET)
    return request


def _overridden(request: Json, options: Json) -> Json:
    """The file too may spell the optimizer's fields as their options are."""
    short = [name for name in OPTIMIZER_FIELDS if not isinstance(request.get(name, {}), dict)]
    in_file = [(name, request.pop(name)) for name in short]
    for name, value in [*in_file, *options.items()]:
        if value is None:
            continue
        if name in OPTIMIZER_FIELDS:
            request.setdefault("optimizer", {})[OPTIMIZER_FIELDS[name]] = value
        else:
            request[name] = value
    return request


def _flattened(grid: Json, prefix: str = "") -> Iterator[tuple[str, object]]:
    """TOML reads `optimizer.learning_rate = [...]` as a table within a table."""
    for name, values in grid.items():
        if isinstance(values, dict):
            yield from _flattened(values, f"{prefix}{name}.")
        else:
            yield f"{prefix}{name}", values


def _axis(text: str) -> tuple[str, object]:
    field, equals, values = text.partition("=")
    if not equals:
        raise UsageError(f"--grid takes a field and its values, as in epochs=2,5; not {text}")
    field = field.strip().replace("-", "_")
    if field != "name" and re.search(r"\d,0\d+(,|$)", values):
        raise UsageError(f"In --grid {text}, commas part the values. Write decimals as 0.01.")
    return _in_full(field, _values(values))


def _in_full(field: str, values: object) -> tuple[str, object]:
    """A field and its values may be spelt as its option is."""
    if not isinstance(values, list) or any(isinstance(value, dict) for value in values):
        return field, values
    if field == "test_augment":
        return field, [VIEWS.get(str(value), value) for value in values]
    return f"optimizer.{OPTIMIZER_FIELDS[field]}" if field in OPTIMIZER_FIELDS else field, values


def _values(text: str) -> list[object]:
    """JSON's, which may hold commas of their own, or else words."""
    if isinstance(whole := _value(f"[{text}]"), list):
        return whole
    return [_value(part.strip()) for part in text.split(",") if part.strip()]


def _value(text: str) -> object:
    for read in (json.loads, float):  # `float` takes .5 too
        with suppress(ValueError, RecursionError):
            return read(text)
    return {"true": True, "false": False}.get(text.lower(), text)


def _read(path: Path) -> Json:
    is_json = path.suffix.lower() == ".json"
    try:
        spec = (
            json.loads(path.read_bytes()) if is_json else tomllib.loads(path.read_text("utf-8-sig"))
        )
    except UnicodeDecodeError as error:
        raise ConvforgeError(f"{path} is not UTF-8 text. Save it as UTF-8.") from error
    except (ValueError, RecursionError) as error:
        language = "JSON" if is_json else "TOML (a JSON file's name must end in .json)"
        raise ConvforgeError(f"{path} is not valid {language}: {error}.") from error
    if not isinstance(spec, dict):
        raise ConvforgeError(f"{path} must hold one object, with a job's fields.")
    return spec

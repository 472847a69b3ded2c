"""Builds a job's request from a spec file and the options that override it."""

import json
import tomllib
from pathlib import Path

from convforge_client.errors import ConvforgeError
from convforge_client.records import Json


def build_request(spec: Path | None, learning_rate: float | None, **options: object) -> Json:
    """Options left at None change nothing."""
    request = _read(spec) if spec else {}
    request |= {name: value for name, value in options.items() if value is not None}
    # An optimizer that is not a table is left for the server to refuse by name.
    if learning_rate is not None and isinstance(request.setdefault("optimizer", {}), dict):
        request["optimizer"]["learning_rate"] = learning_rate
    if "dataset" not in request:
        raise ConvforgeError("Name a dataset: a folder of images, or one of `convforge datasets`.")
    return request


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

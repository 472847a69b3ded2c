"""The `convforge-server` command. It loads without the server extra, to say what is missing."""

import sys
from enum import StrEnum
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from convforge_server.errors import StartupError

if TYPE_CHECKING:
    from convforge_engine.devices import DeviceType

app = typer.Typer(
    help="Run the convforge training server.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)

Host = Annotated[str, typer.Option(help="A loopback address to listen on.")]
Port = Annotated[int, typer.Option(min=0, max=65535, help="0 picks a free port.")]
DataDir = Annotated[
    Path | None,
    typer.Option(help="Holds the database and files. Default: CONVFORGE_DATA_DIR, or the user's."),
]
Attached = Annotated[bool, typer.Option("--attached", help="Stop when standard input closes.")]


class WorkerType(StrEnum):
    GPU = "gpu"
    CPU = "cpu"


@app.command()
def run(
    host: Host = "127.0.0.1",
    port: Port = 8000,
    data_dir: DataDir = None,
    attached: Attached = False,
) -> None:
    """Run the API, a worker for each usable GPU, and a CPU worker."""
    _serve(data_dir, (host, port), ["cpu", "gpu"], attached)


@app.command()
def api(
    host: Host = "127.0.0.1",
    port: Port = 8000,
    data_dir: DataDir = None,
    attached: Attached = False,
) -> None:
    """Run the API alone."""
    _serve(data_dir, (host, port), [], attached)


@app.command()
def worker(
    worker_type: Annotated[WorkerType, typer.Option("--type", help="The jobs to take.")],
    data_dir: DataDir = None,
    attached: Attached = False,
) -> None:
    """Run workers alone: one for each usable GPU, or one for the CPU."""
    _serve(data_dir, None, [worker_type.value], attached)


def _serve(
    data_dir: Path | None,
    address: tuple[str, int] | None,
    worker_types: "list[DeviceType]",
    attached: bool,
) -> None:
    from convforge_server.serve import serve
    from convforge_server.settings import read_settings

    serve(read_settings(data_dir), address, worker_types, attached=attached)


def main() -> None:
    try:
        app(prog_name="convforge-server")
    except ModuleNotFoundError as error:
        sys.exit(
            f"The server needs {error.name}, which is not installed. In convforge's source "
            'folder, run: pip install ".[server]" (the server runs on Linux and macOS).'
        )
    except StartupError as error:
        sys.exit(str(error))

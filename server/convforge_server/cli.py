"""The `convforge-server` command. It loads without the server extra, to say what is missing."""

import sys
from pathlib import Path
from typing import TYPE_CHECKING

import click

from convforge_server import VERSION
from convforge_server.errors import StartupError

if TYPE_CHECKING:
    from convforge_server.records import WorkerType

host_option = click.option(
    "--host", default="127.0.0.1", show_default=True, help="A loopback address to listen on."
)
port_option = click.option(
    "--port", type=click.IntRange(0, 65535), default=8000, show_default=True, help="0: any free."
)
data_dir_option = click.option(
    "--data-dir",
    type=click.Path(path_type=Path),
    help="Holds the database and files. Default: CONVFORGE_DATA_DIR, or the user's data folder.",
)
attached_option = click.option("--attached", is_flag=True, help="Stop when standard input closes.")


@click.group(context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(VERSION)
def app() -> None:
    """Run the convforge training server."""


@app.command()
@host_option
@port_option
@data_dir_option
@attached_option
def run(host: str, port: int, data_dir: Path | None, attached: bool) -> None:
    """Run the API, a worker for each usable GPU, a CPU worker, and one that decodes uploads."""
    _serve(data_dir, (host, port), ["cpu", "gpu", "dataset"], attached)


@app.command()
@host_option
@port_option
@data_dir_option
@attached_option
def api(host: str, port: int, data_dir: Path | None, attached: bool) -> None:
    """Run the API alone."""
    _serve(data_dir, (host, port), [], attached)


@app.command()
@click.option("--type", "worker_type", type=click.Choice(["gpu", "cpu", "dataset"]), required=True)
@data_dir_option
@attached_option
def worker(worker_type: "WorkerType", data_dir: Path | None, attached: bool) -> None:
    """Run workers alone: one for each usable GPU, or one for the CPU. A worker that decodes
    uploads runs beside either, or by itself."""
    beside: list[WorkerType] = [] if worker_type == "dataset" else ["dataset"]
    _serve(data_dir, None, [worker_type, *beside], attached)


def _serve(
    data_dir: Path | None,
    address: tuple[str, int] | None,
    worker_types: "list[WorkerType]",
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

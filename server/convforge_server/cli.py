"""The `convforge-server` command. It loads without the server extra, to say what is missing."""

import re
import sys
import time
from pathlib import Path
from typing import TYPE_CHECKING

import click

from convforge_server import VERSION
from convforge_server.errors import RefusalError, StartupError

if TYPE_CHECKING:
    from convforge_server.records import WorkerType
    from convforge_server.store.tokens import Tokens

host_option = click.option(
    "--host",
    default="127.0.0.1",
    show_default=True,
    help="Any but a loopback address needs tokens.",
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


@app.group()
def token() -> None:
    """Make, list and revoke tokens. A running server follows at once."""


def _name(_: click.Context, __: click.Parameter, name: str | None) -> str | None:
    if name is not None and not re.fullmatch(r"\w[\w.@+-]{0,63}", name):
        raise click.BadParameter("Use up to 64 letters, digits and . @ + - _")
    return name


@token.command()
@click.argument("name", callback=_name)
@click.option("--user", callback=_name, help="Whose jobs and uploads it reaches. Default: NAME.")
@click.option("--admin", is_flag=True, help="Also reach everyone else's, and share datasets.")
@data_dir_option
def create(name: str, user: str | None, admin: bool, data_dir: Path | None) -> None:
    """Print a new token. It cannot be shown again."""
    from convforge_server.records import Caller

    tokens, holder = _tokens(data_dir), Caller(user or name, admin)
    click.echo(tokens.create(name, holder))
    click.echo(f"That token is {holder.user}'s, for servers on {tokens.place}.", err=True)


@token.command("list")
@click.option("--json", "as_json", is_flag=True, help="Print JSON, and nothing else.")
@data_dir_option
def list_tokens(as_json: bool, data_dir: Path | None) -> None:
    """List the tokens' names and users."""
    from convforge_client.cli.terminal import print_json, print_table

    found = [
        {
            "name": each.name,
            "user": each.owner,
            "role": "admin" if each.admin else "user",
            "created": time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime(each.created_at)),
        }
        for each in _tokens(data_dir).all()
    ]
    if as_json:
        print_json(found)
    elif found:
        print_table(list(found[0]), [list(each.values()) for each in found])
    else:
        click.echo("No tokens yet. Make one: convforge-server token create NAME")


@token.command()
@click.argument("name", callback=_name)
@data_dir_option
def revoke(name: str, data_dir: Path | None) -> None:
    """End a token. Its user's jobs and uploads stay."""
    _tokens(data_dir).revoke(name)
    click.echo(f"Revoked token {name}.")


def _tokens(data_dir: Path | None) -> "Tokens":
    from convforge_server.services import Services
    from convforge_server.settings import read_settings
    from convforge_server.store.tokens import Tokens

    services = Services(read_settings(data_dir))
    services.prepare()
    return Tokens(services.database)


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
    except (StartupError, RefusalError) as error:
        sys.exit(str(error))

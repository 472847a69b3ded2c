"""Runs a server for as long as one command or `with` block needs it."""

import os
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from convforge_client.errors import ConvforgeError


@contextmanager
def local_server(data_dir: str | Path | None = None, *, workers: bool = True) -> Iterator[str]:
    """Yields the URL of a new server on the data folder. It stops even if this process is killed.

    Jobs that have not finished by then stay queued for the next server on that folder.
    """
    command = [sys.executable, "-P", "-m", "convforge_server", "run" if workers else "api"]
    command += ["--port=0", "--attached"] + ([f"--data-dir={data_dir}"] if data_dir else [])
    with (
        tempfile.TemporaryFile("w+", errors="replace") as log,
        subprocess.Popen(
            command,
            env=os.environ | {"CONVFORGE_REQUIRE_TOKENS": "false"},
            stdin=subprocess.PIPE,  # closing it stops the server
            stdout=subprocess.PIPE,
            stderr=log,
            text=True,
            start_new_session=True,  # Ctrl-C is for this process alone
        ) as server,
    ):
        assert server.stdout is not None
        if not (announcement := server.stdout.readline()):
            server.wait()
            log.seek(0)
            reason = log.read().strip().rpartition("\n")[2]
            raise ConvforgeError(f"The local server did not start. {reason}")
        yield announcement.split()[-1]

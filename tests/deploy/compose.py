"""Reads the deployment's files: a stack through Docker Compose, and an image's settings."""

import json
import os
import shutil
import subprocess
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]


def installed(program, folders=None):
    path = os.pathsep.join(filter(None, [os.environ["PATH"], folders]))
    return shutil.which(program, path=path) or pytest.skip(f"{program} is not installed")


def compose_command():
    plugin = ["docker", "compose"]
    if shutil.which("docker") and not subprocess.run(plugin, capture_output=True).returncode:
        return plugin
    return [installed("docker-compose")]


class Checkout:
    """A copy of the compose files, with these variables in docker/.env."""

    def __init__(self, folder, **variables):
        self._folder = folder
        shutil.copy(ROOT / "compose.yaml", folder)
        shutil.copytree(ROOT / "docker", folder / "docker", ignore=shutil.ignore_patterns(".env"))
        if variables:
            lines = [f"{name}='{value}'\n" for name, value in variables.items()]
            (folder / "docker/.env").write_text("".join(lines))

    def config(self, arguments):
        return subprocess.run(
            [*compose_command(), *arguments.split(), "config", "--format=json"],
            cwd=self._folder,
            env={name: os.environ.get(name, "") for name in ("HOME", "PATH")},
            capture_output=True,
            text=True,
        )

    def services(self, arguments=""):
        done = self.config(arguments)
        assert (done.returncode, done.stderr) == (0, "")
        return json.loads(done.stdout.replace("$$", "$"))["services"]


def image(target):
    """The Dockerfile's instructions for a target, the last of each kind, with ENV as a dict."""
    stages = {}
    for line in (ROOT / "Dockerfile").read_text().replace("\\\n", "").splitlines():
        instruction, _, rest = line.partition(" ")
        if instruction == "FROM":
            parent, _, name = rest.split()
            stage = stages[name] = dict(stages.get(parent, {"ENV": {}}))
        elif instruction == "ENV":
            stage["ENV"] = stage["ENV"] | dict([rest.split("=")])
        elif instruction in ("CMD", "ENTRYPOINT", "HEALTHCHECK"):
            stage[instruction] = json.loads(rest[rest.index("[") :])
        elif instruction.isupper():
            stage[instruction] = rest
    return stages[target]

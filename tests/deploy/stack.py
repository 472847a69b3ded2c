"""Runs a compose stack without a container engine.

Each replica is a process with the service's command, environment, user and health check. It has
its own network namespace, on a bridge that leads nowhere else, and its own process ids. It can
write only to its volumes and its own /tmp, and sees no other replica's. This machine's programs
stand in for the images.
"""

import os
import re
import secrets
import signal
import subprocess
import sys
from contextlib import ExitStack, suppress
from graphlib import TopologicalSorter
from pathlib import Path

import psutil
import pytest

from tests.deploy.compose import ROOT, image, installed
from tests.live_server import until

NOBODY = 65534
LOW_PORTS = ["--inh-caps=+net_bind_service", "--ambient-caps=+net_bind_service"]
SYSTEM_FOLDERS = ["/bin", "/etc", "/lib", "/lib64", "/sbin", "/sys", "/usr"]
PYTHON_FOLDERS = [sys.prefix, sys.base_prefix, ROOT / "client", ROOT / "engine", ROOT / "server"]

# What the postgres image does before its command.
POSTGRES_ENTRYPOINT = """
    export PGDATA=/var/lib/postgresql/data/cluster
    printf %s "$POSTGRES_PASSWORD" > /tmp/password
    initdb --no-sync -U "$POSTGRES_USER" --pwfile /tmp/password -E UTF8
    echo "CREATE DATABASE $POSTGRES_USER" | postgres --single postgres
    echo "host all all all scram-sha-256" >> $PGDATA/pg_hba.conf
    exec "$@" -h '*' -k /tmp
"""


def ip(arguments):
    subprocess.run([installed("ip"), *arguments.split()], check=True)


class Stack(ExitStack):
    """Starts the services in order, and has a further host, `user`, to run the client on."""

    def __init__(self, folder, services):
        super().__init__()
        self.folder, self._services = folder, services
        self._name = f"convforge-{secrets.token_hex(4)}"
        self._hosts = folder / "hosts"
        self._count = 0
        self.replicas = {name: [] for name in services}

    def up(self):
        if sys.platform != "linux" or os.geteuid():
            pytest.skip("network namespaces need Linux and root")
        self._hosts.write_text("127.0.0.1 localhost\n")
        self._add_namespace(self._name)
        ip(f"-n {self._name} link add name hub up type bridge")
        data = {"type": "volume", "target": "/data"}
        client = {"build": {"target": "cpu"}, "command": None, "volumes": [data]}
        self.user = self._add_host("user", client)
        needs = {name: service.get("depends_on", ()) for name, service in self._services.items()}
        order = TopologicalSorter(needs)
        order.prepare()
        while names := order.get_ready():
            started = [
                self._add_replica(name)
                for name in names
                for _ in range(self._services[name].get("scale", 1))
            ]
            for replica in started:
                until(replica.healthy)
            order.done(*names)

    def _add_replica(self, name):
        replica = self._add_host(name, self._services[name])
        self.replicas[name].append(replica)
        replica.start()
        self.callback(replica.kill)
        return replica

    def _add_namespace(self, name):
        ip(f"netns add {name}")
        self.callback(ip, f"netns delete {name}")

    def _add_host(self, name, service):
        self._count += 1
        namespace, address = f"{self._name}-{self._count}", f"10.77.0.{self._count}"
        self._add_namespace(namespace)
        link = f"link{self._count}"
        ip(f"-n {self._name} link add {link} up master hub type veth peer eth0 netns {namespace}")
        ip(f"-n {namespace} address add {address}/24 dev eth0")
        ip(f"-n {namespace} link set eth0 up")
        ip(f"-n {namespace} link set lo up")
        names = [name, *re.findall("https://(.*)", service.get("environment", {}).get("SITE", ""))]
        with self._hosts.open("a") as hosts:
            print(address, *names, file=hosts)
        return Replica(self.folder / f"{name}-{self._count}", namespace, self._hosts, service)


class Replica:
    def __init__(self, folder, namespace, hosts, service):
        self.folder = folder
        settings = image(service["build"]["target"]) if "build" in service else _stand_in(service)
        self._command = settings.get("ENTRYPOINT", []) + (service["command"] or settings["CMD"])
        kind, *check = service.get("healthcheck", {}).get("test") or ["", *settings["HEALTHCHECK"]]
        self._check = ["sh", "-c", *check] if kind == "CMD-SHELL" else check
        programs = settings.get("programs", Path(sys.executable).parent)
        self.environment = (
            {"HOME": "/data", "AWS_EC2_METADATA_DISABLED": "true"}
            | settings.get("ENV", {})
            | service.get("environment", {})
            | {"PATH": f"{programs}:/usr/bin:/bin"}
        )
        user = int(settings.get("USER", NOBODY))
        mounts = ["--bind", self._volume("/tmp", user), "/tmp"]
        for shown in [*SYSTEM_FOLDERS, *PYTHON_FOLDERS, programs]:
            mounts += ["--dir", Path(shown).parent, "--ro-bind-try", shown, shown]
        mounts += ["--ro-bind", hosts, "/etc/hosts", "--ro-bind", os.devnull, "/etc/resolv.conf"]
        for volume in service["volumes"]:
            target = Path(volume["target"])
            if volume["type"] == "bind":
                mounts += ["--tmpfs", target.parent, "--ro-bind", volume["source"], target]
            else:
                mounts += ["--dir", target, "--bind", self._volume(volume["target"], user), target]
        self._prefix = [
            *(installed("ip"), "netns", "exec", namespace, installed("bwrap"), *mounts),
            *("--unshare-pid", "--die-with-parent", "--proc", "/proc", "--dev", "/dev"),
            *("--perms", "1777", "--tmpfs", "/dev/shm", "--chdir", settings.get("WORKDIR", "/tmp")),
            *("setpriv", f"--reuid={user}", f"--regid={user}", "--clear-groups", "--no-new-privs"),
            *settings.get("privileges", []),
        ]

    def _volume(self, target, user):
        volume = self.folder / target.lstrip("/")
        volume.mkdir(parents=True)
        os.chown(volume, user, user)
        return volume

    def start(self):
        with (self.folder / "log").open("w") as log:
            self._process = subprocess.Popen(
                self._prefix + self._command, env=self.environment, stdout=log, stderr=log
            )

    def log(self):
        return (self.folder / "log").read_text()

    def run(self, *command):
        """As `docker compose exec` does."""
        command = [*self._prefix, *command]
        return subprocess.run(command, env=self.environment, capture_output=True, text=True)

    def healthy(self):
        with suppress(subprocess.TimeoutExpired):
            self._process.wait(0.3)  # the checks are not free
        assert self._process.poll() is None, self.log()
        return self.run(*self._check).returncode == 0

    def stop(self):
        """As `docker compose stop` does. Returns the exit code."""
        [init] = psutil.Process(self._process.pid).children()
        min(init.children(), key=psutil.Process.create_time).send_signal(signal.SIGTERM)
        return self._process.wait(30)

    def kill(self):
        self._process.kill()
        self._process.wait()


def _stand_in(service):
    """The settings of a public image, and the folder of this machine's build of its program."""
    debian = max(map(str, Path("/usr/lib/postgresql").glob("*/bin")), default=None)
    program, elsewhere, settings = {
        "caddy": ("caddy", None, {"ENV": {"XDG_DATA_HOME": "/data"}, "privileges": LOW_PORTS}),
        "chrislusf/seaweedfs": ("weed", "/opt/seaweedfs/bin", {"ENTRYPOINT": ["weed"]}),
        "postgres": ("initdb", debian, {"ENTRYPOINT": ["sh", "-ec", POSTGRES_ENTRYPOINT, "sh"]}),
    }[service["image"].partition(":")[0]]
    installed("wget")
    return settings | {"programs": Path(installed(program, elsewhere)).resolve().parent}

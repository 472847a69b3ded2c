"""A private PostgreSQL and a private S3 server (SeaweedFS), each on loopback, for tests."""

import itertools
import json
import os
import secrets
import shutil
import signal
import socket
import subprocess
import tempfile
from contextlib import ExitStack
from pathlib import Path

import httpx
import psycopg

from benchmarks.cluster import until

LOOPBACK = "127.0.0.1"


class NotInstalledError(Exception):
    pass


def free_ports(count):
    with ExitStack() as stack:
        held = [stack.enter_context(socket.create_server((LOOPBACK, 0))) for _ in range(count)]
        return [each.getsockname()[1] for each in held]


class _Program:
    """Runs for the length of a `with` block, in a folder that goes with it."""

    stop_signal = signal.SIGKILL

    def __init__(self):
        self.folder = Path(tempfile.mkdtemp(prefix="convforge-test-"))
        self.password = secrets.token_hex(16)
        self.process = None
        self._numbers = itertools.count()

    def __enter__(self):
        try:
            self.start()
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *_):
        self.stop()
        shutil.rmtree(self.folder)

    def stop(self):
        if self.process:
            self.process.send_signal(self.stop_signal)
            self.process.wait()
            self.process = None

    def restart(self):
        self.stop()
        self.start()

    def _launch(self, command, **options):
        log = self.folder / "log"
        with log.open("a") as output:
            self.process = subprocess.Popen(
                command, cwd=self.folder, stdout=output, stderr=output, **options
            )

        def ready():
            assert self.process.poll() is None, log.read_text()
            return self._answers()

        until(ready)


class Postgres(_Program):
    """`durable` keeps its waits for the disk, which a benchmark needs and a test does not."""

    stop_signal = signal.SIGINT  # ends every session, as a restart does

    def __init__(self, durable=False):
        debian = sorted(Path("/usr/lib/postgresql").glob("*/bin/initdb"), reverse=True)
        initdb = shutil.which("initdb") or next(iter(debian), None)
        if not initdb:
            raise NotInstalledError("PostgreSQL is not installed (apt install postgresql)")
        super().__init__()
        [self.port] = free_ports(1)
        self._programs = Path(initdb).resolve().parent
        self._fsync = "on" if durable else "off"
        self._user = {"user": "nobody"} if os.geteuid() == 0 else {}  # it refuses to run as root
        if self._user:
            shutil.chown(self.folder, "nobody")
        (self.folder / "password").write_text(self.password)
        options = "-D data -U convforge --pwfile password -A scram-sha-256 -E UTF8 --no-sync"
        subprocess.run(
            [initdb, *options.split(), "--locale=C"],
            cwd=self.folder,
            check=True,
            stdout=subprocess.DEVNULL,
            **self._user,
        )

    def start(self):
        options = ["-h", LOOPBACK, "-p", str(self.port), "-k", "", "-c", f"fsync={self._fsync}"]
        self._launch([self._programs / "postgres", "-D", "data", *options], **self._user)

    def new_database(self):
        """The URL of an empty database."""
        name = f"test{next(self._numbers)}"
        with psycopg.connect(self.url("postgres"), autocommit=True) as connection:
            connection.execute(f"CREATE DATABASE {name}")
        return self.url(name)

    def url(self, database):
        return f"postgresql://convforge:{self.password}@{LOOPBACK}:{self.port}/{database}"

    def _answers(self):
        try:
            psycopg.connect(self.url("postgres")).close()
        except psycopg.OperationalError:
            return False
        return True


class S3(_Program):
    """Writes may be held up during its first 15 s."""

    def __init__(self):
        self._weed = shutil.which("weed") or shutil.which("weed", path="/opt/seaweedfs/bin")
        if not self._weed:
            raise NotInstalledError("SeaweedFS is not installed (conda-forge's seaweedfs)")
        super().__init__()
        self._parts = ("master", "volume", "filer", "s3")
        names = [f"{part}.{kind}" for part in self._parts for kind in ("port", "port.grpc")]
        self._ports = dict(zip(names, free_ports(len(names)), strict=True))
        self.port = self._ports["s3.port"]
        self.url = f"http://{LOOPBACK}:{self.port}"
        keys = {"accessKey": "convforge", "secretKey": self.password}
        identity = {"name": "convforge", "credentials": [keys], "actions": ["Admin"]}
        (self.folder / "s3.json").write_text(json.dumps({"identities": [identity]}))

    def start(self):
        options = self._ports | {
            "ip": LOOPBACK,
            "ip.bind": LOOPBACK,
            "master.telemetry": "false",
            "master.peers": "none",  # no election to wait for
            "master.volumeSizeLimitMB": 1024,
            "dir": self.folder,
            "volume.max": 1000,
            "volume.minFreeSpace": "100MiB",
            "filer.localSocket": self.folder / "filer.sock",
            "s3": "true",
            "s3.config": self.folder / "s3.json",
            "s3.localSocket": self.folder / "s3.sock",
            "s3.port.iceberg": 0,
        }
        flags = [f"-{name}={value}" for name, value in options.items()]
        self._launch([self._weed, "server", *flags], env={"HOME": str(self.folder)})

    def stop(self):
        super().stop()
        for part in self._parts:  # it has no option to put these elsewhere
            port = self._ports[f"{part}.port.grpc"]
            Path(f"/tmp/seaweedfs-{part}-grpc-{port}.sock").unlink(missing_ok=True)

    def new_bucket(self):
        """The settings for a bucket not yet made. With them, no client looks elsewhere for keys."""
        return {
            "CONVFORGE_STORAGE_URL": f"s3://test{next(self._numbers)}/convforge",
            "AWS_ENDPOINT_URL": self.url,
            "AWS_ACCESS_KEY_ID": "convforge",
            "AWS_SECRET_ACCESS_KEY": self.password,
            "AWS_DEFAULT_REGION": "us-east-1",
            "AWS_EC2_METADATA_DISABLED": "true",
            "AWS_CONFIG_FILE": os.devnull,
            "AWS_SHARED_CREDENTIALS_FILE": os.devnull,
            "no_proxy": LOOPBACK,
        }

    def _answers(self):
        master = f"http://{LOOPBACK}:{self._ports['master.port']}"
        try:
            with httpx.Client(trust_env=False) as http:
                return http.get(self.url) and "Url" in http.get(f"{master}/dir/status").text
        except httpx.TransportError:
            return False

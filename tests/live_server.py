"""Runs the real server and the real CLI as processes, and waits for what they do."""

import socket
import subprocess
import sys

import httpx

from benchmarks import cluster
from benchmarks.cluster import Server, until
from convforge_client import Client, Epoch
from tests.photos import parts

QUICK = {"type": "cpu", "model": [{"type": "dense", "units": 16}], "epochs": 3, "batch_size": 128}
ENDLESS = QUICK | {"epochs": 10_000, "batch_size": 8}
CLI = [sys.executable, "-m", "convforge_client"]
NO_GPU = {"CUDA_VISIBLE_DEVICES": ""}


def environment(**settings):
    return cluster.environment(NO_GPU | settings)


def run(*command, **settings):
    env = environment(**settings)
    done = subprocess.run(list(map(str, command)), env=env, capture_output=True, text=True)
    assert "Traceback" not in done.stdout + done.stderr
    return done


def problem(response, status):
    assert response.status_code == status
    assert response.headers["content-type"] == "application/problem+json"
    assert response.json()["status"] == status
    return response.json()


def under_way(job):
    """Returns the job once it has finished an epoch."""
    next(event for event in job.events() if isinstance(event, Epoch))
    return job


def cpu_worker(data_dir, **settings):
    return Server("worker --type=cpu", data_dir, NO_GPU | settings)


class LiveServer(Server):
    def __init__(self, data_dir, command="run", port=0, token=None, **settings):
        super().__init__(command, data_dir, NO_GPU | settings, port=port)
        self.port = httpx.URL(self.url).port
        self.client = Client(self.url, token=token) if token else Client(self.url)
        headers = {"Authorization": f"Bearer {token}"} if token else {}
        self.http = httpx.Client(base_url=self.url, headers=headers, timeout=60, trust_env=False)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.client.close()
        self.http.close()
        self.stop()

    def uploaded(self, files, **fields):
        return self.decoded(self.http.post("/datasets", files=parts(files), data=fields))

    def decoded(self, response):
        """The dataset that an upload became, ready or failed."""
        route = response.headers["location"]
        until(lambda: self.http.get(route).json()["status"] != "processing")
        return self.http.get(route).json()

    def dataset_files(self):
        """Stored, waiting or half written."""
        folders = [self.data_dir / name for name in ("files/datasets", "files/uploads", "scratch")]
        return sorted(path for folder in folders for path in folder.glob("*"))

    def half_an_upload(self):
        """Returns its connection, once the server has begun to store it."""
        connection = socket.create_connection(("127.0.0.1", self.port))
        connection.sendall(
            b"POST /datasets HTTP/1.1\r\nHost: localhost\r\nContent-Length: 2500000\r\n"
            b"Content-Type: multipart/form-data; boundary=b\r\n\r\n--b\r\n"
            b'Content-Disposition: form-data; name="files"; filename="a"\r\n\r\n' + bytes(2_000_000)
        )
        until(self.dataset_files)
        return connection

    def ready_worker(self):
        def find():
            ready = (worker for worker in self.client.workers() if worker.status == "ready")
            return next(ready, None)

        return until(find)

import socket
import socketserver
import threading
from contextlib import contextmanager, suppress

import numpy as np
import pytest
import safetensors

from convforge_client import ApiError, Client, JobFailedError, UnreachableError, connection
from tests.live_server import ENDLESS, QUICK


@contextmanager
def serving(handle):
    """Yields the URL of a TCP server that passes each connection to `handle`."""

    class Handler(socketserver.BaseRequestHandler):
        def handle(self):
            with suppress(OSError):
                handle(self.request)

    with socketserver.ThreadingTCPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        try:
            yield f"http://127.0.0.1:{server.server_address[1]}"
        finally:
            server.shutdown()


def test_epochs_are_yielded_and_the_job_is_brought_up_to_date(client, tmp_path):
    job = client.train("digits", **QUICK | {"epochs": np.int64(2)})
    epochs = list(job.epochs())
    assert [epoch.epoch for epoch in epochs] == [1, 2]
    assert (job.status, job.history) == ("succeeded", epochs)
    assert job.wait().accuracy == epochs[-1].accuracy
    with safetensors.safe_open(job.export(tmp_path / "model"), "numpy") as model:
        assert model.get_tensor("classifier.bias").shape == (10,)


def test_a_stream_cut_in_the_middle_of_events_loses_and_repeats_none(server):
    cuts = []

    def cut_streams_short(downstream):
        request = downstream.recv(65536).replace(b"keep-alive", b"close")
        with socket.create_connection(("127.0.0.1", server.port)) as upstream:
            upstream.sendall(request)
            if b"/events" in request:
                cuts.append(request)
            with upstream.makefile("rb") as response:
                downstream.sendall(response.read(1000 if b"/events" in request else -1))

    job = server.client.train("digits", **QUICK | {"epochs": 12})
    with serving(cut_streams_short) as url, Client(url) as client:
        assert list(client.job(job.id).events()) == list(job.events())
    assert len(cuts) > 3


def test_following_gives_up_on_a_server_that_stays_away(server):
    job = server.client.train("digits", type="gpu")

    def relay_once(downstream):
        with socket.create_connection(("127.0.0.1", server.port)) as upstream:
            upstream.sendall(downstream.recv(65536).replace(b"keep-alive", b"close"))
            downstream.sendall(upstream.makefile("rb").read())

    with serving(relay_once) as url:
        stranded = Client(url).job(job.id)
    with pytest.raises(UnreachableError, match="convforge-server run"):
        list(stranded.events(reconnect_seconds=0))


def test_epochs_of_a_cancelled_job_end_in_an_error(client):
    job = client.train("digits", **ENDLESS)
    epochs = job.epochs()
    next(epochs)
    job.cancel()
    with pytest.raises(JobFailedError) as error:
        list(epochs)
    assert (error.value.job_id, error.value.code) == (job.id, "cancelled")


def test_a_refusal_names_its_fields(client):
    with pytest.raises(ApiError) as error:
        client.train("digits", epochs=0, sead=1)
    assert (error.value.status, error.value.code) == (422, "invalid_request")
    assert error.value.fields == ["epochs", "sead"]


def test_a_key_makes_a_retry_safe(client):
    first, second = (client.train("digits", type="gpu", idempotency_key="é") for _ in range(2))
    assert first.id == second.id


def test_lists_run_across_pages(client, monkeypatch):
    monkeypatch.setattr(connection, "PAGE_SIZE", 2)
    monkeypatch.setattr("convforge_client.client.PAGE_SIZE", 2)
    ids = [client.train("digits", type="gpu").id for _ in range(5)][::-1]
    assert [job.id for job in client.jobs()] == ids
    assert [job.id for job in client.jobs("queued", limit=3)] == ids[:3]
    assert len(client.datasets()) == 4


@pytest.mark.parametrize("job_id", ["", "..", "../health", "a?b#c"])
def test_an_id_cannot_reach_another_route(client, job_id):
    with pytest.raises(ApiError) as error:
        client.job(job_id)
    assert error.value.status == 404


@pytest.mark.parametrize("status", [b"200 OK", b"404 Not Found"])
def test_another_program_on_the_port_is_recognised(status):
    def answer(downstream):
        downstream.recv(65536)
        downstream.sendall(b"HTTP/1.1 " + status + b"\r\nContent-Length: 2\r\n\r\nhi")

    with serving(answer) as url, pytest.raises(UnreachableError, match="not a convforge server"):
        Client(url).workers()

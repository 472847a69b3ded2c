"""When tokens are needed, and how they are made."""

import json
import re
import socket
import subprocess
from contextlib import contextmanager

import httpx
import pytest

from benchmarks.cluster import SERVER
from convforge_client import ApiError, Client, ConvforgeError
from tests.live_server import CLI, environment, problem, run


@contextmanager
def on_every_address(data_dir):
    """Yields an API's URL, and the tokens that it showed as it started."""
    command = [*SERVER, "api", "--host=0.0.0.0", "--port=0", f"--data-dir={data_dir}", "--attached"]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
    with subprocess.Popen(command, env=environment(), text=True, **pipes) as server:
        shown = []
        while "listening" not in (line := next(server.stdout)):
            shown += re.findall(r"CONVFORGE_TOKEN=(\S+)", line)
        yield f"http://127.0.0.1:{line.split(':')[-1].strip()}", shown


def test_off_loopback_tokens_are_required_and_the_first_is_shown_once(tmp_path):
    def token(*arguments):
        return run(*SERVER, "token", *arguments, f"--data-dir={tmp_path}")

    with on_every_address(tmp_path) as (url, [first]):
        refused = run(*CLI, "jobs", CONVFORGE_URL=url)
        assert (refused.returncode, "Set CONVFORGE_TOKEN" in refused.stderr) == (1, True)
        laptop = token("create", "laptop", "--user=zoë").stdout.strip()
        with Client(url, f" {laptop}\r\n") as client:
            assert client.train("digits").owner == "zoë"
            listed = [
                (each["name"], each["role"]) for each in json.loads(token("list", "--json").stdout)
            ]
            assert listed == [("admin", "admin"), ("laptop", "user")]
            assert token("revoke", "laptop").returncode == 0
            with pytest.raises(ApiError, match="revoked"):
                client.train("digits")
    with on_every_address(tmp_path) as (url, shown):
        assert shown == []
        proxied = {"Host": "train.example", "Origin": "https://train.example"}
        headers = proxied | {"Authorization": f"Bearer {first}"}
        assert len(httpx.get(f"{url}/jobs", headers=headers, trust_env=False).json()["data"]) == 1
    stored = b"".join(path.read_bytes() for path in tmp_path.rglob("*") if path.is_file())
    assert first.encode() not in stored
    assert laptop.encode() not in stored


@pytest.mark.parametrize("header", ["X-Forwarded-For", "Forwarded", "X-Real-IP", "Via"])
def test_on_loopback_a_request_through_a_proxy_needs_a_token(http, header):
    assert http.get("/me").json()["admin"]
    assert problem(http.get("/me", headers={header: "proxy"}), 401)["code"] == "token_required"


def test_on_loopback_a_request_as_a_bare_nginx_passes_it_on_needs_a_token(server):
    with socket.create_connection(("127.0.0.1", server.port)) as connection:
        connection.sendall(b"GET /jobs HTTP/1.0\r\nHost: 127.0.0.1\r\nConnection: close\r\n\r\n")
        assert connection.recv(100).startswith(b"HTTP/1.1 401")


def test_on_loopback_a_wrong_token_is_not_taken_for_none(http):
    assert problem(http.get("/jobs", headers={"Authorization": "Bearer cf_0"}), 401)


def test_a_token_that_no_header_can_hold_is_refused_without_being_shown():
    with pytest.raises(ConvforgeError, match=r"^The token holds characters"):
        Client(token="cf_secret\nX: y")

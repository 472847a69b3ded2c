"""Each stack's own commands and environment, run as processes and used through the CLI."""

import json
import re

import pytest

from tests.deploy.compose import Checkout
from tests.deploy.stack import Stack
from tests.live_server import until
from tests.photos import photos, written

ROOT_CERTIFICATE = "data/caddy/pki/authorities/local/root.crt"


@pytest.fixture
def up(tmp_path, request):
    def up(arguments, **variables):
        stack = Stack(tmp_path, Checkout(tmp_path, **variables).services(arguments))
        request.addfinalizer(stack.close)
        stack.up()
        written(stack.user.folder / "data/photos", photos())
        written(stack.user.folder / "data/new", photos(count=1, seed=1))
        return stack

    return up


def convforge(stack, *arguments):
    done = stack.user.run("convforge", *arguments, "--json")
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout)


def first_token(stack):
    [token] = re.findall(r"cf_[\w-]{20,}", "".join(each.log() for each in stack.replicas["server"]))
    return token


def assert_classifies(stack, job):
    labels = {each["file"]: each["label"] for each in convforge(stack, "predict", job["id"], "new")}
    assert labels == {f"new/{colour}/1-0.png": colour for colour in ("blue", "green", "red")}


def test_one_machine_asks_for_its_token_and_keeps_its_work_over_a_restart(up):
    stack = up("", CONVFORGE_MAX_FILES=77)
    [server] = stack.replicas["server"]
    assert server.environment["CONVFORGE_MAX_FILES"] == "77"
    stack.user.environment["CONVFORGE_URL"] = "http://server:8000"
    refused = stack.user.run("convforge", "jobs")
    assert refused.returncode == 1
    assert "CONVFORGE_TOKEN" in refused.stderr

    stack.user.environment["CONVFORGE_TOKEN"] = token = first_token(stack)
    job = convforge(stack, "train", "./photos", "--epochs=10")
    assert server.stop() == 0
    server.start()
    until(server.healthy)
    assert token not in server.log()
    assert_classifies(stack, job)


def test_a_cluster_trains_an_upload_on_a_worker_that_shares_no_folder_with_the_api(up):
    stack = up(
        "-f docker/cluster.yaml -f docker/tls.yaml",
        POSTGRES_PASSWORD="p@ss/w:rd#$1 %",
        S3_PASSWORD="an/other+one=",
        DOMAIN="convforge.localhost",  # Caddy signs for this name itself
    )
    [tls], [worker] = stack.replicas["tls"], stack.replicas["cpu-worker"]
    written(stack.user.folder, {"data/root.crt": (tls.folder / ROOT_CERTIFICATE).read_bytes()})
    stack.user.environment |= {
        "CONVFORGE_URL": "https://convforge.localhost",
        "CONVFORGE_TOKEN": first_token(stack),
        "SSL_CERT_FILE": "/data/root.crt",
    }
    job = convforge(stack, "train", "./photos", "--epochs=10")
    assert job["id"] in worker.log()
    assert worker.stop() == 0

    leaving, staying = stack.replicas["server"]
    leaving.kill()
    made = staying.run("convforge-server", "token", "create", "second", "--admin")
    stack.user.environment |= {
        "CONVFORGE_URL": "http://proxy:8000",
        "CONVFORGE_TOKEN": made.stdout.strip(),
    }
    assert_classifies(stack, job)
    assert "403 Forbidden" in stack.user.run("wget", "-O-", "http://s3:8333/convforge").stderr

"""The Dockerfile and the compose files, as their own tools read them."""

import subprocess
import sys
from pathlib import Path

import pytest

from tests.deploy.compose import ROOT, Checkout, image, installed

PASSWORDS = {"POSTGRES_PASSWORD": "one", "S3_PASSWORD": "two"}
CLUSTER = "-f docker/cluster.yaml --profile gpu"
STACKS = ["", "-f docker/cpu.yaml", "-f docker/gpu.yaml", CLUSTER]


def test_the_dockerfile_passes_hadolint():
    hadolint = installed("hadolint", str(Path(sys.executable).parent))
    done = subprocess.run([hadolint, ROOT / "Dockerfile"], capture_output=True, text=True)
    assert (done.returncode, done.stdout) == (0, "")


@pytest.mark.parametrize("stack", STACKS)
def test_every_service_is_watched_keeps_its_files_and_stays_on_loopback(tmp_path, stack):
    for service in Checkout(tmp_path, **PASSWORDS).services(stack).values():
        built = image(service["build"]["target"]) if "build" in service else {}
        assert "healthcheck" in service or "HEALTHCHECK" in built
        assert service["restart"] == "unless-stopped"
        assert service["volumes"]
        assert all(port["host_ip"] == "127.0.0.1" for port in service.get("ports", []))
        if built:
            assert int(built["USER"]) > 0
            assert service["build"]["context"] == str(tmp_path)


@pytest.mark.parametrize(
    ("stack", "name"), [("-f docker/gpu.yaml", "server"), (CLUSTER, "gpu-worker")]
)
def test_a_gpu_service_gets_the_gpus_and_the_chosen_cuda(tmp_path, stack, name):
    service = Checkout(tmp_path, CUDA=12, **PASSWORDS).services(stack)[name]
    assert (service["build"]["target"], service["build"]["args"]) == ("gpu", {"CUDA": "12"})
    [devices] = service["deploy"]["resources"]["reservations"]["devices"]
    assert devices["capabilities"] == ["gpu"]


@pytest.mark.parametrize("stack", STACKS[1:])
def test_https_goes_in_front_of_any_stack(tmp_path, stack):
    checkout = Checkout(tmp_path, DOMAIN="train.example.com", **PASSWORDS)
    tls = checkout.services(f"{stack} -f docker/tls.yaml")["tls"]
    assert tls["environment"] == {"SITE": "https://train.example.com"}


@pytest.mark.parametrize("missing", PASSWORDS)
def test_the_cluster_has_no_default_password(tmp_path, missing):
    done = Checkout(tmp_path, **PASSWORDS | {missing: ""}).config(CLUSTER)
    assert done.returncode != 0
    assert missing in done.stderr


def test_a_further_machine_joins_at_the_ports_that_the_first_publishes(tmp_path):
    addresses = dict.fromkeys(["LISTEN_ADDRESS", "JOIN_ADDRESS"], "10.77.0.1")
    services = Checkout(tmp_path, **addresses, **PASSWORDS).services(CLUSTER)
    settings = services["gpu-worker"]["environment"]
    for name, setting in (("postgres", "CONVFORGE_DATABASE_URL"), ("s3", "AWS_ENDPOINT_URL")):
        [port] = services[name]["ports"]
        assert f"{port['host_ip']}:{port['published']}" in settings[setting]

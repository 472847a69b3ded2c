"""The two commands, from a data folder that is new."""

import json
import socket
import sys

import pytest

from benchmarks.cluster import SERVER
from tests.live_server import CLI, QUICK, LiveServer, cpu_worker, run


def test_digits_trains_well_with_nothing_set_up_and_the_job_is_kept(tmp_path):
    done = run(
        *CLI, "train", "digits", "--local", "--json", "--seed=1", CONVFORGE_DATA_DIR=tmp_path
    )
    job = json.loads(done.stdout)
    assert (done.returncode, done.stderr) == (0, "")
    assert job["result"]["accuracy"] >= 0.97
    assert json.loads(
        run(*CLI, "jobs", "--local", "--json", CONVFORGE_DATA_DIR=tmp_path).stdout
    ) == [job]
    assert not (tmp_path / "server.log").exists()


def test_mnist_trains_from_the_dataset_folder(tmp_path, test_files):
    with LiveServer(tmp_path, CONVFORGE_DATASET_DIR=test_files / "data") as server:
        result = server.client.train("mnist", **QUICK | {"epochs": 1, "seed": 1}).wait()
    assert (result.split, result.split_size) == ("test", 10_000)
    assert result.accuracy > 0.88


def test_the_api_and_a_worker_run_apart(tmp_path):
    with LiveServer(tmp_path, "api") as server:
        job = server.client.train("digits", **QUICK)
        assert "convforge-server worker --type cpu" in job.progress.waiting
        worker = cpu_worker(tmp_path)
        assert job.wait().accuracy > 0
        worker.stop()
        assert worker.process.returncode == 0
        assert server.client.workers() == []


def test_local_without_the_server_extra_says_what_to_install(tmp_path):
    (tmp_path / "sitecustomize.py").write_text("import sys; sys.modules['sqlalchemy'] = None")
    path = ":".join([str(tmp_path), *sys.path])
    done = run(*CLI, "train", "digits", "--local", PYTHONPATH=path, CONVFORGE_DATA_DIR=tmp_path)
    assert done.returncode == 1
    assert 'pip install ".[server]"' in done.stderr


@pytest.mark.parametrize(
    ("option", "settings", "words"),
    [
        ("--port={taken}", {}, "Choose another with --port"),
        ("--host=127.0.0.1:{taken}", {}, "--host takes one of this machine's addresses"),
        ("--data-dir={file}", {}, "Cannot use"),
        ("--port=0", {"CONVFORGE_DATASET_MEMORY_MB": "lots"}, "CONVFORGE_DATASET_MEMORY_MB"),
    ],
)
def test_a_server_that_cannot_start_says_why(tmp_path, option, settings, words):
    (tmp_path / "file").touch()
    with socket.create_server(("127.0.0.1", 0)) as taken:
        option = option.format(taken=taken.getsockname()[1], file=tmp_path / "file")
        done = run(*SERVER, "run", "--port=0", option, CONVFORGE_DATA_DIR=tmp_path, **settings)
    assert done.returncode == 1
    assert words in done.stderr

import json
import os
import pty
import re
import signal
import socket
import subprocess
import threading
from contextlib import suppress

import pytest

from convforge_engine.cpu.device import Cpu
from convforge_server.queue import Attempt
from convforge_server.services import Services
from convforge_server.settings import Settings
from convforge_server.worker.datasets import RecentDatasets
from convforge_server.worker.runner import Runner
from tests.live_server import CLI, ENDLESS, QUICK, environment, run, under_way


@pytest.fixture
def spec(tmp_path):
    path = tmp_path / "quick.json"
    path.write_text(json.dumps({"dataset": "digits"} | QUICK))
    return f"--spec={path}"


@pytest.fixture
def stand_in_gpu(server):
    """Registers as a GPU worker, and runs the GPU's jobs on the CPU."""
    services = Services(Settings(data_dir=server.data_dir))
    worker_id, stop = services.workers.add("gpu"), threading.Event()
    runner = Runner(services, worker_id, Cpu(), RecentDatasets(services))

    def work():
        while not stop.wait(0.02):
            services.workers.beat([worker_id])
            if job := services.queries.newest("gpu"):
                runner.run(Attempt(job.id, job.attempt))

    thread = threading.Thread(target=work)
    thread.start()
    yield
    stop.set()
    thread.join()
    services.workers.remove(worker_id)


def test_train_prints_a_row_for_each_epoch(cli, client, spec):
    done = cli("train", spec, "--epochs=2", "--learning-rate=0.01", "--seed=7")
    [job] = client.jobs()
    assert (done.returncode, done.stderr) == (0, "")
    assert (job.spec["seed"], job.spec["optimizer"]["learning_rate"]) == (7, 0.01)
    rows = re.findall(r"^ +(\d+) .* ([\d.]+%)$", done.stdout, re.MULTILINE)
    assert rows == [(str(epoch.epoch), f"{epoch.accuracy:.2%}") for epoch in job.history]
    assert len(rows) == 2


def test_a_detached_job_is_watched_shown_exported_and_deleted(cli, client, spec, tmp_path):
    job_id = cli("train", spec, "--detach").stdout.strip()
    job = json.loads(cli("watch", job_id, "--json").stdout)
    assert job["result"]["weights_sha256"] in cli("show", job_id).stdout
    assert re.search(f"{job_id} +succeeded +cpu +digits", cli("jobs").stdout)
    assert cli("export", job_id, "-o", tmp_path / "model").returncode == 0
    assert (tmp_path / "model").stat().st_size > 4000
    assert cli("delete", job_id).returncode == 0
    assert not list(client.jobs())


def test_ctrl_c_in_a_terminal_detaches_and_says_how_to_come_back(server, cli):
    job = server.client.train("digits", **ENDLESS)
    screen, terminal = pty.openpty()
    env = environment(CONVFORGE_URL=server.url, TERM="xterm", COLUMNS=100)
    with subprocess.Popen(
        [*CLI, "watch", job.id], env=env, stdout=terminal, stderr=subprocess.PIPE, text=True
    ) as watch:
        os.close(terminal)
        shown = b""
        while b" of 10000" not in shown:  # the progress bar
            shown += os.read(screen, 65536)
        watch.send_signal(signal.SIGINT)
        with suppress(OSError):
            while os.read(screen, 65536):
                pass
        assert f"convforge watch {job.id}" in watch.stderr.read()
    os.close(screen)
    assert watch.returncode == 130
    assert job.refresh().status == "running"
    assert json.loads(cli("cancel", job.id, "--json").stdout)["status"] == "cancelled"


def test_ctrl_c_while_it_waits_for_an_answer_exits_with_130():
    with socket.create_server(("127.0.0.1", 0)) as silent:
        env = environment(CONVFORGE_URL=f"127.0.0.1:{silent.getsockname()[1]}")
        with subprocess.Popen([*CLI, "jobs"], env=env) as jobs, silent.accept()[0] as connection:
            connection.recv(1)
            jobs.send_signal(signal.SIGINT)
            assert jobs.wait() == 130


def test_compare_without_a_gpu_runs_the_cpu_half_and_says_so(cli, client, spec):
    done = cli("compare", spec)
    assert done.returncode == 0
    assert f"Only the CPU half ran. {client.why_no_gpu()}" in done.stdout
    assert [(job.type, job.status) for job in client.jobs()] == [("cpu", "succeeded")]


@pytest.mark.usefixtures("stand_in_gpu")
def test_compare_sets_the_same_job_on_both_devices_side_by_side(cli, client, spec):
    done = cli("compare", spec)
    gpu, cpu = client.jobs()
    assert gpu.spec == cpu.spec | {"type": "gpu"}
    speed_up = cpu.result.train_seconds / gpu.result.train_seconds
    total = f"total .* {speed_up:.1f}x +{cpu.result.accuracy:.2%} +{gpu.result.accuracy:.2%}"
    assert re.search(total, done.stdout)
    assert len(re.findall(r"\dx ", done.stdout)) == 3 + 1
    assert re.search(f"CPU: .* on {re.escape(cpu.result.device)}", done.stdout)


def test_a_name_is_shown_as_text(cli, client):
    job = client.train("digits", type="gpu", name="[red]:cat:[/x]\x1b[2J\n猫")
    for done in (cli("jobs"), cli("show", job.id)):
        assert "[red]:cat:[/x]\\x1b[2J\\n猫" in done.stdout


@pytest.mark.parametrize(
    ("command", "field", "value"),
    [
        ("datasets", "name", "fashion-mnist"),
        ("models", "name", "lenet"),
        ("workers", "type", "cpu"),
    ],
)
def test_lists_print_as_a_table_or_as_json(cli, command, field, value):
    assert re.search(f"^{value} ", cli(command).stdout, re.MULTILINE)
    assert value in [item[field] for item in json.loads(cli(command, "--json").stdout)]


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ("train digits --model=paper", "model: "),
        ("train mnist", "failed: Cannot use"),
        ("show nothing", "no job or sweep 'nothing'"),
        ("delete photos/", "no job, sweep or dataset 'photos/'"),
        ("predict new/1.jpg JOB", "'new/1.jpg' is not a job's id"),
    ],
)
def test_a_mistake_or_a_failed_job_is_one_line_and_a_failing_exit(cli, arguments, words):
    done = cli(*arguments.split())
    [line] = done.stderr.splitlines()
    assert done.returncode == 1
    assert words in line


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ("train", "Name a dataset"),
        ("train digits --detach --local", "outlasts"),
        ("sweep digits --grid epochs", "a field and its values"),
        ("sweep digits --epochs 1 --csv nowhere/runs.csv", "no folder nowhere"),
        ("export JOB -o nowhere/model.onnx", "no folder nowhere"),
    ],
)
def test_a_wrong_command_line_exits_with_2_and_starts_nothing(cli, client, arguments, words):
    done = cli(*arguments.split())
    assert done.returncode == 2
    assert words in done.stderr
    assert not list(client.jobs())


def test_with_no_server_it_says_how_to_get_one():
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        done = run(*CLI, "jobs", CONVFORGE_URL=f"127.0.0.1:{unused.getsockname()[1]}")
    assert done.returncode == 1
    assert "--local" in done.stderr


def test_a_job_is_paused_and_resumed(cli, client):
    job = under_way(client.train("digits", **ENDLESS))
    assert f"convforge resume {job.id}" in cli("pause", job.id).stdout
    assert client.train("digits", **QUICK).wait()  # its worker is free
    assert [each.id for each in client.jobs("paused")] == [job.id]
    assert json.loads(cli("resume", job.id, "--json").stdout)["status"] == "queued"
    job.cancel()
    assert "already cancelled" in cli("resume", job.id).stderr

"""Sweeps through a real server, from Python and from the command line."""

import csv
import json
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from convforge_client import SweepFailedError
from convforge_client.cli.spec import build_sweep
from tests.live_server import ENDLESS, QUICK, LiveServer, until


def test_a_sweep_is_followed_listed_and_opened(client):
    lone = client.train("digits", **QUICK)
    grid = {"optimizer.learning_rate": np.array([1e-5, 0.01])}
    sweep = client.sweep("digits", grid=grid, seeds=range(3), **QUICK)
    ended = [progress.ended for progress in sweep.updates()]
    assert ended == sorted(ended)
    assert ended[-1] == 6
    assert [(row.rank, row.succeeded) for row in sweep.wait()] == [(2, 3), (1, 3)]
    assert sweep.verdict.clear
    accuracies = [job.result.accuracy for job in sweep.jobs(sweep.verdict.best)]
    assert sweep.rows[1].accuracy == pytest.approx(np.mean(accuracies))
    assert [job.id for job in client.jobs(sweep="none")] == [lone.id]
    assert [each.wait() for each in client.sweeps()] == [sweep.rows]


def test_files_are_saved_under_the_home_folder_by_a_tilde(client, tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    sweep = client.sweep("digits", **QUICK)
    sweep.wait()
    saved = {sweep.save_csv("~/runs.csv"), next(sweep.jobs()).export("~/model.onnx")}
    assert saved == set(tmp_path.iterdir())


def test_a_cancelled_sweep_frees_its_worker(client):
    sweep = client.sweep("digits", seeds=200, **ENDLESS)
    for progress in sweep.updates():
        if progress.running:
            client.get_sweep(sweep.id).cancel()
    with pytest.raises(SweepFailedError, match="cancelled"):
        sweep.wait()
    assert client.train("digits", **QUICK).wait()


def test_the_command_prints_a_summary_and_saves_the_runs(cli, tmp_path):
    spec, table = tmp_path / "sweep.json", tmp_path / "runs.csv"
    spec.write_text(json.dumps({"job": {"dataset": "digits"} | QUICK, "seeds": 2}))
    grid = "--optimizer=sgd", "--grid=learning-rate=.05,1e6"
    done = cli("sweep", f"--spec={spec}", *grid, f"--csv={table}")
    assert done.returncode == 0
    assert "2 runs failed with optimizer.learning_rate=1000000.0" in done.stdout
    with table.open(encoding="utf-8-sig") as lines:
        assert [run["status"] for run in csv.DictReader(lines)] == ["succeeded"] * 2 + [
            "failed"
        ] * 2
    sweep_id = done.stdout.split()[1].rstrip(":")
    assert "2 of 4 runs succeeded, 2 failed" in cli("show", sweep_id).stdout
    assert "Deleted sweep" in cli("delete", sweep_id).stdout


def test_a_grid_is_read_as_people_write_it(tmp_path):
    spec = tmp_path / "sweep.toml"
    spec.write_text('dataset = "digits"\n[grid]\noptimizer.momentum = [0.5, 0.9]\n')
    axes = ["model=paper, lenet", "optimizer=sgd,adamw", 'augment={"shift":1,"flip":true},{}']
    request = build_sweep(spec, axes, "7,")
    assert request["seeds"] == [7]
    assert request["grid"] == {
        "optimizer.momentum": [0.5, 0.9],
        "model": ["paper", "lenet"],
        "optimizer.name": ["sgd", "adamw"],
        "augment": [{"shift": 1, "flip": True}, {}],
    }


def test_a_sweep_and_its_follower_outlast_a_killed_server(tmp_path, default_backend):
    settings = default_backend() | {"CONVFORGE_WORKER_TIMEOUT_SECONDS": 2}
    with LiveServer(tmp_path, **settings) as first, ThreadPoolExecutor(1) as follower:
        sweep = first.client.sweep("digits", seeds=20, **QUICK)
        waiting = follower.submit(first.client.get_sweep(sweep.id).wait)
        until(lambda: sweep.refresh().progress.succeeded)
        first.process.kill()
        first.process.wait()
        with LiveServer(tmp_path, port=first.port, **settings):
            [row] = waiting.result()
            assert (row.runs, row.succeeded) == (20, 20)
            assert sorted(job.spec["seed"] for job in sweep.jobs()) == list(range(1, 21))

"""A sweep's request, runs and limits, on each kind of database, with a worker in this process."""

import csv
import io
import json
import math
from concurrent.futures import ThreadPoolExecutor

import pytest

from convforge_engine.cpu.device import Cpu
from convforge_server.errors import ConflictError, InvalidError, QuotaError
from convforge_server.queue import Attempt
from convforge_server.records import LOCAL_ADMIN, JobSpec
from convforge_server.submission import submit
from convforge_server.sweeps.records import SweepSpec
from convforge_server.sweeps.submission import submit_sweep
from convforge_server.sweeps.table import runs_csv
from convforge_server.worker.datasets import RecentDatasets
from convforge_server.worker.recovery import Recovery
from convforge_server.worker.runner import Runner
from tests.live_server import QUICK, problem

JOB = {"dataset": "digits"} | QUICK


def start(services, key=None, job=JOB, **request):
    return submit_sweep(services, LOCAL_ADMIN, SweepSpec(job=job, **request), key)


def runs(services, sweep):
    return services.queries.page(None, (), None, 1000, sweep=sweep.id).data[::-1]


def row(services, sweep):
    return services.sweep_queries.row(sweep.id, LOCAL_ADMIN)


def train(services, jobs):
    runner = Runner(services, "worker", Cpu(threads=1), RecentDatasets(services))
    for job in jobs:
        runner.run(Attempt(job.id, services.queries.row(job.id).turn))


def test_each_run_counts_once_and_is_a_job_that_can_be_repeated(any_services):
    services, name = any_services, '=HYPERLINK("é"),\n'
    grid = {"optimizer.learning_rate": [0.01, 1e6], "model.0.units": [8]}
    job = JOB | {"optimizer": {"name": "sgd"}}
    sweep = start(services, job=job, grid=grid, seeds=[2**32 - 1, 4], name=name)
    jobs = runs(services, sweep)
    assert [job.setting for job in jobs] == [0, 1, 0, 1]
    services.jobs.start(Attempt(jobs[0].id, 1), "lost")
    Recovery(services).release("lost", lost=True)
    train(services, jobs * 2)

    ended = services.sweep_queries.describe(row(services, sweep))
    assert [(r.runs, r.succeeded, r.failed, r.rank) for r in ended.rows] == [
        (2, 2, 0, 1),
        (2, 0, 2, None),
    ]
    assert (ended.status, ended.split, ended.verdict.best) == ("succeeded", "validation", 0)
    first = services.queries.get(jobs[0].id)
    train(services, [again := submit(services, LOCAL_ADMIN, first.spec, None)])
    assert first.attempt == 2
    assert services.queries.get(again.id).result.weights_sha256 == first.result.weights_sha256

    content = runs_csv(ended.spec, services.sweep_queries.runs(sweep.id)).decode("utf-8-sig")
    table = list(csv.DictReader(io.StringIO(content, newline="")))
    assert [line["error_code"] for line in table] == ["", "", "diverged", "diverged"]
    assert (table[0]["name"], table[0]["model.0.units"]) == (f"'{name}", "8")
    assert float(table[0]["accuracy"]) == first.result.accuracy


def test_cancelling_keeps_what_has_ended_and_deleting_frees_it(any_services):
    services = any_services
    sweep = start(services, seeds=4)
    done, running, paused, _ = runs(services, sweep)
    sweep = row(services, sweep)
    train(services, [done])
    services.jobs.start(Attempt(running.id, 1), "worker")
    services.jobs.pause(paused.id)
    with pytest.raises(ConflictError, match="Cancel it first"):
        services.sweeps.delete(sweep)
    for _ in range(2):
        services.sweeps.cancel(sweep)
    ended = services.sweep_queries.describe(sweep)
    assert (ended.status, ended.rows[0].succeeded, ended.rows[0].cancelled) == ("cancelled", 1, 3)
    assert '"cancelled"' in services.queries.events_after(running.id, 2, 9)[0].data

    with pytest.raises(ConflictError, match="Delete the sweep"):
        services.jobs.delete(done.id)
    child = submit(services, LOCAL_ADMIN, JobSpec(dataset="digits", parent=done.id), None)
    with pytest.raises(ConflictError, match=child.id):
        services.sweeps.delete(sweep)
    services.jobs.cancel(child.id)
    services.sweeps.delete(sweep)
    assert [job.id for job in services.queries.page(None, (), None, 9).data] == [child.id]
    assert not services.files.keys("jobs")


def test_a_key_makes_one_sweep_and_a_refusal_makes_none(open_services, tmp_path, backend):
    limits = {"CONVFORGE_MAX_QUEUED_JOBS": 30, "CONVFORGE_MAX_STORED_MB": 1}
    services = open_services(tmp_path, **backend, **limits)
    with ThreadPoolExecutor(4) as threads:
        assert len(set(threads.map(lambda _: start(services, "k", seeds=20).id, range(4)))) == 1
    with pytest.raises(InvalidError, match="different body"):
        start(services, "k", seeds=2)
    with pytest.raises(QuotaError, match="would make 31"):
        start(services, seeds=11)
    with pytest.raises(QuotaError, match="no room"):
        start(services, job={"dataset": "mnist"})
    assert len(services.queries.page(None, (), None, 99).data) == 20


@pytest.mark.parametrize(
    ("grid", "fractions"),
    [
        ({}, [None]),
        ({"epochs": [1]}, [None]),
        ({"epochs": [1, 2]}, [0.1, 0.1]),
        ({"validation_fraction": [None, 0.3]}, [0.1, 0.3]),
    ],
)
def test_only_a_sweep_that_chooses_holds_images_out(services, grid, fractions):
    sweep = start(services, job={"dataset": "mnist", "seed": 7}, grid=grid)
    found = [(job.spec.validation_fraction, job.spec.seed) for job in runs(services, sweep)]
    assert found == [(fraction, 7) for fraction in fractions]


def test_a_grid_over_devices_gives_both_the_lighter_defaults(services):
    gpu, cpu = runs(
        services, start(services, job={"dataset": "mnist"}, grid={"type": ["gpu", "cpu"]})
    )
    assert (gpu.type, gpu.spec.model) == ("gpu", "paper")
    assert gpu.spec.model_copy(update={"type": "cpu"}) == cpu.spec


@pytest.mark.parametrize(
    ("request_part", "field", "words"),
    [
        ({"grid": {"epoch": [1]}}, "grid.epoch", "Did you mean 'epochs'"),
        ({"grid": {"epochs": [1, 0]}}, "grid.epochs", "epochs=0"),
        ({"grid": {"epochs": [1, 1]}}, "grid.epochs", "twice"),
        ({"grid": {"epochs": []}}, "grid.epochs", "at least one"),
        ({"grid": {"epochs": 3}}, "grid.epochs", "list of values"),
        ({"grid": {"epochs.x": [1]}}, "grid.epochs.x", "no such part"),
        ({"grid": {"model.1.units": [1]}}, "grid.model.1.units", "count from 0"),
        ({"grid": {"model": ["paper"]}}, "grid.model", "does not fit"),
        (
            {"job": JOB | {"optimizer": {"name": "muon"}}, "grid": {"model": ["cifar", []]}},
            "job.optimizer.name",
            "The setting is model=[]",
        ),
        ({"grid": {"seed": [1]}}, "grid.seed", "`seeds`"),
        ({"grid": {str(n): [1, 2] for n in range(90)}}, "grid", "limit is 1,000"),
        ({"grid": {"epochs": [1, 2]}, "seeds": 20_000}, "seeds", "limit is 20,000"),
        ({"seeds": [1, 1]}, "seeds", "twice"),
        ({"seeds": [1, -1]}, "seeds.1", "greater"),
        ({"seeds": True}, "seeds", "integer"),
        ({"job": JOB | {"name": "\ud800"}, "grid": {"name": ["a"]}}, "job.name", "Unicode"),
        ({"job": JOB | {"warmup": math.nan}, "grid": {"warmup": [0]}}, "job.warmup", "finite"),
        ({"grid": {"model": [[[[[[1]]]]]]}}, "grid.model", "nested"),
        ({"job": {}}, "job.dataset", "required"),
        ({"job": JOB | {"seed": 2**32 - 1}, "seeds": 2}, "job.seed", "whole number"),
    ],
)
def test_a_wrong_request_is_refused_by_field(http, request_part, field, words):
    body, headers = json.dumps({"job": JOB} | request_part), {"Content-Type": "application/json"}
    [error] = problem(http.post("/sweeps", content=body, headers=headers), 422)["errors"]
    assert error["field"] == field
    assert words in error["message"]

import hashlib
from concurrent.futures import ThreadPoolExecutor

import pytest
import safetensors.numpy

from convforge_client import JobFailedError
from convforge_server import VERSION
from tests.live_server import ENDLESS, QUICK, under_way


def test_a_job_runs_to_its_result(http, client):
    response = http.post("/jobs", json={"dataset": "digits"} | QUICK)
    assert response.status_code == 201
    assert response.json()["status"] == "queued"
    client.job(response.json()["id"]).wait()

    job = http.get(response.headers["location"]).json()
    assert job["status"] == "succeeded"
    assert job["created_at"] <= job["started_at"] <= job["finished_at"]
    assert [epoch["epoch"] for epoch in job["history"]] == [1, 2, 3]
    assert job["progress"]["step"] == job["progress"]["steps"] == 3 * job["history"][0]["steps"]
    assert job["result"]["accuracy"] == job["history"][-1]["accuracy"] > 0.3
    assert job["result"]["build"] == VERSION
    assert job["error"] is None


def test_posting_a_jobs_spec_repeats_it(client):
    first = client.train("digits", epochs=1)
    again = client.train(**first.spec)
    other = client.train(**first.spec | {"seed": first.spec["seed"] + 1})
    assert first.spec["type"] == "cpu"
    assert again.spec == first.spec
    assert first.wait().weights_sha256 == again.wait().weights_sha256 != other.wait().weights_sha256


def test_a_preset_keeps_its_name_and_shows_its_blocks(client):
    job = client.train("mnist", model="sprint", type="gpu")
    [preset] = [preset for preset in client.models() if preset.name == "sprint"]
    assert job.spec["model"] == "sprint"
    assert job.blocks == preset.blocks
    assert job.spec["batch_size"] == preset.recipe["batch_size"]


def test_the_stored_weights_are_those_of_the_result(http, client):
    job = client.train("digits", **QUICK)
    result = job.wait()
    tensors = safetensors.numpy.load(http.get(f"/jobs/{job.id}/model?format=safetensors").content)
    names = ["dense0.weight", "dense0.bias", "classifier.weight", "classifier.bias"]
    flat = b"".join(tensors[name].tobytes() for name in names)
    assert hashlib.sha256(flat).hexdigest() == result.weights_sha256


def test_one_key_makes_one_job_however_many_race(http, client):
    def post(_):
        return http.post(
            "/jobs", json={"dataset": "digits"} | QUICK, headers={"Idempotency-Key": "k"}
        )

    with ThreadPoolExecutor(8) as pool:
        responses = list(pool.map(post, range(8)))
    [job] = client.jobs()
    assert {(each.status_code, each.json()["id"]) for each in responses} == {(201, job.id)}


def test_a_key_is_refused_with_another_body(http):
    key = {"Idempotency-Key": "k"}
    first = http.post("/jobs", json={"dataset": "digits", "type": "gpu"}, headers=key)
    reordered = http.post("/jobs", json={"type": "gpu", "dataset": "digits"}, headers=key)
    changed = http.post("/jobs", json={"dataset": "mnist", "type": "gpu"}, headers=key)
    assert reordered.json()["spec"] == first.json()["spec"]
    assert (changed.status_code, changed.json()["code"]) == (422, "idempotency_key_reused")


def test_jobs_run_by_priority_then_in_order(client):
    blocker = under_way(client.train("digits", **ENDLESS))
    priorities = [0, 0, 1000, -1000, 0, 5, 0, 5, 0]
    jobs = [client.train("digits", priority=priority, **QUICK) for priority in priorities]
    expected = sorted(jobs, key=lambda job: -job.spec["priority"])
    assert [job.refresh().progress.jobs_ahead for job in expected] == list(range(1, 10))
    assert expected[1].progress.waiting == "2 jobs are ahead."
    blocker.cancel()
    for job in jobs:
        job.wait()
    assert sorted(jobs, key=lambda job: job.started_at) == expected


def test_a_gpu_job_waits_and_says_why(client):
    job = client.train("digits", type="gpu")
    client.train("digits", **QUICK).wait()
    assert job.refresh().status == "queued"
    assert job.progress.waiting == client.why_no_gpu()
    assert job.progress.waiting.startswith("No GPU worker is running. ")


def test_cancelling_frees_the_worker_and_records_nothing_more(client):
    running = under_way(client.train("digits", **ENDLESS))
    queued = client.train("digits", **QUICK)
    assert [worker.jobs for worker in client.workers()] == [[running.id]]
    assert queued.cancel().status == running.cancel().status == "cancelled"
    history = running.history
    client.train("digits", **QUICK).wait()
    assert running.cancel().history == history
    assert queued.refresh().started_at is None


def test_what_a_jobs_status_does_not_allow_is_a_conflict(http, client):
    finished, queued = client.train("digits", **QUICK), client.train("digits", type="gpu")
    finished.wait()
    responses = {
        "job_finished": http.post(f"/jobs/{finished.id}/cancel"),
        "job_active": http.delete(f"/jobs/{queued.id}"),
        "no_model": http.get(f"/jobs/{queued.id}/model"),
    }
    for code, response in responses.items():
        assert (response.status_code, response.json()["code"]) == (409, code)


def test_deleting_removes_the_job_and_its_files(server, http, client):
    job = client.train("digits", **QUICK)
    job.wait()
    folder = server.data_dir / "files" / "jobs" / job.id
    assert folder.exists()
    assert http.delete(f"/jobs/{job.id}").status_code == 204
    assert http.get(f"/jobs/{job.id}").status_code == 404
    assert not folder.exists()


def test_the_list_is_paged_newest_first_and_filtered(http, client):
    jobs = [client.train("digits", type="gpu") for _ in range(5)][::-1]
    ids = [job.id for job in jobs]

    def page(**query):
        body = http.get("/jobs", params=query).json()
        return [job["id"] for job in body["data"]], body["has_more"]

    assert page(limit=2) == (ids[:2], True)
    jobs[1].cancel()
    assert page(status="cancelled") == ([ids[1]], False)
    jobs[1].delete()
    assert page(limit=3, after=ids[1]) == (ids[2:], False)


@pytest.mark.parametrize(
    ("fields", "code", "advice"),
    [
        (
            {"dataset": "digits", "optimizer": {"name": "sgd", "learning_rate": 1e6}, "epochs": 9},
            "diverged",
            "learning_rate",
        ),
        ({"dataset": "mnist"}, "dataset_unavailable", "Replace it"),
    ],
)
def test_a_failure_says_what_to_do_and_the_next_job_runs(server, client, fields, code, advice):
    worker = server.ready_worker()
    with pytest.raises(JobFailedError, match=advice) as failure:
        client.train(**fields).wait()
    assert failure.value.code == code
    assert client.train("digits", **QUICK).wait().accuracy > 0
    assert server.ready_worker().pid == worker.pid

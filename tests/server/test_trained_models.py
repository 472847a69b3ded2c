import onnxruntime
import pytest

from tests.live_server import ENDLESS, QUICK, problem, under_way
from tests.photos import COLOURS, parts, photos, written


@pytest.fixture
def job(client, tmp_path):
    job = client.train(written(tmp_path / "first", photos()), **QUICK | {"epochs": 20, "seed": 1})
    assert job.wait().accuracy == 1
    return job


def test_a_model_predicts_in_order_while_a_job_runs_and_its_dataset_is_gone(client, http, job):
    client.delete_dataset(job.spec["dataset"])
    under_way(client.train("digits", **ENDLESS))
    files = dict(reversed(photos(400, size=(30, 50), seed=1).items()))
    data = http.post(f"/jobs/{job.id}/predict", files=parts(files)).json()["data"]
    assert [(each["file"], each["label"]) for each in data] == [
        (name, name.split("/")[0]) for name in files
    ]
    assert list(data[0]["probabilities"]) == list(COLOURS)
    assert sum(data[0]["probabilities"].values()) == pytest.approx(1)
    assert job.report()["accuracy"] == 1


def test_an_unreadable_image_is_named(http, job):
    files, route = parts({'a "b".jpg': b"no image"} | photos(1)), f"/jobs/{job.id}/predict"
    assert 'a "b".jpg' in problem(http.post(route, files=files), 422)["detail"]
    bad, *rest = http.post(route, files=files, params={"skip_unreadable": True}).json()["data"]
    assert (bad["label"], bool(bad["error"])) == (None, True)
    assert [each["label"] for each in rest] == list(COLOURS)


def test_the_format_follows_the_files_name(job, tmp_path):
    session = onnxruntime.InferenceSession(job.export(tmp_path / "model.onnx"))
    assert "green" in str(session.get_modelmeta().custom_metadata_map)


def test_only_a_job_that_succeeded_has_a_model(client, http):
    waiting = client.train("digits", type="gpu")
    route = f"/jobs/{waiting.id}"
    assert problem(http.get(f"{route}/report"), 409)["code"] == "no_model"
    assert problem(http.post(f"{route}/predict", files=parts(photos(1))), 409)["code"] == "no_model"
    refusal = problem(http.post("/jobs", json={"dataset": "digits", "parent": waiting.id}), 422)
    assert refusal["errors"][0]["field"] == "parent"


def test_a_continued_job_takes_its_parents_size_and_weights_but_not_its_images(
    client, job, tmp_path
):
    trained_on = client.dataset(job.spec["dataset"]).splits["train"]
    client.delete_dataset(job.spec["dataset"])
    more = written(tmp_path / "more", photos() | photos(30, size=(40, 24), seed=1))
    frozen = {"type": "cpu", "epochs": 1, "optimizer": {"learning_rate": 1e-9}}
    child = client.train(more, parent=job.id, validation_fraction=0.5, **frozen)
    assert child.wait().accuracy == 1
    assert (child.image, child.blocks) == (job.image, job.blocks)
    assert child.result.split_size <= 3 * (12 + 30) - trained_on


def test_a_parent_stays_while_a_job_needs_it(client, http, job):
    child = client.train(job.spec["dataset"], parent=job.id, type="gpu")
    assert problem(http.delete(f"/jobs/{job.id}"), 409)["code"] == "job_in_use"
    child.cancel()
    job.delete()
    assert child.refresh().spec["parent"] == job.id

"""The routes that serve the dashboard's files and pictures."""

import base64
import io

import numpy as np
import pytest
from PIL import Image

from tests.live_server import QUICK, problem
from tests.photos import photos

UNTRAINED = QUICK | {"optimizer": {"learning_rate": 1e-9}, "seed": 1, "epochs": 1}


def pixels(picture):
    if isinstance(picture, str):
        picture = base64.b64decode(picture.removeprefix("data:image/png;base64,"))
    return np.asarray(Image.open(io.BytesIO(picture)))


def test_the_page_comes_with_a_strict_policy_and_only_its_own_folder_is_served(http):
    for route in ("/", "/web/main.js"):
        policy = http.get(route).headers["content-security-policy"]
        assert "default-src 'none'" in policy
        assert "unsafe" not in policy
    for route in ("/web/missing.js", "/web/%2e%2e/app.py", "/web/"):
        problem(http.get(route), 404)


def test_samples_are_the_uploaded_images_a_page_of_classes_at_a_time(server, http):
    files = photos(5)
    route = f"/datasets/{server.uploaded(files)['id']}/samples"
    first = http.get(route, params={"limit": 2, "images": 3}).json()
    rest = http.get(route, params={"after": "green"}).json()
    assert (first["has_more"], rest["has_more"]) == (True, False)
    classes = first["data"] + rest["data"]
    sizes = [(each["id"], each["examples"], len(each["images"])) for each in classes]
    assert sizes == [("blue", 5, 3), ("green", 5, 3), ("red", 5, 5)]
    for each in classes:
        for image in each["images"]:
            assert image["file"].startswith(each["id"])
            assert np.array_equal(pixels(image["picture"]), pixels(files[image["file"]]))
    assert problem(http.get(route, params={"after": "pink"}), 422)["errors"][0]["field"] == "after"


def test_a_page_of_samples_is_bounded_however_many_are_asked_for(server, http):
    images = enumerate(photos(44, size=(4, 4)).values())
    dataset = server.uploaded({f"kind{n % 66}/{n}.png": content for n, content in images})["id"]
    page = http.get(f"/datasets/{dataset}/samples", params={"limit": 1000, "images": 16}).json()
    assert (len(page["data"]), page["has_more"]) == (64, True)


def test_a_large_image_is_shrunk_and_keeps_its_shape(server, http):
    dataset = server.uploaded(photos(2, size=(100, 200)), size="100x200x3")["id"]
    sample = http.get(f"/datasets/{dataset}/samples").json()["data"][0]["images"][0]
    assert pixels(sample["picture"]).shape == (48, 96, 3)


@pytest.mark.parametrize("given_test_split", [False, True])
def test_a_mistake_has_its_own_picture_however_the_job_drew_its_split(server, given_test_split):
    files, client, http = photos(), server.client, server.http
    if given_test_split:
        files = {f"train/{name}": content for name, content in files.items()}
        files |= {f"test/{name}": content for name, content in photos(4, seed=1).items()}
    dataset = server.uploaded(files)["id"]
    plain, drawn = (client.train(dataset, **UNTRAINED, validation_fraction=f) for f in (None, 0.5))
    drawn.wait()
    child = client.train(dataset, **UNTRAINED, parent=drawn.id)
    child.wait()
    asked = [(plain, {}), (child, {}), (drawn, {})] + [
        (drawn, {"split": "test"})
    ] * given_test_split
    for job, query in asked:
        report = http.get(f"/jobs/{job.id}/report").json()
        mistakes = http.get(f"/jobs/{job.id}/mistakes", params=query).json()["data"]
        for each in mistakes:
            assert np.array_equal(pixels(each.pop("picture")), pixels(files[each["file"]]))
        assert mistakes == (report["test"] if query else report)["mistakes"] != []

    other = "validation" if given_test_split else "test"
    assert other in problem(http.get(f"/jobs/{plain.id}/mistakes?split={other}"), 422)["detail"]
    client.delete_dataset(dataset)
    left = http.get(f"/jobs/{plain.id}/mistakes").json()["data"]
    assert {each["picture"] for each in left} == {None}

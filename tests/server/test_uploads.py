import io
import socket
from concurrent.futures import ThreadPoolExecutor

import httpx
import numpy as np
import psutil
import pytest
from PIL import Image

from convforge_client import UploadFailedError
from tests.live_server import ENDLESS, QUICK, LiveServer, problem, under_way, until
from tests.photos import parts, photos, written


@pytest.fixture(scope="module")
def strict(tmp_path_factory):
    """An API with low limits, and no worker."""
    limits = {"MAX_UPLOAD_MB": 3, "MAX_FILES": 40, "UPLOAD_TIMEOUT_SECONDS": 1}
    settings = {f"CONVFORGE_{name}": value for name, value in limits.items()}
    with LiveServer(tmp_path_factory.mktemp("data"), "api", **settings) as server:
        yield server


def test_an_upload_is_described_and_its_arrays_are_its_pixels(server, http):
    files = photos(size=(12, 20))
    sent = http.post("/datasets", files=parts(files | {"red/cut.png": b"\x89PNG"}))
    assert (sent.status_code, sent.json()["status"]) == (202, "processing")
    dataset = server.decoded(sent)
    assert sent.headers["location"] == f"/datasets/{dataset['id']}"
    assert dataset["class_counts"] == {"blue": 12, "green": 12, "red": 12}
    assert [dataset[side] for side in ("height", "width", "channels")] == [12, 20, 3]
    assert [each["file"] for each in dataset["skipped"]] == ["red/cut.png"]
    assert dataset in http.get("/datasets").json()["data"]
    arrays = np.load(io.BytesIO(http.get(f"/datasets/{dataset['id']}/arrays").content))
    stored = {
        (dataset["classes"][label], image.tobytes())
        for split in dataset["splits"]
        for image, label in zip(arrays[f"x_{split}"], arrays[f"y_{split}"], strict=True)
    }
    assert stored == {
        (name.split("/")[0], Image.open(io.BytesIO(content)).tobytes())
        for name, content in files.items()
    }


def test_the_same_upload_is_stored_once_and_outlasts_its_twin(server, http, client):
    files = parts(photos())

    def send(name, order=1):
        return server.decoded(http.post("/datasets", files=files[::order], data={"name": name}))

    with ThreadPoolExecutor() as pool:
        [first] = {each["id"] for each in pool.map(send, ["one"] * 4)}
    renamed, reordered = send("two"), send("three", -1)
    until(lambda: len(server.dataset_files()) == 1)
    client.delete_dataset(first)
    client.delete_dataset(reordered["id"])
    assert client.train("two", **QUICK).wait().split_size == renamed["splits"]["validation"]
    client.delete_dataset("two")
    until(lambda: not server.dataset_files())


def test_a_name_stands_for_its_latest_upload(client, tmp_path):
    folders = [written(tmp_path / str(seed), photos(seed=seed)) for seed in (0, 1)]
    for folder in (*folders, folders[0]):
        dataset = client.upload(folder, name="pets")
        assert client.train("pets", type="gpu").spec["dataset"] == dataset.id


@pytest.mark.parametrize(("size", "shape"), [("8", (8, 8, 3)), ("6x10x1", (6, 10, 1))])
def test_another_size_is_another_dataset(client, tmp_path, size, shape):
    client.upload(written(tmp_path, photos()))
    dataset = client.upload(tmp_path, size=size)
    assert (dataset.height, dataset.width, dataset.channels) == shape


def test_a_failed_upload_keeps_only_its_reason_until_the_next_try(server, http, client):
    sent = http.post("/datasets", files=parts({"pets.zip": b"PK\x03\x04 and no more"}))
    dataset = server.decoded(sent)
    assert (dataset["status"], dataset["name"]) == ("failed", "pets")
    assert "pets.zip" in dataset["error"]["message"]
    until(lambda: not server.dataset_files())
    refusal = problem(http.post("/jobs", json={"dataset": dataset["id"]}), 409)
    assert dataset["error"]["message"] in refusal["detail"]
    server.uploaded(photos(), name="pets")
    assert [each.status for each in client.datasets() if not each.built_in] == ["ready"]


def test_uploads_pass_a_running_job_whose_dataset_cannot_be_deleted(server, http, client, tmp_path):
    job = under_way(client.train(written(tmp_path / "a", photos()), **ENDLESS))
    assert client.upload(written(tmp_path / "b", photos(seed=1))).status == "ready"
    route = f"/datasets/{job.spec['dataset']}"
    assert job.id in problem(http.delete(route), 409)["detail"]
    worker = psutil.Process(server.ready_worker().pid)
    job.cancel()
    assert http.delete(route).status_code == 204
    if psutil.LINUX:  # the worker gives the disk space back
        until(lambda: not any(".images." in each.path for each in worker.memory_maps()))


@pytest.mark.parametrize(
    ("request_fields", "words"),
    [
        ({"json": {}}, "files: Send multipart/form-data"),
        ({"files": {"file": ("a.png", b"x")}}, "file: Unknown field. The form takes: files"),
        ({"files": {"files": (None, b"./photos")}}, "files=@PATH"),
        ({"files": {"name": (None, b"pets")}}, "at least one file"),
        *[
            ({"files": {"files": ("a.png", b"x")}, "data": {field: value}}, f"{field}: ")
            for field, value in [
                ("size", "0"),
                ("size", "9x9x2"),
                ("size", "²"),
                ("name", "x" * 201),
            ]
        ],
        *[
            (
                {"content": body, "headers": {"Content-Type": "multipart/form-data; boundary=b"}},
                said,
            )
            for body, said in [
                (
                    b'--b\r\nContent-Disposition: form-data; name="files"; filename="a"\r\n\r\nx',
                    "ends",
                ),
                (b"--b\r\n\x00\r\n", "malformed"),
            ]
        ],
    ],
)
def test_a_malformed_upload_is_refused(strict, request_fields, words):
    assert words in problem(strict.http.post("/datasets", **request_fields), 422)["detail"]
    assert strict.dataset_files() == []


@pytest.mark.parametrize(
    ("files", "chunked", "words"),
    [
        ({"big.zip": bytes(3_000_001)}, False, "3,000,000 bytes"),
        ({"big.zip": bytes(3_000_001)}, True, "3,000,000 bytes"),
        (photos(14), False, "40 files"),
    ],
    ids=["declared", "streamed", "files"],
)
def test_an_upload_past_a_limit_is_refused(strict, tmp_path, files, chunked, words):
    form = httpx.Request("POST", strict.url, files=parts(files))
    content = iter([form.read()]) if chunked else form.read()
    headers = {"Content-Type": form.headers["Content-Type"]}
    refusal = problem(strict.http.post("/datasets", content=content, headers=headers), 413)
    assert words in refusal["detail"]
    assert strict.dataset_files() == []
    with pytest.raises(UploadFailedError, match=words):
        strict.client.upload(written(tmp_path, files))


@pytest.mark.parametrize("stalls", [False, True])
def test_an_abandoned_upload_leaves_nothing(strict, stalls):
    with strict.half_an_upload() as connection:
        if stalls:
            assert connection.recv(100).startswith(b"HTTP/1.1 408")
        else:
            connection.shutdown(socket.SHUT_RDWR)
    until(lambda: not strict.dataset_files())
    assert not (strict.data_dir / "server.log").exists()


@pytest.mark.skipif(not psutil.LINUX, reason="limits another process's files")
def test_an_upload_that_cannot_be_written_is_refused_and_leaves_nothing(server, http):
    api = psutil.Process(server.process.pid)
    soft, hard = api.rlimit(psutil.RLIMIT_FSIZE)
    api.rlimit(psutil.RLIMIT_FSIZE, (2 * 10**7, hard))
    try:
        response = http.post("/datasets", files=parts({"big.zip": bytes(3 * 10**7)}))
    finally:
        api.rlimit(psutil.RLIMIT_FSIZE, (soft, hard))
    assert problem(response, 507)["code"] == "storage_failed"
    until(lambda: not server.dataset_files())


def test_a_waiting_upload_says_why_and_can_be_deleted(strict):
    dataset = strict.http.post("/datasets", files=parts(photos())).json()
    assert "convforge-server worker --type dataset" in dataset["progress"]["waiting"]
    refusal = problem(strict.http.post("/jobs", json={"dataset": dataset["id"]}), 409)
    assert refusal["code"] == "dataset_not_ready"
    strict.client.delete_dataset(dataset["id"])
    assert strict.dataset_files() == []

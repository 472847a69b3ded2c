import json
import re
from concurrent.futures import ThreadPoolExecutor

import psutil


def test_datasets_are_described_without_being_loaded(http):
    first = http.get("/datasets", params={"limit": 2}).json()
    rest = http.get("/datasets", params={"after": first["data"][-1]["id"]}).json()
    assert (first["has_more"], rest["has_more"]) == (True, False)
    assert [each["id"] for each in first["data"]] == ["cifar10", "digits"]
    assert rest["data"][1:] == [http.get("/datasets/mnist").json()]
    assert rest["data"][1]["splits"] == {"train": 60_000, "test": 10_000}


def test_a_worker_is_a_process_of_its_own(server):
    worker = server.ready_worker()
    assert psutil.Process(worker.pid).ppid() == server.process.pid
    assert (worker.type, worker.jobs) == ("cpu", [])
    assert "thread" in worker.device


def test_the_openapi_document_is_whole_and_its_examples_are_accepted(http):
    document = http.get("/openapi.json").json()
    referenced = set(re.findall(r'#/components/schemas/([^"]+)', json.dumps(document)))
    assert "Problem" in referenced
    assert referenced <= set(document["components"]["schemas"])
    body = document["paths"]["/jobs"]["post"]["requestBody"]["content"]["application/json"]
    statuses = [
        http.post("/jobs", json=example["value"] | {"type": "gpu"}).status_code
        for example in body["examples"].values()
    ]
    assert statuses == [201, 201, 201]


def test_requests_that_come_together_unpack_a_built_in_dataset_once(services):
    with ThreadPoolExecutor(4) as threads:
        first, *rest = threads.map(services.arrays.shared, ["digits"] * 4)
    assert all(each is first for each in [*rest, services.arrays.browse("digits")])

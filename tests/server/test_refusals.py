import socket

import pytest

from convforge_server.api import MAX_HEADER_BYTES
from convforge_server.guard import MAX_BODY_BYTES
from tests.live_server import problem

JSON = {"Content-Type": "application/json"}
CONV = {"type": "conv", "filters": 8}


@pytest.mark.parametrize(
    ("fields", "field", "words"),
    [
        ({"dataset": "digit"}, "dataset", "Choose from: digits"),
        ({"dataset": "../digits"}, "dataset", "no dataset"),
        ({"epoch": 3}, "epoch", "Did you mean 'epochs'?"),
        ({"optimizer": {"learningrate": 1}}, "optimizer.learningrate", "'learning_rate'"),
        ({"learning_rate": 1}, "learning_rate", "Did you mean 'optimizer.learning_rate'?"),
        ({"flip": True}, "flip", "Did you mean 'augment.flip'?"),
        ({"optimizer": "sgd"}, "optimizer", "object"),
        ({"epochs": "5"}, "epochs", "integer"),
        ({"epochs": 0}, "epochs", "greater than"),
        ({"priority": 10**30}, "priority", "less than"),
        ({"type": "tpu"}, "type", "'gpu' or 'cpu'"),
        ({"name": "x" * 201}, "name", "200"),
        ({"model": "papr"}, "model", "'paper'"),
        ({"model": 5}, "model", "list of blocks"),
        ({"model": [CONV, {"filters": 8}]}, "model.1", '"conv"'),
        ({"model": [CONV, CONV | {"kernel": 9}]}, "model.1.kernel", "7"),
        ({"model": [CONV | {"filter": 9}]}, "model.0.filter", "'filters'"),
        ({"model": [CONV] * 4}, "model.3", "leaves nothing"),
        ({"model": [{"type": "dense", "units": 8192}] * 3}, "model.2", "limit"),
        ({"model": [CONV | {"pool": 1}] * 33}, "model", "32"),
    ],
)
def test_a_bad_job_is_refused_by_field(http, client, fields, field, words):
    body = problem(http.post("/jobs", json={"dataset": "digits"} | fields), 422)
    assert [error["field"] for error in body["errors"]] == [field]
    assert body["detail"].startswith(f"{field}: ")
    assert words in body["detail"]
    assert not list(client.jobs())


@pytest.mark.parametrize(
    ("content", "headers", "words"),
    [
        (b"{}", JSON, "dataset: Field required"),
        (b"", JSON, "JSON object"),
        (b"[]", JSON, "JSON object"),
        (b'{"dataset": "digits"}', {}, "Content-Type"),
        (b'{"dataset": ', JSON, "Not valid JSON"),
        (b'{"dataset": "digits", "warmup": NaN}', JSON, "warmup"),
        (b'{"dataset": "digits", "name": "\\ud800"}', JSON, "name"),
        (b'{"dataset": "digits", "\\ud800": 1}', JSON, "body"),
    ],
)
def test_a_malformed_body_is_explained(http, content, headers, words):
    body = problem(http.post("/jobs", content=content, headers=headers), 422)
    assert words in body["detail"]


@pytest.mark.parametrize("chunked", [False, True])
def test_a_body_over_the_limit_is_refused(http, chunked):
    content = b" " * (MAX_BODY_BYTES + 1)
    response = http.post("/jobs", content=iter([content]) if chunked else content, headers=JSON)
    assert problem(response, 413)["code"] == "body_too_large"


def test_headers_over_the_limit_are_refused_before_they_end(server):
    with socket.create_connection(("127.0.0.1", server.port), timeout=30) as connection:
        connection.sendall(b"GET /jobs HTTP/1.1\r\nX: ".ljust(MAX_HEADER_BYTES + 1, b"a"))
        assert connection.recv(100).startswith(b"HTTP/1.1 400")


@pytest.mark.parametrize(
    ("request_line", "status", "code"),
    [
        ("GET /jobs/none", 404, "job_not_found"),
        ("GET /jobs/none/events", 404, "job_not_found"),
        ("GET /jobs/none/model", 404, "job_not_found"),
        ("POST /jobs/none/cancel", 404, "job_not_found"),
        ("DELETE /jobs/none", 404, "job_not_found"),
        ("GET /datasets/none", 404, "dataset_not_found"),
        ("GET /datasets/none/arrays", 404, "dataset_not_found"),
        ("GET /datasets/mnist/arrays", 503, "dataset_unavailable"),
        ("DELETE /datasets/none", 404, "dataset_not_found"),
        ("DELETE /datasets/digits", 409, "dataset_built_in"),
        ("GET /jobs/none/report", 404, "job_not_found"),
        ("POST /jobs/none/predict", 404, "job_not_found"),
        ("GET /none", 404, "route_not_found"),
        ("PUT /jobs", 405, "method_not_allowed"),
        ("GET /jobs?limit=0", 422, "invalid_request"),
        ("GET /jobs?status=done", 422, "invalid_request"),
    ],
)
def test_every_error_is_a_problem_with_a_code(http, request_line, status, code):
    assert problem(http.request(*request_line.split()), status)["code"] == code


@pytest.mark.parametrize(
    ("headers", "code"),
    [
        ({"Host": "site.example"}, "forbidden_host"),
        ({"Host": "localhost.site.example"}, "forbidden_host"),
        ({"Host": "[::"}, "forbidden_host"),
        ({"Origin": "https://site.example"}, "forbidden_origin"),
        ({"Origin": "http://127.0.0.1:1"}, "forbidden_origin"),
        ({"Origin": "null"}, "forbidden_origin"),
        ({"Sec-Fetch-Site": "cross-site", "Sec-Fetch-Dest": "script"}, "forbidden_origin"),
    ],
)
def test_other_sites_pages_are_kept_out(http, client, headers, code):
    assert (
        problem(http.post("/jobs", json={"dataset": "digits"}, headers=headers), 403)["code"]
        == code
    )
    assert not list(client.jobs())


@pytest.mark.parametrize(
    "headers",
    [
        {"Host": "localhost:9000", "Origin": "http://localhost:9000"},
        {"Host": "[::1]:9000"},
        {"Sec-Fetch-Site": "cross-site", "Sec-Fetch-Dest": "document"},
    ],
)
def test_the_servers_own_pages_and_links_to_it_are_let_in(http, headers):
    assert http.get("/health", headers=headers).json()["status"] == "ok"

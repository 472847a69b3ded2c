from concurrent.futures import ThreadPoolExecutor

import httpx
import numpy as np
import pytest

from tests.live_server import QUICK, LiveServer, problem
from tests.photos import parts, photos

WAITS = {"dataset": "digits", "type": "gpu"}


def test_a_user_may_queue_only_so_many_jobs(site):
    user = site.user()
    first = user.client.train(**WAITS, idempotency_key="k").pause()
    with ThreadPoolExecutor(8) as pool:
        answers = list(pool.map(lambda _: user.http.post("/jobs", json=WAITS), range(16)))
    assert sorted(answer.status_code for answer in answers) == [201] * 4 + [429] * 12
    refusal = problem(user.http.post("/jobs", json=WAITS), 429)
    assert (refusal["code"], "5 jobs" in refusal["detail"]) == ("queue_limit", True)
    assert user.http.get("/me").json()["queued_jobs"] == 5
    assert user.http.get("/limits").json()["queued_jobs"] == 5

    assert user.client.train(**WAITS, idempotency_key="k").id == first.id
    assert site.user().client.train(**WAITS)
    first.cancel()
    assert user.client.train(**WAITS)


@pytest.mark.parametrize("chunked", [False, True])
def test_an_upload_past_the_storage_limit_is_refused(site, chunked):
    user = site.user()
    form = httpx.Request("POST", site.url, files=parts({"big.zip": bytes(3 * 10**6)}))
    content = iter([form.read()]) if chunked else form.read()
    headers = {"Content-Type": form.headers["Content-Type"]}
    answer = user.http.post("/datasets", content=content, headers=headers)
    assert problem(answer, 429)["code"] == "storage_limit"
    assert user.http.get("/me").json()["stored_bytes"] == 0


def test_an_upload_that_decodes_past_the_storage_limit_fails(site):
    user = site.user()
    sent = user.http.post("/datasets", files=parts(photos()), data={"size": "128"})
    assert LiveServer.decoded(user, sent)["error"]["code"] == "storage_limit"
    assert user.http.get("/me").json()["stored_bytes"] == 0


def test_models_count_as_stored_until_they_are_deleted(site):
    user = site.user()
    wide = QUICK | {"model": [{"type": "dense", "units": 4096}], "epochs": 1}
    job = user.client.train("digits", **wide)
    job.wait()
    assert user.http.get("/me").json()["stored_bytes"] > 4096 * 64 * np.float32().itemsize
    assert problem(user.http.post("/jobs", json=WAITS), 429)["code"] == "storage_limit"
    job.delete()
    assert user.client.train(**WAITS)

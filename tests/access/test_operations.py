"""Metrics, the health check, and a database that is lost or full."""

import psutil
import pytest
from prometheus_client.parser import text_string_to_metric_families

from convforge_client import UnavailableError
from tests.live_server import LiveServer, problem, until


def metrics(http):
    families = text_string_to_metric_families(http.get("/metrics").text)
    return {
        (sample.name.removeprefix("convforge_"), *sample.labels.values()): sample.value
        for family in families
        for sample in family.samples
    }


def test_metrics_count_jobs_workers_and_requests_for_admins_alone(site):
    owner = site.owner
    until(lambda: metrics(site.admin.http)["workers", "ready", "cpu"] == 1)
    before = metrics(site.admin.http)
    owner.client.train("digits", type="gpu").refresh()
    after = metrics(site.admin.http)
    requests = ("http_request_duration_seconds_count", "GET", "/jobs/{job_id}", "200")
    for key in (("jobs", "queued", "gpu"), requests):
        assert after[key] == before[key] + 1
    assert after["database_up",] == 1
    assert after["queue_wait_seconds", "gpu"] > 0
    assert after["stored_bytes", "jobs"] > 0
    assert problem(owner.http.get("/metrics"), 403)["code"] == "admin_required"


def test_a_lost_database_gives_clear_errors_until_it_is_back(postgres, tmp_path):
    settings = {"DATABASE_URL": postgres.new_database(), "STORAGE_URL": tmp_path / "shared"}
    settings = {f"CONVFORGE_{name}": value for name, value in settings.items()}
    with LiveServer(tmp_path / "data", "api", **settings) as server:
        job, http = server.client.train("digits"), server.http
        postgres.stop()
        try:
            for path in ("/health", "/jobs", f"/jobs/{job.id}/events", "/workers", "/datasets"):
                assert problem(http.get(path), 503)["code"] == "database_unavailable"
            unchecked = http.get("/models", headers={"Authorization": "Bearer cf_0"})
            assert str(postgres.port) not in problem(unchecked, 503)["detail"]
            with pytest.raises(UnavailableError, match="Try again"):
                server.client.train("digits")
            assert metrics(http)["database_up",] == 0
        finally:
            postgres.start()
        assert http.get("/health").json()["status"] == "ok"
        assert [each.id for each in server.client.jobs()] == [job.id]


@pytest.mark.skipif(not psutil.LINUX, reason="limits another process's files")
def test_a_database_that_cannot_grow_refuses_jobs_and_one_that_is_gone_is_noticed(tmp_path):
    with LiveServer(tmp_path, "api") as server:
        job = server.client.train("digits")
        api = psutil.Process(server.process.pid)
        soft, hard = api.rlimit(psutil.RLIMIT_FSIZE)
        api.rlimit(psutil.RLIMIT_FSIZE, (1, hard))
        refusal = server.http.post("/jobs", json={"dataset": "digits"})
        listed = [each.id for each in server.client.jobs()]
        api.rlimit(psutil.RLIMIT_FSIZE, (soft, hard))
        assert problem(refusal, 507)["code"] == "storage_failed"
        assert listed == [job.id]
        assert server.client.train("digits").progress.jobs_ahead == 1
        (tmp_path / "convforge.sqlite").unlink()
        assert problem(server.http.get("/health"), 503)["code"] == "database_unavailable"

from httpx_sse import connect_sse

from convforge_server.streams import BATCH
from tests.live_server import ENDLESS, QUICK


def read(http, job, **headers):
    with connect_sse(http, "GET", f"/jobs/{job.id}/events", headers=headers) as source:
        return [(int(event.id), event.event, event.json()) for event in source.iter_sse()]


def test_a_stream_tells_the_whole_job_in_order(http, client):
    job = client.train("digits", **QUICK)
    events = read(http, job)
    job.refresh()
    statuses = [data["status"] for _, kind, data in events if kind == "status"]
    assert [number for number, _, _ in events] == list(range(1, len(events) + 1))
    assert statuses == ["queued", "running", "succeeded"]
    assert events[2][1] == "progress"
    assert [data for _, kind, data in events if kind == "epoch"] == job.json["history"]
    assert events[-1][2]["result"] == job.json["result"]


def test_a_stream_replays_from_the_last_event_id(http, client):
    job = client.train("digits", **QUICK | {"model": [], "epochs": BATCH + 1, "batch_size": 2048})
    live = read(http, job)
    assert len(live) > BATCH
    for seen in (0, 3, len(live)):
        assert read(http, job, **{"Last-Event-ID": str(seen)}) == live[seen:]


def test_epochs_arrive_while_the_job_runs_and_a_cancel_ends_the_stream(http, client):
    job = client.train("digits", **ENDLESS)
    with connect_sse(http, "GET", f"/jobs/{job.id}/events") as source:
        events = source.iter_sse()
        next(event for event in events if event.event == "epoch")
        assert job.refresh().status == "running"
        job.cancel()
        assert list(events)[-1].json()["status"] == "cancelled"


def test_jobs_and_events_still_flow_when_no_bell_rings(server, http, client):
    server.ready_worker()
    bells = server.data_dir / "bells"
    hidden = bells.rename(server.data_dir / "hidden")
    try:
        assert read(http, client.train("digits", **QUICK))[-1][2]["status"] == "succeeded"
    finally:
        hidden.rename(bells)

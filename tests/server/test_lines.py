import random

import pytest

from convforge_server.errors import QuotaError
from convforge_server.queue import Attempt
from convforge_server.records import LOCAL_ADMIN, JobSpec
from convforge_server.store import quotas
from convforge_server.submission import submit


@pytest.mark.parametrize("kept", [False, True])
def test_each_job_knows_its_place_whether_the_line_is_read_or_kept(any_services, monkeypatch, kept):
    def add():
        kind, priority = choices.choice(["cpu", "gpu"]), choices.randrange(3)
        spec = JobSpec(dataset="digits", type=kind, priority=priority)
        return submit(any_services, LOCAL_ADMIN, spec, None)

    choices = random.Random(1)
    running = add()
    any_services.jobs.start(Attempt(running.id, 1), "worker")
    any_services.jobs.pause(add().id)
    if kept:
        monkeypatch.setattr(quotas, "MANY_ROWS", 0)
        monkeypatch.setattr(quotas, "SECONDS_KEPT_PER_ROW", 1000)
    in_order = sorted([add() for _ in range(30)], key=lambda job: -job.spec.priority)

    listed = any_services.queries.page(None, ["queued"], None, 100).data
    places = {job.id: job.progress.jobs_ahead for job in listed}
    for kind in ("cpu", "gpu"):
        found = [places[job.id] for job in in_order if job.type == kind]
        assert found == [place + (running.type == kind) for place in range(len(found))]
    with pytest.raises(QuotaError), any_services.queries.lines.admitting(LOCAL_ADMIN.user, 31):
        pass
    assert any_services.queries.lines.of(LOCAL_ADMIN.user).waiting == 31

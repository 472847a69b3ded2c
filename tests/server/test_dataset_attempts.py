"""The rules that keep an upload and its files right when a process is killed or overtaken."""

import os

import pytest
from sqlalchemy import event

from convforge_engine.cpu.device import Cpu
from convforge_server.datasets import NewDataset
from convforge_server.errors import InvalidError
from convforge_server.jobs import MAX_WORKERS_LOST
from convforge_server.queue import Attempt
from convforge_server.records import LOCAL_ADMIN, LOCAL_OWNER, JobSpec
from convforge_server.submission import submit
from convforge_server.upload import SPOOL, Manifest, Part
from convforge_server.worker.datasets import RecentDatasets
from convforge_server.worker.decoder import Decoder
from convforge_server.worker.runner import Runner
from tests.live_server import QUICK
from tests.photos import photos


def queue_upload(services):
    with services.scratch.folder() as scratch:
        (folder := scratch / "upload").mkdir()
        with (folder / SPOOL).open("wb") as spool:
            parts = [Part(name, spool.tell(), spool.write(png)) for name, png in photos().items()]
        Manifest(size=None, parts=parts).write(folder)
        return services.datasets.create(NewDataset(LOCAL_OWNER, "pets", "sha256"), folder).id


def delete(services, key):
    services.datasets.delete(services.dataset_queries.row(key))


def stored(services):
    folders = [
        services.settings.data_dir / name for name in ("files/uploads", "files/datasets", "scratch")
    ]
    return [path for folder in folders for path in folder.rglob("*") if path.is_file()]


def before(monkeypatch, owner, method, action):
    original = getattr(owner, method)
    monkeypatch.setattr(owner, method, lambda *given: (action(), original(*given))[1])


@pytest.mark.parametrize("moment", ["report", "succeed"])
def test_an_upload_deleted_while_it_is_decoded_leaves_nothing(services, monkeypatch, moment):
    dataset_id = queue_upload(services)
    before(monkeypatch, services.datasets, moment, lambda: delete(services, dataset_id))
    Decoder(services).run(Attempt(dataset_id, 1))
    assert stored(services) == []


def test_an_upload_that_kills_its_workers_fails_and_leaves_nothing(services):
    dataset_id = queue_upload(services)
    for number in range(1, MAX_WORKERS_LOST + 1):
        assert stored(services)
        services.datasets.requeue(Attempt(dataset_id, number), worker_lost=True)
    assert services.dataset_queries.get(dataset_id).error.code == "worker_lost"
    assert stored(services) == []


def test_no_job_is_queued_on_a_dataset_deleted_meanwhile(services, monkeypatch):
    Decoder(services).run(Attempt(queue_upload(services), 1))
    before(monkeypatch, services.jobs, "create", lambda: delete(services, "pets"))
    with pytest.raises(InvalidError, match="no dataset"):
        submit(services, LOCAL_ADMIN, JobSpec(dataset="pets"), None)


def test_a_sweep_spares_work_under_way(services):
    with services.scratch.folder() as folder:
        (folder / "busy").touch()
        services.sweep()
        assert stored(services) == [folder / "busy"]


def test_every_file_is_on_the_disk_before_a_commit_points_to_it(services, monkeypatch):
    synced, unsynced, store = set(), set(), services.settings.data_dir / "files"
    monkeypatch.setattr(os, "fsync", lambda descriptor: synced.add(os.fstat(descriptor).st_ino))

    @event.listens_for(services.database, "commit")
    def check(_):
        files = [path for path in store.glob("*/*/*") if path.is_file()]
        needed = [path for file in files for path in (file, file.parent, file.parent.parent)]
        unsynced.update(path for path in needed if path.stat().st_ino not in synced)

    Decoder(services).run(Attempt(queue_upload(services), 1))
    job = submit(services, LOCAL_ADMIN, JobSpec.model_validate({"dataset": "pets"} | QUICK), None)
    Runner(services, "worker", Cpu(), RecentDatasets(services)).run(Attempt(job.id, 1))
    assert services.queries.get(job.id).status == "succeeded"
    assert unsynced == set()

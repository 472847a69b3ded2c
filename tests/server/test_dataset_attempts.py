"""The rules that keep an upload and its files right when a process is killed or overtaken."""

import os
import threading
from concurrent.futures import ThreadPoolExecutor, wait

import pytest
from sqlalchemy import event

from convforge_engine.cpu.device import Cpu
from convforge_server.datasets import NewDataset
from convforge_server.errors import InvalidError
from convforge_server.ids import first_id_at, new_id
from convforge_server.jobs import MAX_WORKERS_LOST
from convforge_server.queue import Attempt
from convforge_server.records import LOCAL_ADMIN, LOCAL_OWNER, Caller, JobSpec
from convforge_server.submission import submit
from convforge_server.upload import SPOOL, Manifest, Part
from convforge_server.worker.datasets import RecentDatasets
from convforge_server.worker.decoder import Decoder
from convforge_server.worker.runner import Runner
from tests.live_server import QUICK
from tests.photos import photos


@pytest.fixture(params=["sqlite", "postgresql and s3"])
def anywhere(request, open_services, tmp_path):
    if request.param == "sqlite":
        return open_services(tmp_path)
    postgres, s3 = map(request.getfixturevalue, ("postgres", "s3"))
    return open_services(
        tmp_path, CONVFORGE_DATABASE_URL=postgres.new_database(), **s3.new_bucket()
    )


def queue_upload(services, owner=LOCAL_OWNER, name="pets", files=None):
    files, sha256 = (files, name) if files else (photos(), "sha256")
    with services.scratch.folder() as scratch:
        (folder := scratch / "upload").mkdir()
        with (folder / SPOOL).open("wb") as spool:
            parts = [Part(file, spool.tell(), spool.write(png)) for file, png in files.items()]
        Manifest(size=None, parts=parts).write(folder)
        return services.datasets.create(NewDataset(owner, name, sha256), folder).id


def decoded(services, *naming):
    Decoder(services).run(Attempt(dataset_id := queue_upload(services, *naming), 1))
    return dataset_id


def images(services, dataset_id):
    return RecentDatasets(services).get(dataset_id).splits["train"].images


def delete(services, key):
    services.datasets.delete(services.dataset_queries.row(key))


def stored(services):
    files, scratch = services.files, services.settings.data_dir / "scratch"
    keys = filter(files.exists, files.keys("uploads") | files.keys("datasets"))
    return [*keys, *scratch.glob("*/*")]


def before(monkeypatch, owner, method, action):
    original = getattr(owner, method)
    monkeypatch.setattr(
        owner, method, lambda *given, **named: (action(), original(*given, **named))[1]
    )


@pytest.mark.parametrize("moment", ["report", "store_arrays", "succeed"])
def test_an_upload_deleted_while_it_is_decoded_leaves_nothing(anywhere, monkeypatch, moment):
    dataset_id = queue_upload(anywhere)
    before(monkeypatch, anywhere.datasets, moment, lambda: delete(anywhere, dataset_id))
    Decoder(anywhere).run(Attempt(dataset_id, 1))
    assert stored(anywhere) == []


def test_arrays_last_as_long_as_one_of_their_owners_rows_and_are_never_anothers(anywhere):
    first, others = decoded(anywhere, "ann"), decoded(anywhere, "bob")
    twin = queue_upload(anywhere, "ann", "again")
    assert len(stored(anywhere)) == 2
    delete(anywhere, first)
    assert (images(anywhere, twin) == (kept := images(anywhere, others))).all()
    delete(anywhere, twin)
    assert len(stored(anywhere)) == 1
    assert (images(anywhere, others) == kept).all()


def test_the_same_images_are_stored_once_whatever_their_files_are_called(any_services):
    for name in ("one", "two"):
        files = photos() | {"red/\0.png": b"damaged"}
        Decoder(any_services).run(Attempt(queue_upload(any_services, "ann", name, files), 1))
        assert any_services.dataset_queries.get(name, Caller("ann", admin=False)).status == "ready"
    assert len(stored(any_services)) == 1


def test_sweeps_at_every_step_of_an_upload_take_nothing_that_it_needs(anywhere, monkeypatch):
    before(monkeypatch, anywhere.datasets, "_writing", anywhere.sweep)
    before(monkeypatch, anywhere.datasets, "report", anywhere.sweep)
    assert len(images(anywhere, decoded(anywhere)))


def test_a_sweep_removes_only_what_killed_processes_left(anywhere):
    files, kept = anywhere.files, decoded(anywhere)
    job = submit(anywhere, LOCAL_ADMIN, JobSpec(dataset="digits"), None)
    left = [f"uploads/{first_id_at(0)}", f"uploads/{kept}", f"datasets/{kept}-2", "jobs/gone"]
    wanted = [f"uploads/{new_id()}", f"jobs/{job.id}"]
    for key in left + wanted:
        files.write(f"{key}/file", b"content")
    anywhere.sweep()
    assert list(filter(files.exists, left + wanted)) == wanted
    assert len(images(anywhere, kept))


def test_uploading_again_replaces_arrays_that_the_store_has_lost(services):
    services.files.delete(services.arrays.key(decoded(services)))
    assert len(images(services, decoded(services)))


def test_an_upload_outlasts_restarts_of_the_database(
    open_services, postgres, tmp_path, monkeypatch
):
    services = open_services(tmp_path, CONVFORGE_DATABASE_URL=postgres.new_database())
    starting = threading.Timer(0.1, postgres.start)
    before(
        monkeypatch, services.datasets, "store_arrays", lambda: (postgres.stop(), starting.start())
    )
    dataset_id = decoded(services)
    starting.join()
    assert len(images(services, dataset_id))


def test_a_deletion_waits_for_a_job_that_is_being_queued_on_it(any_services, monkeypatch):
    services, dataset_id, deletions = any_services, decoded(any_services), []

    def race():
        deletions.append(pool.submit(delete, services, dataset_id))
        assert not wait(deletions, timeout=0.2).done

    before(monkeypatch, services.queue, "add_all", race)
    with ThreadPoolExecutor() as pool:
        submit(services, LOCAL_ADMIN, JobSpec(dataset=dataset_id), None)
    assert deletions[0].exception().code == "dataset_in_use"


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

"""What processes on different machines share: PostgreSQL, and a folder or S3."""

import select
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import pytest
from sqlalchemy.exc import IntegrityError

from convforge_engine.data import stored
from convforge_engine.data.ingest import ingest
from convforge_engine.data.members import Member
from convforge_engine.errors import DatasetError
from convforge_server.errors import StartupError
from convforge_server.pictures import class_samples
from convforge_server.postgres_bell import PostgresBell
from convforge_server.queue import Attempt, Entry
from convforge_server.settings import read_settings
from convforge_server.store.batches import Batches
from convforge_server.store.database import open_postgres
from convforge_server.store.inserts import insert_and_read
from convforge_server.store.tables import datasets
from tests.backends import free_ports
from tests.live_server import ENDLESS, QUICK, LiveServer, under_way, until
from tests.photos import photos, written


def test_servers_start_together_and_each_serves_the_others_jobs(postgres, tmp_path):
    shared = {"CONVFORGE_DATABASE_URL": postgres.new_database()}
    shared["CONVFORGE_STORAGE_URL"] = tmp_path / "shared"
    with ExitStack() as stack, ThreadPoolExecutor() as pool:

        def start(command):
            return stack.enter_context(LiveServer(tmp_path / command, command, **shared))

        api, whole = pool.map(start, ["api", "run"])
        blocker = under_way(api.client.train("digits", **ENDLESS))
        job = whole.client.train("digits", **QUICK)
        with api.http.stream("GET", f"/jobs/{job.id}/events") as stream:
            postgres.restart()
            blocker.cancel()
            numbers = [int(line[3:]) for line in stream.iter_lines() if line.startswith("id:")]
        assert numbers == list(range(1, len(numbers) + 1))
        finished = api.http.get(f"/jobs/{job.id}").json()
        assert (finished["status"], len(finished["history"])) == ("succeeded", QUICK["epochs"])
        assert api.http.get(f"/jobs/{job.id}/model").status_code == 200


def test_a_bell_reaches_other_machines_even_after_a_restart(postgres):
    url = open_postgres(postgres.new_database()).url
    here, there = PostgresBell(url), PostgresBell(url)

    def hear(word):
        until(lambda: select.select([listener], [], [], 0)[0] and word in listener.take(), word)

    with there.listen("news") as listener:
        for word in ("before", "after"):
            hear("connected")
            here.ring("other", "unheard")
            here.ring("news", word)
            assert listener.take() == {word}
            if word == "before":
                postgres.restart()


@pytest.mark.parametrize("place", ["folder", "s3"])
def test_a_store_keeps_files_and_folders_apart_by_key(request, open_services, tmp_path, place):
    settings = request.getfixturevalue("s3").new_bucket() if place == "s3" else {}
    files = open_services(tmp_path, **settings).files
    for key in ("jobs/a/one", "jobs/a/one-more", "jobs/ab/one"):
        files.write(key, key.encode())
    assert files.keys("jobs") == {"jobs/a", "jobs/ab"}
    files.delete("jobs/a/one")
    assert files.keys("jobs/a") == {"jobs/a/one-more"}
    for _ in range(2):
        files.delete("jobs/a")
    assert (files.exists("jobs/a"), files.keys("jobs/a")) == (False, set())
    assert files.read("jobs/ab/one") == b"jobs/ab/one"
    with pytest.raises(FileNotFoundError):
        files.read("jobs/a/one")


def test_a_few_pictures_come_from_s3_without_the_rest(s3, open_services, tmp_path, monkeypatch):
    folder = written(tmp_path / "photos", files := photos(40))
    members = [Member(name, folder / name, 0, len(content)) for name, content in files.items()]
    ingest(members, tmp_path / "arrays")
    services, whole = open_services(tmp_path, **s3.new_bucket()), stored.load(tmp_path / "arrays")
    services.files.move_in(tmp_path / "arrays", "datasets/a")
    fetched, filesystem = [], services.files._filesystem
    call = filesystem._call_s3

    async def metered(method, *arguments, **options):
        answer = await call(method, *arguments, **options)
        fetched.append(answer["ContentLength"] if method == "get_object" else 0)
        return answer

    monkeypatch.setattr(filesystem, "_call_s3", metered)
    assert class_samples(services.arrays.browse("datasets/a"), 1, 3) == class_samples(whole, 1, 3)
    assert 0 < sum(fetched) < whole.splits["train"].images.nbytes / 5
    services.files.delete("datasets/a/train.images.npy")
    with pytest.raises(DatasetError, match="missing or damaged"):
        class_samples(services.arrays.browse("datasets/a"), 1, 3)


def test_a_store_is_used_only_with_its_own_database(open_services, postgres, tmp_path):
    database = {"CONVFORGE_DATABASE_URL": postgres.new_database()}
    store = {"CONVFORGE_STORAGE_URL": tmp_path / "shared"}
    open_services(tmp_path / "first", **database, **store)
    with pytest.raises(StartupError, match="files are not in"):
        open_services(tmp_path / "second", **database)
    with pytest.raises(StartupError, match="belong to another database"):
        open_services(tmp_path / "third", **store)


def test_a_folder_of_someone_elses_files_is_not_taken_over(open_services, tmp_path):
    (tmp_path / "datasets" / "precious").mkdir(parents=True)
    with pytest.raises(StartupError, match="not this database's"):
        open_services(tmp_path / "data", CONVFORGE_STORAGE_URL=tmp_path)


def test_wrong_keys_and_addresses_are_named_without_any_secret(
    open_services, postgres, s3, tmp_path
):
    closed = f"127.0.0.1:{free_ports(1)[0]}"
    for wrong, words in [
        ({"CONVFORGE_DATABASE_URL": postgres.url("absent")}, "does not exist"),
        ({"CONVFORGE_DATABASE_URL": f"postgres://me:hunter2@{closed}/db"}, "refused"),
        (s3.new_bucket() | {"AWS_SECRET_ACCESS_KEY": "hunter2"}, "CONVFORGE_STORAGE_URL"),
    ]:
        with pytest.raises(StartupError, match=words) as refusal:
            open_services(tmp_path, **wrong)
        assert not any(secret in str(refusal.value) for secret in ("hunter2", postgres.password))


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("CONVFORGE_DATABASE_URL", "mysql://me:hunter2@localhost/db"),
        ("CONVFORGE_DATABASE_URL", "postgresql://me:a@hunter2@localhost/db"),
        ("CONVFORGE_DATABASE_URL", "hunter2"),
        ("CONVFORGE_STORAGE_URL", "s3://me:hunter2@bucket"),
        ("CONVFORGE_STORAGE_URL", "ftp://localhost/files"),
    ],
)
def test_a_url_of_another_kind_is_refused(monkeypatch, tmp_path, name, value):
    monkeypatch.setenv(name, value)
    with pytest.raises(StartupError, match=f"{name}: Give") as refusal:
        read_settings(tmp_path)
    assert "hunter2" not in str(refusal.value)


def test_withdrawn_entries_are_purged_and_waiting_ones_stay(any_services):
    queue, database = any_services.queue, any_services.database
    kept, withdrawn = (Entry(Attempt(name, 1), "cpu", "ann") for name in ("0123", "withdrawn"))
    with database.begin() as transaction:
        queue.add_all(transaction, [kept, withdrawn])
        queue.withdraw(transaction, withdrawn.attempt)
    queue.purge()
    [left] = queue._client.list_workflows()
    assert (left.workflow_id, list(left.input["args"])) == ("0123:1", ["0123", 1])


def test_one_bad_write_does_not_fail_those_that_shared_its_transaction():
    written = []

    def write_all(numbers):
        until(lambda: written or batches._waiting.qsize() + len(numbers) == 6)
        written.append(numbers)
        if 3 in numbers:
            raise IntegrityError("", None, Exception())
        return [-number for number in numbers]

    batches = Batches(write_all)
    with ThreadPoolExecutor(6) as pool:
        outcomes = [pool.submit(batches.write, number) for number in range(6)]
    assert isinstance(outcomes.pop(3).exception(), IntegrityError)
    assert [outcome.result() for outcome in outcomes] == [0, -1, -2, -4, -5]
    assert max(map(len, written)) >= 3


def test_rows_inserted_together_are_stored_as_they_were_given(any_services):
    texts = ["plain", "", "null", 'caf\u00e9 "\\ \U0001f600\n', "\\u0000"]
    rows = [
        {"id": str(9 - number), "owner": text, "name": text, "upload_sha256": "", "status": ""}
        | {"attempt": number, "workers_lost": 0, "uploaded_at": 1e9 + number / 7, "folder": None}
        | {"summary": {text: [f"{text}\0", 0.1, None]}, "shared": not text, "stored_bytes": 2**40}
        for number, text in enumerate(texts)
    ]
    with any_services.database.begin() as transaction:
        stored = insert_and_read(transaction, datasets, rows)
    left_out = {"progress": None, "error": None}
    assert [row._asdict() for row in stored] == [row | left_out for row in rows]

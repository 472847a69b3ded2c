from contextlib import ExitStack
from functools import cached_property
from itertools import count

import httpx
import pytest

from convforge_client import Client
from convforge_engine.data.named import NAMED
from convforge_server.records import Caller
from convforge_server.store.database import open_postgres, open_sqlite
from convforge_server.store.tokens import Tokens
from tests.live_server import QUICK, LiveServer, cpu_worker
from tests.photos import parts, photos

LIMITS = {"CONVFORGE_MAX_QUEUED_JOBS": 5, "CONVFORGE_MAX_STORED_MB": 1}


class User:
    def __init__(self, site, name, admin):
        self.name = name
        self.token = site.tokens.create(name, Caller(name, admin))
        self.client = site.stack.enter_context(Client(site.url, self.token))
        self.headers = {"Authorization": f"Bearer {self.token}"}
        self.http = httpx.Client(base_url=site.url, headers=self.headers, trust_env=False)
        site.stack.enter_context(self.http)

    def upload(self, name="pets", seed=0):
        sent = self.http.post("/datasets", files=parts(photos(seed=seed)), data={"name": name})
        return LiveServer.decoded(self, sent)["id"]


class Site:
    """An API that requires tokens and has low limits, and a CPU worker that can be turned off."""

    def __init__(self, stack, folder, settings):
        for name in NAMED:  # so that nothing is downloaded, these fail to load
            (folder / name).mkdir()
            for file in ("train-images-idx3-ubyte", "cifar-10-binary.tar.gz"):
                (folder / name / file).write_bytes(b"damaged")
        self.stack, self._numbers, self._worker = stack, count(), None
        self.settings = settings | LIMITS | {"CONVFORGE_DATASET_DIR": folder}
        self.data_dir = folder / "data"
        stack.callback(self.stop_worker)
        self.start_worker()
        api = LiveServer(self.data_dir, "api", CONVFORGE_REQUIRE_TOKENS=1, **self.settings)
        self.url, self.anonymous = stack.enter_context(api).url, api.http
        url = settings.get("CONVFORGE_DATABASE_URL")
        database = open_postgres(url) if url else open_sqlite(self.data_dir / "convforge.sqlite")
        stack.callback(database.dispose)
        self.tokens = Tokens(database)
        self.admin = self.user(admin=True)

    def user(self, admin=False):
        return User(self, f"user{next(self._numbers)}", admin)

    @cached_property
    def owner(self):
        """A user with an upload, `dataset`, and a `job` and a `sweep` that have succeeded on it."""
        self.start_worker()
        user = self.user()
        user.dataset = user.upload()
        user.job = user.client.train(user.dataset, **QUICK)
        user.sweep = user.client.sweep(user.dataset, **QUICK)
        user.job.wait()
        user.sweep.wait()
        user.ids = user.job.id, user.dataset, user.sweep.id
        return user

    def start_worker(self):
        self._worker = self._worker or cpu_worker(self.data_dir, **self.settings)

    def stop_worker(self):
        if self._worker:
            self._worker.stop()
            self._worker = None


@pytest.fixture(scope="package")
def _sqlite_site(tmp_path_factory):
    with ExitStack() as stack:
        yield Site(stack, tmp_path_factory.mktemp("site"), {})


@pytest.fixture(scope="package")
def _postgresql_site(tmp_path_factory, postgres):
    settings = {
        "CONVFORGE_DATABASE_URL": postgres.new_database(),
        "CONVFORGE_STORAGE_URL": tmp_path_factory.mktemp("shared"),
    }
    with ExitStack() as stack:
        yield Site(stack, tmp_path_factory.mktemp("site"), settings)


@pytest.fixture(params=["sqlite", "postgresql"])
def site(request):
    """Both stay up, so that neither is started twice whatever the order of the tests."""
    site = request.getfixturevalue(f"_{request.param}_site")
    site.start_worker()
    yield site
    for status in ("queued", "running"):
        for job in list(site.admin.client.jobs(status)):
            site.admin.http.post(f"/jobs/{job.id}/cancel")

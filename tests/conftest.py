import os
import signal
from pathlib import Path

import pytest

from tests.backends import S3, NotInstalledError, Postgres
from tests.live_server import CLI, LiveServer, run


def pytest_configure():
    """A shell's background job ignores Ctrl-C, and the commands under test would inherit that."""
    signal.signal(signal.SIGINT, signal.default_int_handler)


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """With `--dist loadgroup`, a file stays on one core, and so do all that use the sites."""
    for item in items:
        group = "site" if "site" in item.fixturenames else item.location[0]
        item.add_marker(pytest.mark.xdist_group(group))


@pytest.fixture(scope="session")
def test_files():
    """A folder of real datasets, too large to commit, in `data/`, and of uploads in `cases/`."""
    if not os.environ.get("CONVFORGE_TEST_FILES"):
        pytest.skip("CONVFORGE_TEST_FILES is not set")
    return Path(os.environ["CONVFORGE_TEST_FILES"]).resolve(strict=True)


def _running(program):
    try:
        with program() as running:
            yield running
    except NotInstalledError as error:
        pytest.skip(str(error))


@pytest.fixture(scope="session")
def postgres():
    """A test that stops it must start it again."""
    yield from _running(Postgres)


@pytest.fixture(scope="session")
def s3():
    yield from _running(S3)


@pytest.fixture(params=["sqlite", "postgresql"])
def backend(request, tmp_path_factory):
    """The settings for each kind of database in turn: `LiveServer(tmp_path, **backend)`."""
    if request.param == "sqlite":
        return {}
    return {
        "CONVFORGE_DATABASE_URL": request.getfixturevalue("postgres").new_database(),
        "CONVFORGE_STORAGE_URL": str(tmp_path_factory.mktemp("shared")),
    }


@pytest.fixture(scope="session")
def default_backend(request):
    """Makes the settings for `server` and `services`: SQLite's, or else PostgreSQL's and S3's."""
    if os.environ.get("CONVFORGE_TEST_DATABASE") != "postgresql":
        return dict
    postgres, s3 = map(request.getfixturevalue, ("postgres", "s3"))
    return lambda: {"CONVFORGE_DATABASE_URL": postgres.new_database()} | s3.new_bucket()


@pytest.fixture(scope="session")
def _shared_server(tmp_path_factory, default_backend):
    datasets = tmp_path_factory.mktemp("datasets")
    # So that no test downloads anything, these fail to load.
    for name in ("mnist", "fashion-mnist"):
        (datasets / name).mkdir()
        (datasets / name / "train-images-idx3-ubyte").write_bytes(b"damaged")
    (datasets / "cifar10").mkdir()
    (datasets / "cifar10" / "cifar-10-binary.tar.gz").write_bytes(b"damaged")
    settings = default_backend() | {"CONVFORGE_DATASET_DIR": datasets}
    with LiveServer(tmp_path_factory.mktemp("data"), **settings) as server:
        yield server


@pytest.fixture
def server(_shared_server):
    """A real server with one CPU worker. Each test finds it without any job or upload."""
    yield _shared_server
    for sweep in list(_shared_server.client.sweeps()):
        _shared_server.http.post(f"/sweeps/{sweep.id}/cancel")
        sweep.delete()
    for job in list(_shared_server.client.jobs()):
        if job.status in ("queued", "running", "paused"):
            _shared_server.http.post(f"/jobs/{job.id}/cancel")
        job.delete()
    for dataset in _shared_server.client.datasets():
        if not dataset.built_in:
            _shared_server.client.delete_dataset(dataset.id)


@pytest.fixture
def client(server):
    return server.client


@pytest.fixture
def http(server):
    return server.http


@pytest.fixture
def cli(server):
    return lambda *arguments: run(*CLI, *arguments, CONVFORGE_URL=server.url)

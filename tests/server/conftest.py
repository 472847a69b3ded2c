import os

import pytest

from benchmarks.cluster import OWN_SETTINGS
from convforge_server.services import Services
from convforge_server.settings import Settings


@pytest.fixture
def open_services(monkeypatch):
    """Opens a data folder in this process, with the given environment variables and no others."""
    opened = []

    def open_one(data_dir, **settings):
        for name in [name for name in os.environ if name.startswith(OWN_SETTINGS)]:
            monkeypatch.delenv(name)
        for name, value in ({"AWS_EC2_METADATA_DISABLED": "true"} | settings).items():
            monkeypatch.setenv(name, str(value))
        opened.append(services := Services(Settings(data_dir=data_dir)))
        services.prepare()
        return services

    yield open_one
    for services in opened:
        services.database.dispose()


@pytest.fixture
def services(open_services, tmp_path, default_backend):
    """The real database and queue, with no worker or API."""
    return open_services(tmp_path, **default_backend())


@pytest.fixture
def any_services(open_services, tmp_path, backend):
    """As `services`, on each kind of database in turn."""
    return open_services(tmp_path, **backend)

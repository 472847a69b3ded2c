import pytest

from convforge_server.services import Services
from convforge_server.settings import Settings


@pytest.fixture
def services(tmp_path):
    """The real database and queue, with no worker or API."""
    services = Services(Settings(data_dir=tmp_path))
    services.prepare()
    yield services
    services.database.dispose()

import os

import pytest
from alembic.autogenerate import compare_metadata
from alembic.migration import MigrationContext

from convforge_server.bell import FolderBell
from convforge_server.errors import StartupError
from convforge_server.services import Services
from convforge_server.settings import Settings
from convforge_server.store.tables import metadata


def test_the_migrations_build_the_tables_that_the_code_uses(any_services):
    def ours(name, kind, _):
        return kind != "table" or name in metadata.tables

    with any_services.database.connect() as connection:
        context = MigrationContext.configure(connection, opts={"include_name": ours})
        assert compare_metadata(context, metadata) == []


def test_a_newer_versions_database_is_refused(services):
    with services.database.begin() as connection:
        connection.exec_driver_sql("UPDATE alembic_version SET version_num = '9999'")
    with pytest.raises(StartupError, match="newer convforge"):
        services.prepare()


def test_a_damaged_database_is_refused(tmp_path):
    (tmp_path / "convforge.sqlite").write_text("not a database, " * 100)
    with pytest.raises(StartupError, match="not a database"):
        Services(Settings(data_dir=tmp_path)).prepare()


def test_any_name_will_do_for_the_data_folder(tmp_path):
    folder = tmp_path / "100% données?a=b #[1]"
    Services(Settings(data_dir=folder)).prepare()
    assert list(tmp_path.iterdir()) == [folder]


def test_a_bell_reaches_every_listener_and_clears_away_dead_ones(tmp_path):
    bell = FolderBell(tmp_path)
    os.mkfifo(tmp_path / "news.dead")
    with bell.listen("news") as first, bell.listen("news") as second:
        bell.ring("other", "unheard")
        bell.ring("news", "a")
        bell.ring("news", "b")
        assert first.take() == second.take() == {"a", "b"}
        for _ in range(1000):  # more than a pipe holds
            bell.ring("news", "x" * 100)
    assert not list(tmp_path.iterdir())

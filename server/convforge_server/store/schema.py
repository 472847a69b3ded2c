"""Brings our tables up to this version's schema."""

from pathlib import Path

import sqlalchemy as sa
from alembic import command
from alembic.config import Config
from alembic.util import CommandError

from convforge_server.errors import StartupError


def upgrade(database: sa.Engine) -> None:
    config = Config()
    location = str(Path(__file__).with_name("migrations"))
    config.set_main_option("script_location", location.replace("%", "%%"))
    with database.begin() as connection:
        # Python's sqlite3 opens no transaction for DDL, so a kill could leave half a schema.
        connection.exec_driver_sql("BEGIN IMMEDIATE")
        config.attributes["connection"] = connection
        try:
            command.upgrade(config, "head")
        except CommandError as error:
            raise StartupError(
                f"{database.url.database} was written by a newer convforge ({error}). "
                "Upgrade convforge, or choose another --data-dir."
            ) from error

"""Brings our tables up to this version's schema."""

from pathlib import Path

import sqlalchemy as sa
from alembic import command
from alembic.config import Config
from alembic.util import CommandError

from convforge_server.errors import StartupError
from convforge_server.store.database import writing


def upgrade(database: sa.Engine) -> None:
    config = Config()
    location = str(Path(__file__).with_name("migrations"))
    config.set_main_option("script_location", location.replace("%", "%%"))
    # Python's sqlite3 opens no transaction for DDL, so a kill could leave half a schema.
    with writing(database, "schema") as connection:
        config.attributes["connection"] = connection
        try:
            command.upgrade(config, "head")
        except CommandError as error:
            raise StartupError(
                f"The database {database.url.database} was written by a newer convforge ({error}). "
                "Upgrade convforge."
            ) from error

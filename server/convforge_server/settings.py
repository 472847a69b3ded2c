"""Every setting, read once from `CONVFORGE_*` environment variables."""

from pathlib import Path
from typing import Annotated

from platformdirs import user_data_path
from pydantic import AfterValidator, Field, ValidationError
from pydantic_settings import BaseSettings, SettingsConfigDict

from convforge_server.errors import StartupError

Folder = Annotated[Path, AfterValidator(lambda path: path.expanduser().absolute())]


class Settings(BaseSettings):
    model_config = SettingsConfigDict(env_prefix="CONVFORGE_", env_ignore_empty=True, frozen=True)

    data_dir: Folder = user_data_path("convforge")
    dataset_dir: Folder | None = None
    """Searched for `NAME/` before a named dataset is downloaded."""
    dataset_memory_mb: int = Field(default=2048, ge=0)
    """How much of its recent datasets a worker keeps loaded."""
    worker_timeout_seconds: int = Field(default=6, ge=2)
    """How long after its last heartbeat a worker counts as dead."""


def read_settings(data_dir: Path | None) -> Settings:
    try:
        return Settings(data_dir=data_dir) if data_dir else Settings()
    except ValidationError as error:
        first = error.errors()[0]
        raise StartupError(f"CONVFORGE_{str(first['loc'][0]).upper()}: {first['msg']}.") from error

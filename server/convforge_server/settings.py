"""Every setting, read once from `CONVFORGE_*` environment variables."""

from pathlib import Path
from typing import Annotated

from platformdirs import user_data_path
from pydantic import AfterValidator, Field, ValidationError
from pydantic_settings import BaseSettings, SettingsConfigDict

from convforge_engine.data.limits import Limits
from convforge_server.errors import StartupError

MB = 10**6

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
    max_upload_mb: int = Field(default=Limits.upload_bytes // MB, ge=1)
    max_unpacked_mb: int = Field(default=Limits.unpacked_bytes // MB, ge=1)
    max_decoded_mb: int = Field(default=Limits.decoded_bytes // MB, ge=1)
    max_files: int = Field(default=Limits.files, ge=1)
    upload_timeout_seconds: float = Field(default=120, gt=0)
    """How long an upload may go without sending a byte."""

    @property
    def limits(self) -> Limits:
        return Limits(
            upload_bytes=self.max_upload_mb * MB,
            unpacked_bytes=self.max_unpacked_mb * MB,
            decoded_bytes=self.max_decoded_mb * MB,
            files=self.max_files,
        )


def read_settings(data_dir: Path | None) -> Settings:
    try:
        return Settings(data_dir=data_dir) if data_dir else Settings()
    except ValidationError as error:
        first = error.errors()[0]
        raise StartupError(f"CONVFORGE_{str(first['loc'][0]).upper()}: {first['msg']}.") from error

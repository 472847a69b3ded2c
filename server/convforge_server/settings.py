"""Every setting, read once from `CONVFORGE_*` environment variables."""

import re
from contextlib import suppress
from pathlib import Path
from typing import Annotated
from urllib.parse import unquote

from platformdirs import user_data_path
from pydantic import AfterValidator, Field, ValidationError
from pydantic_settings import BaseSettings, SettingsConfigDict
from sqlalchemy import make_url
from sqlalchemy.exc import ArgumentError

from convforge_engine.data.limits import Limits
from convforge_server.errors import StartupError

MB = 10**6

Folder = Annotated[Path, AfterValidator(lambda path: path.expanduser().absolute())]


def _database_url(url: str) -> str:
    with suppress(ArgumentError, ValueError):
        parsed = make_url(url)
        # Or part of the password would be taken for the host, and shown in errors.
        if parsed.get_backend_name() in ("postgresql", "postgres") and "@" not in str(parsed.host):
            return url
    raise ValueError(
        "Give postgresql://USER:PASSWORD@HOST/DATABASE, with %40 for an @ in the password, or "
        "leave it unset for SQLite"
    )


def _storage_url(url: str) -> str:
    if re.fullmatch(r"s3://[\w.-]+(/.*)?", url):
        return url
    if url.startswith("file:///"):
        return unquote(url.removeprefix("file://"))
    if "://" in url:
        raise ValueError("Give a folder, or s3://BUCKET/PREFIX")
    return str(Path(url).expanduser().absolute())


class Settings(BaseSettings):
    model_config = SettingsConfigDict(env_prefix="CONVFORGE_", env_ignore_empty=True, frozen=True)

    data_dir: Folder = user_data_path("convforge")
    database_url: Annotated[str, AfterValidator(_database_url)] | None = Field(None, repr=False)
    """PostgreSQL, in place of SQLite in the data folder."""
    storage_url: Annotated[str, AfterValidator(_storage_url)] | None = None
    """A shared folder or S3, in place of `files/` in the data folder."""
    dataset_dir: Folder | None = None
    """Searched for `NAME/` before a named dataset is downloaded."""
    dataset_memory_mb: int = Field(default=2048, ge=0)
    """How much of its recent datasets a worker keeps loaded."""
    gpu_jobs_at_once: int = Field(default=4, ge=1, le=16)
    """How many small jobs a GPU worker runs side by side."""
    worker_timeout_seconds: int = Field(default=6, ge=2)
    """How long after its last heartbeat a worker counts as dead."""
    checkpoint_seconds: float = Field(default=5, gt=0)
    """The time between a job's checkpoints."""
    turn_seconds: float = Field(default=10, gt=0)
    """How long a job runs before it gives way to another user's."""
    stall_seconds: float = Field(default=120, gt=0)
    """How long a worker may go without progress before it is killed."""
    require_tokens: bool = False
    """On loopback too, as behind a proxy on the same machine."""
    max_queued_jobs: int = Field(default=50_000, ge=1)
    """Of each user, paused ones included."""
    max_stored_mb: int = Field(default=100_000, ge=1)
    """Of each user's uploads, models and checkpoints."""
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
        name, advice = str(first["loc"][0]).upper(), first["msg"].removeprefix("Value error, ")
        raise StartupError(f"CONVFORGE_{name}: {advice}.") from None  # it may quote a password

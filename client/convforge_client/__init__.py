"""The Python client for a convforge server."""

from convforge_client.client import Client
from convforge_client.errors import (
    ApiError,
    ConvforgeError,
    JobFailedError,
    SweepFailedError,
    UnavailableError,
    UnreachableError,
    UploadFailedError,
)
from convforge_client.job import Job
from convforge_client.local import local_server
from convforge_client.records import (
    Dataset,
    Epoch,
    Event,
    Prediction,
    Progress,
    Result,
    SettingRow,
    StatusChange,
    SweepProgress,
    Verdict,
)
from convforge_client.sweep import Sweep

__all__ = [
    "ApiError",
    "Client",
    "ConvforgeError",
    "Dataset",
    "Epoch",
    "Event",
    "Job",
    "JobFailedError",
    "Prediction",
    "Progress",
    "Result",
    "SettingRow",
    "StatusChange",
    "Sweep",
    "SweepFailedError",
    "SweepProgress",
    "UnavailableError",
    "UnreachableError",
    "UploadFailedError",
    "Verdict",
    "local_server",
]

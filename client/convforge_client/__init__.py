"""The Python client for a convforge server."""

from convforge_client.client import Client
from convforge_client.errors import ApiError, ConvforgeError, JobFailedError, UnreachableError
from convforge_client.job import Job
from convforge_client.local import local_server
from convforge_client.records import Epoch, Event, Progress, Result, StatusChange

__all__ = [
    "ApiError",
    "Client",
    "ConvforgeError",
    "Epoch",
    "Event",
    "Job",
    "JobFailedError",
    "Progress",
    "Result",
    "StatusChange",
    "UnreachableError",
    "local_server",
]

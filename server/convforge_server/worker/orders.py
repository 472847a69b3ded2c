"""What a supervisor tells a new worker."""

from pydantic import BaseModel

from convforge_server.records import WorkerType
from convforge_server.settings import Settings


class Orders(BaseModel):
    """The first line of a worker's standard input, as JSON."""

    worker_id: str
    type: WorkerType
    gpu_index: int
    settings: Settings

"""A job's stored files: its latest checkpoint while it is active, and then its model.

Each name starts with the turn that wrote it, so a worker wrongly taken for dead overwrites nothing.
"""

import logging
import re
from typing import NamedTuple

from convforge_server.files import Files
from convforge_server.queue import Attempt

log = logging.getLogger(__name__)


class Saved(NamedTuple):
    key: str
    size: int


class JobFiles:
    def __init__(self, files: Files) -> None:
        self._files = files

    def save(self, attempt: Attempt, name: str, content: bytes) -> Saved:
        key = f"jobs/{attempt.id}/{attempt.number}-{name}.safetensors"
        self._files.write(key, content)
        return Saved(key, len(content))

    def prune(self, job_id: str, keep: str | None, last_turn: int | None = None) -> None:
        """Deletes all but `keep` or, given `last_turn`, only what turns up to that one wrote."""
        folder = f"jobs/{job_id}"
        try:
            if keep is None and last_turn is None:
                self._files.delete(folder)
                return
            for key in self._files.keys(folder) - {keep}:
                turn = re.match(rf"{folder}/(\d+)-", key)
                if last_turn is None or (turn and int(turn[1]) <= last_turn):
                    self._files.delete(key)
        except OSError as error:  # what was committed stands; deleting the job frees them
            log.warning("job %s: could not delete its old files: %s", job_id, error)

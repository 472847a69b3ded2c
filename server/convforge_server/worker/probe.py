"""Looks for GPUs in a process of its own, since asking initialises the CUDA driver."""

import json
import subprocess
import sys

from convforge_engine.devices import usable_gpus
from convforge_engine.errors import GpuUnusableError

TIMEOUT_SECONDS = 60


def find_gpus() -> list[int]:
    """As `usable_gpus`, with this process left untouched."""
    command = [sys.executable, "-P", "-m", __name__]
    try:
        probe = subprocess.run(command, capture_output=True, text=True, timeout=TIMEOUT_SECONDS)
    except subprocess.TimeoutExpired as error:
        raise GpuUnusableError("The NVIDIA driver does not answer.") from error
    if probe.returncode:
        reason = probe.stderr.strip().rpartition("\n")[2]
        raise GpuUnusableError(reason or f"Looking for one ended with status {probe.returncode}.")
    return [int(index) for index in json.loads(probe.stdout)]


if __name__ == "__main__":
    try:
        print(json.dumps(usable_gpus()))
    except GpuUnusableError as error:
        sys.exit(str(error))

"""A server's life: the data folder, the workers' supervisor and the API, until told to stop."""

import errno
import logging
import os
import signal
import socket
import threading
from collections.abc import Collection

from convforge_server.errors import StartupError
from convforge_server.lifeline import when_input_closes
from convforge_server.logs import configure_logging
from convforge_server.records import WorkerType
from convforge_server.services import Services
from convforge_server.settings import Settings
from convforge_server.worker.supervisor import Supervisor

log = logging.getLogger(__name__)


def serve(
    settings: Settings,
    address: tuple[str, int] | None,
    worker_types: Collection[WorkerType],
    *,
    attached: bool,
) -> None:
    listener = _listen(*address) if address else None
    services = Services(settings)
    services.prepare()
    configure_logging(settings)
    log.info("data folder: %s", settings.data_dir)
    stop = threading.Event()
    for signal_number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(signal_number, lambda *_: stop.set())
    if attached:
        when_input_closes(stop.set)
    with Supervisor(services).running(worker_types, needs_gpu=not listener):
        if listener:
            from convforge_server.api import serve_api  # FastAPI loads while the workers start

            serve_api(services, listener, stop)
        else:
            stop.wait()


def _listen(host: str, port: int) -> socket.socket:
    try:
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        listener = socket.create_server((host, port), family=family)
    except OSError as error:
        if error.errno in (errno.EADDRINUSE, errno.EACCES):
            advice = f"{os.strerror(error.errno)}. Choose another with --port."
        else:
            advice = "--host takes one of this machine's addresses, without a port."
        raise StartupError(f"Cannot listen on {host} port {port}: {advice}") from error
    # Connections inherit this. Without it, each small write can wait 40 ms for the one before.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener

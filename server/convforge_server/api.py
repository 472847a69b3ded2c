"""Serves the application over HTTP."""

import gc
import socket
import threading

import uvicorn

from convforge_server.app import create_app
from convforge_server.services import Services
from convforge_server.streams import Streams


class _Server(uvicorn.Server):
    def __init__(self, services: Services, stop: threading.Event) -> None:
        self._stop = stop
        self._streams = Streams(services.queries, services.bell)
        config = uvicorn.Config(
            create_app(services, self._streams),
            log_config=None,
            access_log=False,
            ws="none",
            timeout_keep_alive=75,  # longer than clients', so that they close first
            timeout_graceful_shutdown=3,
        )
        super().__init__(config)

    async def on_tick(self, counter: int) -> bool:
        return await super().on_tick(counter) or self._stop.is_set()

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        self._streams.close()
        await super().shutdown(sockets)


def serve_api(services: Services, listener: socket.socket, stop: threading.Event) -> None:
    """Returns on SIGINT or SIGTERM, or once `stop` is set."""
    server = _Server(services, stop)
    host, port = listener.getsockname()[:2]
    url = f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"
    print(f"convforge is listening on {url}", flush=True)  # `--local` reads this line
    gc.freeze()  # or full collections would pause requests to scan every imported module
    server.run([listener])

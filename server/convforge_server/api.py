"""Serves the application over HTTP."""

import gc
import socket
import sys
import threading

import uvicorn
from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

from convforge_server.access import Access
from convforge_server.app import create_app
from convforge_server.loopback import is_loopback
from convforge_server.services import Services
from convforge_server.store.tokens import Tokens
from convforge_server.streams import Streams

MAX_HEADER_BYTES = 2**16
FIRST_TOKEN = """
This server needs tokens. Here is the first, an admin's. It is not shown again:

    export CONVFORGE_TOKEN={}

Make one for each user with `convforge-server token create NAME`.
"""


class _Protocol(HttpToolsProtocol):
    """httptools by itself would gather headers without end, before any token is checked."""

    _unfinished_bytes = 0

    def data_received(self, data: bytes | memoryview) -> None:
        self._unfinished_bytes += len(data)
        super().data_received(data)
        if self._unfinished_bytes > MAX_HEADER_BYTES and not self.transport.is_closing():
            self.send_400_response(f"Headers may hold {MAX_HEADER_BYTES:,} bytes at most.")

    def on_headers_complete(self) -> None:
        self._unfinished_bytes = 0
        super().on_headers_complete()

    def on_body(self, body: bytes) -> None:
        self._unfinished_bytes = 0
        super().on_body(body)


class _Server(uvicorn.Server):
    def __init__(self, services: Services, access: Access, stop: threading.Event) -> None:
        self._stop = stop
        self._streams = Streams(services.queries, services.bell)
        config = uvicorn.Config(
            create_app(services, self._streams, access),
            log_config=None,
            access_log=False,
            http=_Protocol,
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
    host, port = listener.getsockname()[:2]
    tokens = Tokens(services.database)
    tokens_required = services.settings.require_tokens or not is_loopback(host)
    server = _Server(services, Access(tokens, tokens_required=tokens_required), stop)
    if tokens_required and (first := tokens.create_first()):
        print(FIRST_TOKEN.format(first), file=sys.stderr, flush=True)  # never into the log file
    url = f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"
    print(f"convforge is listening on {url}", flush=True)  # `--local` reads this line
    gc.freeze()  # or full collections would pause requests to scan every imported module
    gc.set_threshold(50_000)  # a full collection takes 0.1 s with 500 streams open
    server.run([listener])

"""The bell for several machines, on PostgreSQL's LISTEN and NOTIFY."""

import os
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from queue import SimpleQueue

import psycopg
import sqlalchemy as sa

from convforge_server.bell import Bell, Listener

RECONNECT_SECONDS = 0.5
GATHER_SECONDS = 0.004  # under load, rings wait this long to travel together
NOTIFY = "SELECT pg_notify('convforge_' || t, m) FROM unnest(%s::text[], %s::text[]) AS rings(t, m)"


class PostgresBell(Bell):
    def __init__(self, url: sa.URL) -> None:
        self._url = url
        self._rings: SimpleQueue[tuple[str, str]] = SimpleQueue()
        threading.Thread(target=self._send, daemon=True).start()

    def ring(self, topic: str, message: str) -> None:
        self._rings.put((topic, message))

    @contextmanager
    def listen(self, topic: str) -> Iterator[Listener]:
        outlet, inlet = os.pipe()
        os.set_blocking(inlet, False)
        done = threading.Event()
        threading.Thread(target=self._receive, args=(topic, inlet, done), daemon=True).start()
        try:
            yield Listener(outlet)
        finally:
            done.set()
            os.close(outlet)

    def _connect(self) -> psycopg.Connection:
        arguments, options = self._url.get_dialect()().create_connect_args(self._url)
        return psycopg.connect(*arguments, **options, autocommit=True)

    def _send(self) -> None:
        connection = None
        while True:
            rings = {self._rings.get()}
            rings.update(self._rings.get() for _ in range(self._rings.qsize()))
            for _ in range(2):  # the first try may only find that the server has restarted
                with suppress(psycopg.Error):
                    if connection is None or connection.closed:
                        connection = self._connect()
                    connection.execute(NOTIFY, [list(each) for each in zip(*rings, strict=True)])
                    break
            time.sleep(GATHER_SECONDS)

    def _receive(self, topic: str, inlet: int, done: threading.Event) -> None:
        def pass_on(message: str) -> None:
            with suppress(OSError):  # the pipe is full, or its listener has left
                os.write(inlet, f"{message}\n".encode())

        while not done.is_set():
            with suppress(psycopg.Error), self._connect() as connection:
                connection.execute(f"LISTEN convforge_{topic}")
                pass_on("connected")  # in place of any ring that was missed
                while not done.is_set():
                    for notification in connection.notifies(timeout=1):
                        pass_on(notification.payload)
            done.wait(RECONNECT_SECONDS)
        os.close(inlet)

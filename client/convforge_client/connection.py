"""HTTP to one server, with every failure turned into a `ConvforgeError`."""

import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any
from urllib.parse import quote

import httpx
from httpx_sse import ServerSentEvent, connect_sse

from convforge_client.errors import ApiError, ConvforgeError, UnavailableError, UnreachableError
from convforge_client.records import Json

TIMEOUT = httpx.Timeout(45, connect=5)  # a quiet stream is pinged every 15 s
PATIENT = httpx.Timeout(600, connect=5)  # while the server stores or classifies many files
PAGE_SIZE = 100
RECONNECT_SECONDS = 60
RECONNECT_PAUSE_SECONDS = 0.2


def item_path(collection: str, item_id: str) -> str:
    """An id stays one segment of the path, even `..` or none."""
    if "/" in (item_id or ""):  # the server would split the path there, even at %2F
        kind = collection.removesuffix("s")
        message = f"{item_id!r} is not a {kind}'s id, since it holds a slash."
        raise ApiError(message, 404, f"{kind}_not_found", [])
    return f"/{collection}/" + quote(item_id or " ", safe="", errors="replace").replace(".", "%2E")


class Connection:
    def __init__(self, url: str, token: str) -> None:
        if not (token.isascii() and token.isprintable()):
            raise ConvforgeError("The token holds characters that no token has. Copy it again.")
        try:
            self.url = httpx.URL(url if "://" in url else f"http://{url}")
        except httpx.InvalidURL as error:
            raise ConvforgeError(f"{url!r} is not a server's URL: {error}.") from error
        self._http = httpx.Client(
            base_url=self.url,
            headers={"Authorization": f"Bearer {token}"} if token else None,
            timeout=TIMEOUT,
            # Plain HTTP has no use for the certificate store, which is slow to load.
            verify=self.url.scheme != "http",
            # A proxy from the environment cannot reach this machine's loopback.
            trust_env=self.url.host not in ("localhost", "127.0.0.1", "::1"),
        )

    def close(self) -> None:
        self._http.close()

    def request(self, method: str, path: str, **options: Any) -> httpx.Response:
        with self._reaching():
            return self._checked(self._http.request(method, path, **options))

    def json(self, method: str, path: str, *, patient: bool = False, **options: Any) -> Json:
        response = self.request(method, path, timeout=PATIENT if patient else TIMEOUT, **options)
        if response.headers.get("content-type") != "application/json":
            raise self._stranger(response)
        document: Json = response.json()
        return document

    def json_within(self, path: str, seconds: float = RECONNECT_SECONDS) -> Json:
        """Keeps asking while the server or its database is out of reach, as in a restart."""
        deadline = time.monotonic() + seconds
        while time.monotonic() < deadline:
            with suppress(UnreachableError):
                return self.json("GET", path)
            time.sleep(RECONNECT_PAUSE_SECONDS)
        return self.json("GET", path)

    def items(self, path: str, **filters: str | int) -> Iterator[Json]:
        """Every item of a list, fetched a page at a time."""
        query = {"limit": PAGE_SIZE} | filters
        while True:
            page = self.json("GET", path, params=query)
            yield from page["data"]
            if not page["has_more"]:
                return
            query["after"] = page["data"][-1]["id"]

    def stream(self, path: str, last_event_id: str) -> Iterator[ServerSentEvent]:
        headers = {"Last-Event-ID": last_event_id}
        with self._reaching(), connect_sse(self._http, "GET", path, headers=headers) as source:
            self._checked(source.response)
            yield from source.iter_sse()

    @contextmanager
    def _reaching(self) -> Iterator[None]:
        try:
            yield
        except httpx.RequestError as error:
            raise UnreachableError(
                f"Cannot reach a server at {self.url} ({error}). Start one with "
                "`convforge-server run`, set CONVFORGE_URL, or add --local to the command."
            ) from error

    def _checked(self, response: httpx.Response) -> httpx.Response:
        if response.is_success:
            return response
        if response.headers.get("content-type") != "application/problem+json":
            raise self._stranger(response)
        response.read()
        problem = response.json()
        fields = [error["field"] for error in problem["errors"]]
        error_type = UnavailableError if problem["code"] == "database_unavailable" else ApiError
        raise error_type(problem["detail"], response.status_code, problem["code"], fields)

    def _stranger(self, response: httpx.Response) -> UnreachableError:
        return UnreachableError(
            f"What answered at {self.url} (status {response.status_code}) is not a convforge "
            "server. Check CONVFORGE_URL."
        )

"""A multipart body that is read from the disk as it is sent.

httpx's own needs every file open at once, and writes to the socket several times for each.
"""

import secrets
from collections.abc import Callable, Iterator, Mapping, Sequence

from convforge_client.errors import ConvforgeError
from convforge_client.folders import LocalFile

CHUNK_BYTES = 2**20
_ESCAPES = str.maketrans({'"': "%22", "\r": "%0D", "\n": "%0A", "\\": "\\\\"})


class Multipart:
    def __init__(
        self, files: Sequence[tuple[str, LocalFile]], fields: Mapping[str, object] | None = None
    ) -> None:
        """Each file comes after the name to send it under. Fields that are None are left out."""
        self._boundary = secrets.token_hex(16)
        self._opening = b"".join(
            self._heading(f'name="{name}"') + _encode(f"{value}\r\n")
            for name, value in (fields or {}).items()
            if value is not None
        )
        self._closing = _encode(f"--{self._boundary}--\r\n")
        self._files = [(self._file_heading(name), file) for name, file in files]
        parts = sum(len(heading) + file.size + 2 for heading, file in self._files)
        self.size = len(self._opening) + parts + len(self._closing)
        self.headers = {
            "Content-Type": f"multipart/form-data; boundary={self._boundary}",
            "Content-Length": str(self.size),
        }

    def chunks(self, on_sent: Callable[[int], None] = lambda _: None) -> Iterator[bytes]:
        """`on_sent` is given the bytes sent so far."""
        sent, chunk = 0, bytearray(self._opening)
        for piece in self._pieces():
            chunk += piece
            if len(chunk) >= CHUNK_BYTES or sent + len(chunk) == self.size:
                yield bytes(chunk)
                sent += len(chunk)
                chunk.clear()
                on_sent(sent)

    def _pieces(self) -> Iterator[bytes]:
        for heading, file in self._files:
            yield heading
            left = file.size
            with open(file.path, "rb", buffering=0) as source:
                while (piece := source.read(min(left + 1, CHUNK_BYTES))) and len(piece) <= left:
                    left -= len(piece)
                    yield piece
            if left or piece:
                raise ConvforgeError(f"{file.path} changed while it was being sent. Try again.")
            yield b"\r\n"
        yield self._closing

    def _file_heading(self, name: str) -> bytes:
        return self._heading(f'name="files"; filename="{name.translate(_ESCAPES)}"')

    def _heading(self, options: str) -> bytes:
        return _encode(f"--{self._boundary}\r\nContent-Disposition: form-data; {options}\r\n\r\n")


def _encode(text: str) -> bytes:
    return text.encode(errors="surrogateescape")

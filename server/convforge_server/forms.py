"""Reads a multipart form as it arrives, and writes its files end to end into one spool.

Starlette's own parser keeps a temporary file open for each part, which a folder of many
thousands of images would exhaust.
"""

import asyncio
import hashlib
import re
from collections.abc import AsyncIterator, Callable
from typing import IO, Any

from python_multipart.exceptions import FormParserError
from python_multipart.multipart import MultipartParser, parse_options_header
from starlette.requests import Request

from convforge_server.errors import InvalidError, StalledError, TooLargeError
from convforge_server.upload import Part

MEDIA_TYPE = "multipart/form-data"
FILES = "files"
MAX_FIELD_BYTES = 1024
BATCH_BYTES = 2**20  # handed to a thread at once
_STRAY_BYTE = re.compile("[\udc80-\udcff]")
_ESCAPED = re.compile("%(22|0A|0D)")  # as HTML escapes a file's name


class Form:
    """Holds the parts named `files`, and text fields of the given names."""

    def __init__(self, spool: IO[bytes], field_names: set[str], max_files: int) -> None:
        self.parts: list[Part] = []
        self.fields: dict[str, str] = {}
        self._spool = spool
        self._field_names = field_names
        self._max_files = max_files
        self._sha256 = hashlib.sha256()
        self._offset = 0
        self._ended = False
        self._begin_part()

    @property
    def sha256(self) -> str:
        """Of the files' names and contents, in the order sent."""
        return self._sha256.hexdigest()

    async def read(
        self,
        request: Request,
        patience_seconds: float,
        check_size: Callable[[int], None] = lambda _: None,
    ) -> None:
        media_type, options = parse_options_header(request.headers.get("content-type"))
        if media_type != MEDIA_TYPE.encode() or b"boundary" not in options:
            raise _invalid("Send multipart/form-data, as `curl -F files=@photo.jpg` does.")
        try:
            parser = self._parser(options[b"boundary"])
            chunks = request.stream()
            while batch := await _gather(chunks, patience_seconds):
                await asyncio.to_thread(parser.write, batch)
                check_size(self._spool.tell())
        except FormParserError as error:
            raise _invalid(f"The multipart body is malformed: {error}.") from error
        if not self._ended:
            raise _invalid("The multipart body ends before its closing boundary. Send it again.")
        if not self.parts:
            raise _invalid("Send at least one file.")

    def _parser(self, boundary: bytes) -> MultipartParser:
        return MultipartParser(
            boundary,
            {
                "on_part_begin": self._begin_part,
                "on_header_field": lambda data, start, end: self._header.extend(data[start:end]),
                "on_header_value": lambda data, start, end: self._value.extend(data[start:end]),
                "on_header_end": self._end_header,
                "on_headers_finished": self._check_part,
                "on_part_data": self._take,
                "on_part_end": self._end_part,
                "on_end": lambda: setattr(self, "_ended", True),
            },
        )

    def _begin_part(self) -> None:
        self._header, self._value, self._text = bytearray(), bytearray(), bytearray()
        self._field = self._file = ""
        self._size = 0

    def _end_header(self) -> None:
        if self._header.lower() == b"content-disposition":
            _, options = parse_options_header(bytes(self._value))
            self._field, name = (_text(options.get(key, b"")) for key in (b"name", b"filename"))
            self._file = _ESCAPED.sub(lambda match: chr(int(match[1], 16)), name)
        self._header.clear()
        self._value.clear()

    def _check_part(self) -> None:
        if self._field in self._field_names:
            return
        if self._field != FILES:
            known = ", ".join([FILES, *sorted(self._field_names)])
            raise _invalid(f"Unknown field. The form takes: {known}.", self._field or "body")
        if not self._file:
            raise _invalid("Each needs a file name. With curl, write -F files=@PATH.")
        if len(self.parts) == self._max_files:
            raise TooLargeError(
                "too_many_files", f"This request may hold {self._max_files:,} files at most."
            )

    def _take(self, data: bytes, start: int, end: int) -> None:
        piece = memoryview(data)[start:end]
        self._size += len(piece)
        if self._field == FILES:
            self._spool.write(piece)
            self._sha256.update(piece)
        elif self._size > MAX_FIELD_BYTES:
            raise _invalid(f"It may hold {MAX_FIELD_BYTES:,} bytes at most.", self._field)
        else:
            self._text += piece

    def _end_part(self) -> None:
        if self._field == FILES:
            self.parts.append(Part(self._file, self._offset, self._size))
            self._offset += self._size
            name = self._file.encode()
            self._sha256.update(name + len(name).to_bytes(8) + self._size.to_bytes(8))
        elif self._text:  # a browser sends an input that was left empty
            self.fields[self._field] = _text(bytes(self._text))


def documented_form(fields: dict[str, str]) -> dict[str, Any]:
    """A route's `openapi_extra`, from the descriptions of its text fields."""
    properties: dict[str, Any] = {
        FILES: {"type": "array", "items": {"type": "string", "format": "binary"}},
        **{name: {"type": "string", "description": text} for name, text in fields.items()},
    }
    schema = {"type": "object", "required": [FILES], "properties": properties}
    return {"requestBody": {"required": True, "content": {MEDIA_TYPE: {"schema": schema}}}}


async def _gather(chunks: AsyncIterator[bytes], patience_seconds: float) -> bytes:
    """The next bytes of the body, or none at its end."""
    batch = bytearray()
    try:
        while len(batch) < BATCH_BYTES:
            async with asyncio.timeout(patience_seconds):
                batch += await anext(chunks)
    except StopAsyncIteration:
        pass
    except TimeoutError as error:
        message = f"Nothing arrived for {patience_seconds:g} s, so the request was given up."
        raise StalledError("upload_stalled", message) from error
    return bytes(batch)


def _text(raw: bytes) -> str:
    """A byte that is not UTF-8 is spelled `%E9`, so that different names stay different."""
    text = raw.decode(errors="surrogateescape")
    return _STRAY_BYTE.sub(lambda match: f"%{ord(match[0]) & 0xFF:02X}", text)


def _invalid(message: str, field: str = FILES) -> InvalidError:
    return InvalidError("invalid_request", message, field)

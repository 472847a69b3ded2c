"""Responses that a browser saves as a file."""

from fastapi import Response


class Download(Response):
    media_type = "application/octet-stream"


def attachment(file_name: str) -> dict[str, str]:
    """`file_name` must hold none of a user's text."""
    return {"Content-Disposition": f'attachment; filename="{file_name}"'}

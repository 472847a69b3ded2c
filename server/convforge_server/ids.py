"""Ids for jobs and workers."""

import base64
import secrets
import time


def new_id() -> str:
    """13 letters and digits that sort by time: 53 bits of microseconds, then 11 random bits."""
    return _spell(time.time_ns() // 1000 << 11 | secrets.randbits(11))


def first_id_at(seconds: float) -> str:
    """Sorts before every id made since then."""
    return _spell(int(seconds * 1e6) << 11)


def _spell(bits: int) -> str:
    return base64.b32hexencode(bits.to_bytes(8)).decode().rstrip("=").lower()

"""Ids for jobs and workers."""

import base64
import secrets
import time


def new_id() -> str:
    """13 letters and digits that sort by time: 53 bits of microseconds, then 11 random bits."""
    bits = time.time_ns() // 1000 << 11 | secrets.randbits(11)
    return base64.b32hexencode(bits.to_bytes(8)).decode().rstrip("=").lower()

"""How much an upload may hold."""

from dataclasses import dataclass

MAX_SIZE = 1024  # of a stored image's side
MAX_FILE_BYTES = 300 * 10**6  # of one image file, which is read whole


@dataclass(frozen=True)
class Limits:
    upload_bytes: int = 50 * 10**9
    unpacked_bytes: int = 100 * 10**9
    files: int = 2_000_000  # and images, where one file holds many
    decoded_bytes: int = 32 * 10**9
    classes: int = 10_000

    def unpacked_limit(self, uploaded_bytes: int) -> int:
        """No real images pack 200 to 1, so a small archive that fills a disk is stopped early."""
        return min(self.unpacked_bytes, max(10**9, 200 * uploaded_bytes))

"""Logs go to standard error. Warnings and errors are also kept in the data folder."""

import logging

from convforge_server.settings import Settings

LOG_FILE = "server.log"


def configure_logging(settings: Settings) -> None:
    kept = logging.FileHandler(settings.data_dir / LOG_FILE, encoding="utf-8", delay=True)
    kept.setLevel(logging.WARNING)
    logging.basicConfig(
        format="%(asctime)s %(levelname)s %(message)s", handlers=[logging.StreamHandler(), kept]
    )
    logging.getLogger("convforge_server").setLevel(logging.INFO)
    logging.getLogger("python_multipart").setLevel(logging.ERROR)  # its sender is told instead

"""Times the dashboard in Chromium: the job list with 100,000 jobs, and a job of 1,000 epochs."""

import argparse
import os
import shutil
import statistics
import tempfile
import time
from itertools import pairwise
from pathlib import Path

import sqlalchemy as sa
from playwright.sync_api import Browser, Page, sync_playwright

from benchmarks.server_latency import TINY
from convforge_client import Client, local_server
from convforge_server.ids import first_id_at
from convforge_server.store.database import open_sqlite
from convforge_server.store.tables import events, jobs

PAGE = 50  # of the list
# Resolves to the page's age in milliseconds, once the frame that shows the element has ended.
PAINTED = """window.painted = (selector) => new Promise((resolve) => {
    const look = () => document.querySelector(selector)
        ? setTimeout(() => resolve(performance.now()))
        : requestAnimationFrame(look);
    requestAnimationFrame(look);
})"""
FRAMES = """window.frameTimes = [];
    requestAnimationFrame(function note(time) {
        frameTimes.push(time);
        requestAnimationFrame(note);
    })"""


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--jobs", type=int, default=100_000)
    parser.add_argument("--epochs", type=int, default=1000)
    parser.add_argument("--visits", type=int, default=7)
    options = parser.parse_args()
    with (
        tempfile.TemporaryDirectory() as folder,
        local_server(folder) as url,
        Client(url) as client,
        sync_playwright() as playwright,
    ):
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"))
        result = client.train("digits", epochs=1, **TINY).wait()
        print(f"{result.device}; Chromium {browser.version}; load average {os.getloadavg()[0]:.1f}")
        print("\n| Milliseconds | Median | 99th percentile | Worst |\n|---|---|---|---|")
        job_id = _watch(browser.new_page(), url, client, options.epochs)
        _store_copies(Path(folder), job_id, options.jobs - 2)
        for what, route, selector in (
            (f"The list of {options.jobs:,} jobs opens", "jobs", "tbody tr"),
            ("Its failed jobs, of which there are none", "jobs?status=failed", ".empty"),
            (f"A job of {options.epochs:,} epochs opens", f"jobs/{job_id}", "polyline"),
        ):
            address = f"{url}/#/{route}"
            _report(what, [_open(browser, address, selector) for _ in range(options.visits)])


def _open(browser: Browser, address: str, selector: str) -> float:
    """With an empty cache."""
    with browser.new_page() as page:
        page.add_init_script(PAINTED)
        page.goto(address, wait_until="commit")
        return float(page.evaluate("selector => painted(selector)", selector))


def _watch(page: Page, url: str, client: Client, epochs: int) -> str:
    """At 60 frames a second, frames are 16.7 ms apart."""
    job = client.train("digits", epochs=epochs, **TINY)
    page.goto(f"{url}/#/jobs/{job.id}")
    page.wait_for_selector("polyline", state="attached")
    page.evaluate(FRAMES)
    seconds = job.wait().train_seconds
    _report(f"Between frames, as {epochs:,} epochs train in {seconds:.0f} s", _frame_gaps(page))
    page.wait_for_selector(".gallery")
    box = page.locator(".plot").first.bounding_box()
    assert box is not None
    _frame_gaps(page)
    page.mouse.move(box["x"], box["y"] + 50)
    page.mouse.move(box["x"] + box["width"], box["y"] + 50, steps=300)
    _report("Between frames, as the pointer crosses its charts", _frame_gaps(page))
    page.close()
    return job.id


def _frame_gaps(page: Page) -> list[float]:
    """Since the last call."""
    return [later - earlier for earlier, later in pairwise(page.evaluate("frameTimes.splice(0)"))]


def _store_copies(folder: Path, job_id: str, count: int) -> None:
    """Training that many would take hours. Those on the first page get its whole history too."""
    now = time.time()
    ids = [first_id_at(now + number / 1e5) for number in range(count)]
    with open_sqlite(folder / "convforge.sqlite").begin() as transaction:
        job = transaction.execute(sa.select(jobs).where(jobs.c.id == job_id)).one()._asdict()
        history = transaction.execute(sa.select(events).where(events.c.job_id == job_id)).all()
        copies = [job | {"id": each, "idempotency_key": None} for each in ids]
        transaction.execute(sa.insert(jobs), copies)
        for each in ids[-PAGE:]:
            transaction.execute(
                sa.insert(events), [e._asdict() | {"job_id": each} for e in history]
            )


def _report(what: str, milliseconds: list[float]) -> None:
    ranked = sorted(milliseconds)
    figures = statistics.median(ranked), ranked[int(0.99 * len(ranked))], ranked[-1]
    print(f"| {what} | {' | '.join(f'{each:.1f}' for each in figures)} |", flush=True)


if __name__ == "__main__":
    main()

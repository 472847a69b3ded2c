"""Follows a job: a row for each epoch, above a progress bar."""

import threading
from contextlib import suppress

from convforge_client.cli.bar import progress_bar
from convforge_client.cli.terminal import duration, say
from convforge_client.cli.views import print_epoch, print_heading, print_result
from convforge_client.client import Client
from convforge_client.errors import ConvforgeError
from convforge_client.job import Job
from convforge_client.records import Epoch, Progress, StatusChange

QUEUE_POLL_SECONDS = 1.0


def follow(client: Client, job: Job) -> None:
    """Returns once the job has ended, however it did."""
    print_heading(job)
    left_queue = threading.Event()
    if job.status == "queued":
        threading.Thread(target=_explain_wait, args=(client, job, left_queue), daemon=True).start()
    steps = job.progress.steps
    with progress_bar() as update:
        update("queued", 0, steps)
        for event in job.events():
            match event:
                case StatusChange(status="queued", attempt=attempt) if attempt > 1:
                    say("Its worker stopped, so the job is queued to start again.", "yellow")
                    update("queued", 0, steps)
                case StatusChange(status=status) if status != "queued":
                    left_queue.set()
                    update("setting up", 0, steps)
                case Progress():
                    update(_describe(event), event.step, steps)
                case Epoch():
                    print_epoch(event)
                    after = f"epoch {event.epoch} of {job.progress.epochs} done"
                    update(after, event.epoch * event.steps, steps)
    print_result(job)


def _explain_wait(client: Client, job: Job, left_queue: threading.Event) -> None:
    """Says why the job waits, whenever that changes. No event marks its place in the queue."""
    job_id, reason, said = job.id, job.progress.waiting, None
    while True:
        if reason and reason != said:
            say(f"Queued. {reason}", "dim")
            said = reason
        if left_queue.wait(QUEUE_POLL_SECONDS):
            return
        with suppress(ConvforgeError):
            reason = client.job(job_id).progress.waiting


def _describe(progress: Progress) -> str:
    left = f", {duration(progress.seconds_left)} left" if progress.seconds_left else ""
    return f"epoch {progress.epoch} of {progress.epochs}{left}"

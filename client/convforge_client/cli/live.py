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
    step, steps, attempt = 0, job.progress.steps, 1
    with progress_bar() as update:
        update("queued", 0, steps)
        for event in job.events():
            match event:
                case StatusChange(status="queued"):
                    if event.attempt > attempt:
                        say("Its worker was lost. It goes on from its last checkpoint.", "yellow")
                    attempt = event.attempt
                    update("queued", step, steps)
                case StatusChange(status="paused"):
                    say(f"Paused, until: convforge resume {job.id}", "yellow")
                    update("paused", step, steps)
                case StatusChange():
                    left_queue.set()
                    update("setting up", step, steps)
                case Progress(step=step):
                    update(_describe(event), step, steps)
                case Epoch():
                    print_epoch(event)
                    after = f"epoch {event.epoch} of {job.progress.epochs} done"
                    step = event.epoch * event.steps
                    update(after, step, steps)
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

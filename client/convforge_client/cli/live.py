"""Follows a job: a row for each epoch, above a progress bar."""

import threading
from contextlib import suppress

from rich import progress as bars

from convforge_client.cli.terminal import console, duration, say
from convforge_client.cli.views import print_epoch, print_heading, print_result
from convforge_client.client import Client
from convforge_client.errors import ConvforgeError
from convforge_client.job import Job
from convforge_client.records import Epoch, Progress, StatusChange

QUEUE_POLL_SECONDS = 1.0


def follow(client: Client, job: Job) -> None:
    """Returns once the job has ended, however it did."""
    print_heading(job)
    bar = bars.Progress(
        bars.BarColumn(bar_width=24),
        bars.TextColumn("{task.description}", markup=False),
        console=console,
        transient=True,
        disable=not console.is_terminal,
    )
    task = bar.add_task("queued", total=job.progress.steps)
    left_queue = threading.Event()
    if job.status == "queued":
        threading.Thread(target=_explain_wait, args=(client, job, left_queue), daemon=True).start()
    with bar:
        for event in job.events():
            match event:
                case StatusChange(status="queued", attempt=attempt) if attempt > 1:
                    say("Its worker stopped, so the job is queued to start again.", "yellow")
                    bar.update(task, description="queued", completed=0)
                case StatusChange(status=status) if status != "queued":
                    left_queue.set()
                    bar.update(task, description="setting up")
                case Progress():
                    bar.update(task, description=_describe(event), completed=event.step)
                case Epoch():
                    print_epoch(event)
                    after = f"epoch {event.epoch} of {job.progress.epochs} done"
                    bar.update(task, description=after, completed=event.epoch * event.steps)
    if job.result:
        print_result(job.result)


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

"""A progress bar, which shows only in a terminal and leaves no trace."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

from rich import progress as bars

from convforge_client.cli.terminal import console


@contextmanager
def progress_bar() -> Iterator[Callable[[str, int, int | None], None]]:
    """Yields a function that takes the text beside the bar, the amount done and the total."""
    bar = bars.Progress(
        bars.BarColumn(bar_width=24),
        bars.TextColumn("{task.description}", markup=False),
        console=console,
        transient=True,
        disable=not console.is_terminal,
    )
    task = bar.add_task("", total=None)

    def update(text: str, done: int, total: int | None) -> None:
        bar.tasks[0].total = total  # `update` cannot make it unknown again
        bar.update(task, description=text, completed=done)

    with bar:
        yield update

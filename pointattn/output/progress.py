"""A progress bar that shows only in a terminal, and leaves nothing behind."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial

from rich.console import Console
from rich.progress import Progress


@contextmanager
def progress_bar(title: str, total: float, is_shown: bool = True) -> Iterator[Callable[[float], None]]:
    """Gives a function that advances the bar. Lines that are printed meanwhile appear above it."""
    console = Console(stderr=True)
    is_hidden = not (is_shown and console.is_terminal)
    with Progress(console=console, transient=True, redirect_stdout=False, disable=is_hidden) as progress:
        yield partial(progress.advance, progress.add_task(title, total=total))

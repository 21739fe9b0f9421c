"""Where commands print their tables."""

from rich.console import Console


def console() -> Console:
    """Standard output. A file or pipe gets lines long enough for whole tables."""
    screen = Console(highlight=False, emoji=False)
    if not screen.is_terminal:
        screen.width = 160
    return screen

"""Printing to a terminal, where users' text must stay text."""

from rich.console import Console


def console() -> Console:
    """Returns a console on stdout that reads no markup, and is 80 columns wide in a pipe."""
    result = Console(markup=False, emoji=False, highlight=False)
    if not result.is_terminal:
        result.width = 80
    return result

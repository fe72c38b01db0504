"""Failures that the user can mend."""

from collections.abc import Iterable


class UserError(Exception):
    """The message names the cause and the remedy; the command line prints it without a traceback."""


def first_few(items: Iterable[object], count: int = 5) -> str:
    """Lists the first items and counts the rest."""
    names = [str(item) for item in items]
    rest = f" and {len(names) - count} more" if len(names) > count else ""
    return ", ".join(names[:count]) + rest

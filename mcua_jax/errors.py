"""Failures that the user can mend."""

import zipfile
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path


class UserError(Exception):
    """The message names the cause and the remedy; the command line prints it without a traceback."""


class SamplerFailed(UserError):
    """It costs a run that sampler, and nothing else."""


class Unscorable(UserError):
    """These logits lack what a score needs. A table of many rules leaves that one out."""


def first_few(items: Iterable[object], count: int = 5) -> str:
    """Lists the first items and counts the rest."""
    names = [str(item) for item in items]
    rest = f" and {len(names) - count} more" if len(names) > count else ""
    return ", ".join(names[:count]) + rest


class UnreadableImage(UserError):
    """The message is the reason alone; the caller adds the file's name."""


class WholeSlide(UnreadableImage):
    """Too large to be one field."""


@contextmanager
def reading(path: Path) -> Iterator[None]:
    try:
        yield
    except (OSError, EOFError, ValueError, KeyError, TypeError, AttributeError, zipfile.BadZipFile) as error:
        raise UserError(
            f"{path} is missing or damaged. Restore it from a copy, or train in a new --workdir."
        ) from error

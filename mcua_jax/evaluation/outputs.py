"""Writing a table over an earlier one, without losing what the user has added to it."""

import glob
import itertools
import os
import tempfile
from collections.abc import Collection
from pathlib import Path

from mcua_jax.data.sheets import read_sheet
from mcua_jax.errors import UserError, first_few
from mcua_jax.files import PARTIAL, remove_partial
from mcua_jax.progress import log


def require_writable(folder: Path, remedy: str) -> None:
    """So that this shows before the work, and not after it."""
    try:
        folder.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=folder).close()
    except OSError as error:
        raise UserError(f"Cannot write to {folder}: {os.strerror(error.errno or 0)}. {remedy}.") from error


def _added_columns(file: Path, ours: Collection[str]) -> list[str] | None:
    """The filled columns of an earlier table that a new one would lack. None if the file is no such table."""
    if not file.exists() or not file.stat().st_size:
        return []
    try:
        sheet = read_sheet(file, is_header=lambda cells: {"referral", "best_guess"} <= set(cells))
    except UserError:
        return None
    if sheet is None:
        return None
    is_filled = [any(cells[position] for cells in sheet.rows.values()) for position in range(len(sheet.headings))]
    filled = itertools.compress(sheet.headings, is_filled)
    return [heading or "(unnamed)" for heading in filled if heading.removeprefix("'") not in ours]


def require_replaceable(file: Path, ours: Collection[str]) -> None:
    """`ours` are the headings of the new table."""
    added = _added_columns(file, ours)
    if added is None:
        raise UserError(f"{file} exists and is not an earlier output of this command. Choose another --out.")
    if added:
        raise UserError(f"{file} has columns that would be lost: {first_few(added)}. Choose another --out.")
    remove_partial(file.parent, f"{PARTIAL}*-{glob.escape(file.name)}")


def set_aside_if_edited(file: Path, ours: Collection[str]) -> None:
    """For a run's own tables, whose names are fixed."""
    if _added_columns(file, ours) != []:
        names = (file.with_suffix(f".edited{number}.csv") for number in itertools.count(1))
        kept = file.rename(next(name for name in names if not name.exists()))
        log.warning(f"{file.name} had columns that are not written any more, so it was kept as {kept}.")

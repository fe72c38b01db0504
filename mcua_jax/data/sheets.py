"""The rows of a CSV file or a workbook, as spreadsheets, R and pandas save them."""

import csv
import io
import itertools
import re
import zipfile
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from mcua_jax.errors import UserError
from mcua_jax.progress import log

SHEET_SUFFIXES = frozenset({".csv", ".tsv", ".txt", ".xlsx", ".xlsm", ".xls", ".ods"})
_HEADER_SEARCH_LINES = 20
_DELIMITERS = ",;\t|"
# A short file gives too little evidence to choose among more, and a wrong guess would garble names in silence.
_ENCODINGS = ["utf_8", "utf_16", "cp1252"]
IsHeader = Callable[[Sequence[str]], bool]


class Sheet(NamedTuple):
    """`rows` has the cells of each row that is not empty, by its number. All are as long as the headings."""

    headings: list[str]
    rows: dict[int, list[str]]


def read_sheet(file: Path, is_header: IsHeader) -> Sheet | None:
    """From the first row that `is_header` accepts, if there is one."""
    suffix = file.suffix.lower()
    if suffix in (".xls", ".ods"):
        raise UserError(f"{file} is in a format that we do not read. Save it as .xlsx or as CSV.")
    return _read_workbook(file, is_header) if suffix in (".xlsx", ".xlsm") else _read_text(file, is_header)


def _read_text(file: Path, is_header: IsHeader) -> Sheet | None:
    from charset_normalizer import from_path

    decoded = from_path(file, cp_isolation=_ENCODINGS).best()
    if decoded is None:
        raise UserError(f"{file} is not Unicode or Western European text. Save it as 'CSV UTF-8' or as .xlsx.")
    lines = list(io.StringIO(str(decoded), newline=None))
    for skipped, line in enumerate(lines[:_HEADER_SEARCH_LINES]):
        # The delimiter that gives the most cells, since the whole line is one cell under any other.
        by_width = sorted(_DELIMITERS, key=line.count, reverse=True)
        for delimiter in by_width:
            headings = [cell.strip().strip('"') for cell in next(csv.reader([line[:100_000]], delimiter=delimiter), [])]
            if is_header(headings):
                return _sheet(file, headings, _text_rows(file, lines, skipped + 1, delimiter))
    return None


def _text_rows(file: Path, lines: list[str], skipped: int, delimiter: str) -> Iterator[tuple[int, list[str]]]:
    reader = csv.reader(lines[skipped:], delimiter=delimiter, skipinitialspace=True, strict=True)
    try:
        for row in reader:
            yield skipped + reader.line_num, [cell.strip() for cell in row]
    except csv.Error as error:
        raise UserError(f"{file}, line {skipped + reader.line_num}: {error}. Check its quotation marks.") from error


def _read_workbook(file: Path, is_header: IsHeader) -> Sheet | None:
    pages = _pages(file)
    sheets = {}
    for title, page in pages.items():
        rows = enumerate(page, 1)
        headings = next((cells for _, cells in itertools.islice(rows, _HEADER_SEARCH_LINES) if is_header(cells)), None)
        if headings is not None:
            sheets[title] = _sheet(file, headings, rows, has_delimiters=False)
    if len(sheets) > 1:
        raise UserError(f"{file} lists images on several sheets ({', '.join(sheets)}). Put them on one.")
    if sheets and (others := [title for title, page in pages.items() if title not in sheets and len(page) > 1]):
        log.warning(f"Only the sheet {next(iter(sheets))} of {file} is read, and not {', '.join(others)}.")
    return next(iter(sheets.values()), None)


def _pages(file: Path) -> dict[str, list[list[str]]]:
    """Each sheet's cells as they are shown. A merged cell's text is in every row that it spans."""
    import openpyxl

    try:
        workbook, formulas = (openpyxl.load_workbook(io.BytesIO(file.read_bytes()), data_only=x) for x in (True, False))
    except (zipfile.BadZipFile, KeyError, ValueError, SyntaxError) as error:
        raise UserError(f"{file} is damaged, has a password, or is no workbook. Save it again as .xlsx.") from error
    pages = {}
    for page, written in zip(workbook.worksheets, formulas.worksheets, strict=True):
        for cell, source in zip(*(itertools.chain.from_iterable(x.rows) for x in (page, written)), strict=True):
            # A formula whose result is an empty text has the type of text.
            if source.data_type == "f" and cell.value is None and cell.data_type == "n":
                raise UserError(f"{file} has formulas with no result, as in {cell.coordinate}. Save it from Excel.")
        rows = [[_cell_text(cell) for cell in row] for row in page.rows]
        for merged in page.merged_cells.ranges:
            for row in rows[merged.min_row : merged.max_row]:
                row[merged.min_col - 1] = rows[merged.min_row - 1][merged.min_col - 1]
        pages[page.title] = rows
    return pages


def _cell_text(cell: Any) -> str:
    """An id such as 007 may be the number 7, shown with leading zeros."""
    if isinstance(cell.value, int) and re.fullmatch("0+", cell.number_format):
        return str(cell.value).zfill(len(cell.number_format))
    return "" if cell.value is None else str(cell.value).strip()


def _sheet(
    file: Path, headings: list[str], rows: Iterator[tuple[int, list[str]]], has_delimiters: bool = True
) -> Sheet:
    width, kept = len(headings), {}
    for number, cells in rows:
        if has_delimiters and any(cells[width:]):
            remedy = "Quote cells that contain the delimiter; in R, write it with row.names=FALSE."
            raise UserError(f"{file}, line {number} has more cells than the header. {remedy}")
        if any(cells):
            kept[number] = cells[:width] + [""] * (width - len(cells))
    return Sheet(headings, kept)

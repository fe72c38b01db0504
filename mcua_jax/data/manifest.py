"""Reading a manifest as spreadsheets, R and pandas save it."""

import csv
import io
import re
from dataclasses import replace
from pathlib import Path

from mcua_jax.data.dataset import Example, ImageSource, name_key, side_named
from mcua_jax.errors import UserError
from mcua_jax.progress import log

MANIFEST_SUFFIXES = frozenset({".csv", ".tsv", ".txt"})
_COLUMNS = ("path", "label", "patient", "split")
_MISSING = {"", "na", "n/a", "#n/a", "<na>", "nan", "null", "-", "?"}
_HEADER_SEARCH_LINES = 20


def read_manifest(file: Path, labelled: bool = True) -> list[Example]:
    """Columns `path` and `label`, optionally `patient` and `split`. Paths are relative to the file.

    Unless it is `labelled`, only `path` is needed, and every other column is kept as a further one.
    """
    try:
        text = file.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError as error:
        raise UserError(f"{file} is not UTF-8 text. Save the manifest as 'CSV UTF-8'.") from error
    delimiter, header_line, headings = _find_header(file, text, ("path", "label") if labelled else ("path",))
    header = [name_key(heading) for heading in headings]
    further = _further_columns(headings, _COLUMNS if labelled else ("path",))
    reader = csv.reader(io.StringIO(text), delimiter=delimiter, skipinitialspace=True, strict=True)
    examples = []
    try:
        for row in reader:
            cells = [cell.strip() for cell in row]
            if reader.line_num <= header_line or not any(cells):
                continue
            where = f"{file}, line {reader.line_num}"
            if any(cells[len(header) :]):
                remedy = f"Quote cells that contain {delimiter!r}; in R, write it with row.names=FALSE."
                raise UserError(f"{where} has more cells than the header. {remedy}")
            named = dict(zip(header, cells, strict=False))
            named["path"] = named.get("path", "").replace("\\", "/")
            source = file.parent / named["path"]
            example = example_from(named, source, labelled and "split" in header, where, labelled)
            cells += [""] * (len(header) - len(cells))
            examples.append(replace(example, cells=tuple((name, cells[index]) for name, index in further.items())))
    except csv.Error as error:
        raise UserError(f"{file}, line {reader.line_num}: {error}. Check its quotation marks.") from error
    if not examples:
        raise UserError(f"{file} lists no images.")
    return examples


def _find_header(file: Path, text: str, needed: tuple[str, ...]) -> tuple[str, int, list[str]]:
    for number, line in enumerate(text.split("\n")[:_HEADER_SEARCH_LINES], 1):
        for delimiter in ",;\t|":
            cells = next(csv.reader([line[:10_000]], delimiter=delimiter), [])
            headings = [cell.strip().strip('"') for cell in cells]
            header = [name_key(heading) for heading in headings]
            if set(needed) <= set(header):
                _check_header(file, header)
                return delimiter, number, headings
    names = " and ".join(f"`{name}`" for name in needed)
    raise UserError(f"{file} has no header row with the column{'s' * (len(needed) > 1)} {names}. Add one.")


def _further_columns(headings: list[str], used: tuple[str, ...]) -> dict[str, int]:
    """The position of each other column that has a heading. A repeated heading gets its column's number."""
    positions: dict[str, int] = {}
    for index, heading in enumerate(headings):
        if heading and name_key(heading) not in used:
            positions[f"{heading} ({index + 1})" if heading in positions else heading] = index
    return positions


def _check_header(file: Path, header: list[str]) -> None:
    if repeated := [name for name in _COLUMNS if header.count(name) > 1]:
        raise UserError(f"{file} has two columns called `{repeated[0]}`. Remove one.")
    # Ignoring such a column would let a patient cross folds without a word.
    for name in header if "patient" not in header else ():
        if re.fullmatch(r"patients?[_.-]?(id|no|number|name|code)?", name):
            raise UserError(f"{file} has a column `{name}` but no `patient`. Rename it to `patient`.")
        if re.search("patient|case|subject", name):
            log.warning(
                f"{file}: the column `{name}` does not group images. If it identifies patients, rename it to `patient`."
            )


def example_from(
    cells: dict[str, str], source: ImageSource, has_split: bool, where: str, labelled: bool = True
) -> Example:
    """From one row's cells by column. `where` names the row in a message."""
    path = cells["path"]
    label = _without_decimal(cells.get("label", ""))
    patient = _without_decimal(cells.get("patient", ""))
    if not path or (labelled and name_key(label) in _MISSING - {"-"}):
        raise UserError(f"{where} has no {'label' if path else 'path'}. Fill it in or remove the row.")
    side = side_named(cells.get("split", "")) if has_split else ""
    if side is None:
        raise UserError(f"{where} has the split {cells.get('split', '')!r}. Use train, validation or test.")
    is_unknown = name_key(patient) in _MISSING | {"none", "unknown"}
    return Example(path, source, label, "" if is_unknown else patient, side)


def _without_decimal(cell: str) -> str:
    """pandas writes 11 as 11.0 when its column has a gap."""
    return re.sub(r"^(\d+)[.,]0$", r"\1", cell)

"""Reading a manifest as spreadsheets, R and pandas save it."""

import csv
import io
import re
from pathlib import Path

from mcua_jax.data.dataset import Example, ImageSource, name_key, side_named
from mcua_jax.errors import UserError
from mcua_jax.progress import log

_COLUMNS = ("path", "label", "patient", "split")
_MISSING = {"", "na", "n/a", "#n/a", "<na>", "nan", "null", "-", "?"}
_HEADER_SEARCH_LINES = 20


def read_manifest(file: Path) -> list[Example]:
    """Columns `path` and `label`, optionally `patient` and `split`. Paths are relative to the file."""
    try:
        text = file.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError as error:
        raise UserError(f"{file} is not UTF-8 text. Save the manifest as 'CSV UTF-8'.") from error
    delimiter, header_line, header = _find_header(file, text)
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
            examples.append(example_from(named, file.parent / named["path"], "split" in header, where))
    except csv.Error as error:
        raise UserError(f"{file}, line {reader.line_num}: {error}. Check its quotation marks.") from error
    if not examples:
        raise UserError(f"{file} lists no images.")
    return examples


def _find_header(file: Path, text: str) -> tuple[str, int, list[str]]:
    for number, line in enumerate(text.split("\n")[:_HEADER_SEARCH_LINES], 1):
        for delimiter in ",;\t|":
            header = [name_key(cell) for cell in next(csv.reader([line[:10_000]], delimiter=delimiter), [])]
            header = [name.strip('"') for name in header]
            if "path" in header and "label" in header:
                _check_header(file, header)
                return delimiter, number, header
    raise UserError(f"{file} has no header row with the columns `path` and `label`. Add one.")


def _check_header(file: Path, header: list[str]) -> None:
    if repeated := [name for name in _COLUMNS if header.count(name) > 1]:
        raise UserError(f"{file} has two columns called `{repeated[0]}`. Remove one.")
    # Ignoring such a column would let a patient cross folds without a word.
    for name in header if "patient" not in header else ():
        if re.fullmatch(r"patients?[_.-]?(id|no|number|name|code)?", name):
            raise UserError(f"{file} has a column `{name}` but no `patient`. Rename it to `patient`.")
        if re.search("patient|case|subject", name):
            log.warning(f"{file}: the column `{name}` is ignored. If it identifies patients, rename it to `patient`.")


def example_from(cells: dict[str, str], source: ImageSource, has_split: bool, where: str) -> Example:
    """From one row's cells by column. `where` names the row in a message."""
    path = cells["path"]
    label = _without_decimal(cells.get("label", ""))
    patient = _without_decimal(cells.get("patient", ""))
    if not path or name_key(label) in _MISSING - {"-"}:
        raise UserError(f"{where} has no {'label' if path else 'path'}. Fill it in or remove the row.")
    side = side_named(cells.get("split", "")) if has_split else ""
    if side is None:
        raise UserError(f"{where} has the split {cells.get('split', '')!r}. Use train, validation or test.")
    is_unknown = name_key(patient) in _MISSING | {"none", "unknown"}
    return Example(path, source, label, "" if is_unknown else patient, side)


def _without_decimal(cell: str) -> str:
    """pandas writes 11 as 11.0 when its column has a gap."""
    return re.sub(r"^(\d+)[.,]0$", r"\1", cell)

"""Writing files so that a kill or a full disk never leaves half of one."""

import csv
import json
import os
import re
import secrets
import shutil
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import platformdirs

PathLike = str | os.PathLike[str]
Table = Mapping[str, Sequence[object]]  # the cells of each column, by its heading
PARTIAL = ".partial-"
_FORMULA = re.compile(r"\s*[=+\-@]|[\t\r]")
_NUMBER = re.compile(r"[+-]|[+-]?\d+(\.\d+)?([eE][+-]?\d+)?")  # a lone sign, as for a receptor's status, is no formula


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yields a scratch path that becomes `path` only if the block finishes."""
    path.parent.mkdir(parents=True, exist_ok=True)
    # Not the process id, which two machines of a cluster can share.
    scratch = path.with_name(f"{PARTIAL}{secrets.token_hex(4)}-{path.name}")
    try:
        yield scratch
        with scratch.open("rb+") as file:
            os.fsync(file.fileno())
        scratch.replace(path)
    except OSError as error:
        error.filename = str(path)
        raise
    finally:
        scratch.unlink(missing_ok=True)


def is_partial(path: Path) -> bool:
    return path.name.startswith(PARTIAL) or ".orbax-checkpoint-tmp" in path.name


def remove_partial(folder: Path, pattern: str = "**/*") -> None:
    """Removes what a killed process was writing. The caller must be the only one to write there now."""
    for path in list(filter(is_partial, folder.glob(pattern))):
        with suppress(OSError):
            if path.is_dir():
                shutil.rmtree(path)
            else:
                path.unlink()


def write_text(path: Path, text: str) -> None:
    with replacing(path) as scratch:
        scratch.write_text(text, encoding="utf-8", errors="backslashreplace")


def write_json(path: Path, content: Any) -> None:
    write_text(path, json.dumps(content, indent=1, allow_nan=False) + "\n")


def write_csv(path: Path, header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    """Text that a spreadsheet would run as a formula gets a leading apostrophe."""
    with replacing(path) as scratch, scratch.open("w", encoding="utf-8", errors="backslashreplace", newline="") as file:
        writer = csv.writer(file)
        writer.writerow(map(_inert, header))
        writer.writerows([_inert(cell) for cell in row] for row in rows)


def write_table(path: Path, table: Table) -> None:
    write_csv(path, list(table), zip(*table.values(), strict=True))


def _inert(cell: object) -> object:
    return f"'{cell}" if isinstance(cell, str) and _FORMULA.match(cell) and not _NUMBER.fullmatch(cell) else cell


def cache_folder() -> Path:
    """Where downloads, compiled programs and the results of stages are kept between runs."""
    return Path(os.environ.get("MCUA_CACHE") or platformdirs.user_cache_dir("mcua_jax")).absolute()

"""The results of stages, kept in the cache folder for any later run, under a key of all that they depend on.

It needs no lock. A file appears whole or not at all and never changes, and one that has gone or is damaged is only a
miss. A run copies what it reads, so it does not mind what is removed afterwards.
"""

import functools
import math
import os
import secrets
import shutil
import time
import zipfile
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from datetime import datetime
from pathlib import Path
from typing import NamedTuple

import numpy as np

from mcua_jax.errors import UserError
from mcua_jax.files import PARTIAL, cache_folder, replacing, write_text
from mcua_jax.progress import log

_DEFAULT_GB = 20
_DESCRIPTION = "description.txt"
_ABANDONED_SECONDS = 3600
_DAMAGE = EOFError, ValueError, KeyError, NotImplementedError, zipfile.BadZipFile


class StoredStage(NamedTuple):
    description: str
    size: int  # in bytes
    last_used: datetime


def store_folder() -> Path:
    # MCUA_CACHE may name a folder of the user's, and this one is emptied without asking.
    return cache_folder() / "mcua-stages"


def limit_bytes() -> float:
    """0 switches the store off."""
    text = os.environ.get("MCUA_CACHE_GB") or _DEFAULT_GB
    with suppress(ValueError):
        if 0 <= float(text) < math.inf:
            return float(text) * 1e9
    raise UserError(f"MCUA_CACHE_GB={text} must be a number of gigabytes, or 0 to store nothing.")


def is_open() -> bool:
    """Makes the folder private. That fails if it is another user's, whose files must not be trusted."""
    if not limit_bytes():
        return False
    try:
        store_folder().mkdir(0o700, parents=True, exist_ok=True)
        store_folder().chmod(0o700)
    except OSError as error:
        _note_failure(store_folder(), error.strerror)
        return False
    return True


@functools.cache
def _note_failure(folder: Path, cause: str | None) -> None:
    log.warning(f"Cannot keep stages for later runs in {folder}: {cause}. MCUA_CACHE names another folder.")


@dataclass(frozen=True)
class Entry:
    """The files under one key. Each holds named arrays."""

    key: str
    description: str

    @property
    def folder(self) -> Path:
        return store_folder() / self.key

    def add(self, arrays: Mapping[str, np.ndarray]) -> None:
        """A full disk costs later runs their head start, and this one nothing."""
        if sum(array.nbytes for array in arrays.values()) > limit_bytes() or not is_open():
            return
        try:
            with replacing(self.folder / f"{secrets.token_hex(8)}.npz") as scratch:
                np.savez(scratch, allow_pickle=False, **arrays)
            write_text(self.folder / _DESCRIPTION, self.description)
        except OSError as error:
            _note_failure(store_folder(), error.strerror)
        _trim()

    def files(self) -> list[Path]:
        return [path for path in _listed(self.folder) if path.suffix == ".npz" and not path.name.startswith(PARTIAL)]

    def read(self, file: Path, *names: str) -> dict[str, np.ndarray] | None:
        """These arrays of a file, or all of them. A damaged file fails its checksum, and is removed."""
        try:
            with np.load(file) as arrays:
                found = {name: arrays[name] for name in names or arrays}
            if not names:
                os.utime(file)
            return found
        except _DAMAGE:
            with suppress(OSError):
                file.unlink()
        except OSError:
            pass
        return None


def _listed(folder: Path) -> list[Path]:
    """Another process may remove the folder at any time."""
    try:
        return sorted(folder.iterdir())
    except OSError:
        return []


def _sizes_and_times(folder: Path) -> Iterator[tuple[Path, int, float]]:
    for file in _listed(folder):
        with suppress(FileNotFoundError):
            if file.name != _DESCRIPTION:
                status = file.stat()
                yield file, status.st_size, status.st_mtime


def _trim() -> None:
    """Removes what a killed process left, and the least recently used files past the limit."""
    files = [found for folder in _listed(store_folder()) for found in _sizes_and_times(folder)]
    room = limit_bytes()
    for file, size, used in sorted(files, key=lambda found: -found[2]):
        if file.name.startswith(PARTIAL):
            must_go = time.time() - used > _ABANDONED_SECONDS
        else:
            room -= size
            must_go = room < 0
        if must_go:
            with suppress(OSError):
                file.unlink()
                if not any(_sizes_and_times(file.parent)):
                    (file.parent / _DESCRIPTION).unlink(missing_ok=True)
                    file.parent.rmdir()


def list_cache() -> list[StoredStage]:
    """The fine-tuned backbones and features that the cache folder holds, the latest first.

    >>> clear_cache() >= 0, list_cache()
    (True, [])
    """
    stages = []
    for folder in _listed(store_folder()):
        if files := list(_sizes_and_times(folder)):
            _, sizes, times = zip(*files, strict=True)
            description = "unfinished"
            with suppress(OSError):
                description = (folder / _DESCRIPTION).read_text(encoding="utf-8", errors="replace")
            stages.append(StoredStage(description, sum(sizes), datetime.fromtimestamp(max(times))))
    return sorted(stages, key=lambda stage: stage.last_used, reverse=True)


def clear_cache() -> int:
    """Removes every stored stage, and gives the bytes freed. Downloads and compiled programs stay, and so do runs.

    >>> _ = clear_cache()
    >>> clear_cache()
    0
    """
    before = sum(stage.size for stage in list_cache())
    for folder in _listed(store_folder()):
        shutil.rmtree(folder, ignore_errors=True)
    return max(before - sum(stage.size for stage in list_cache()), 0)

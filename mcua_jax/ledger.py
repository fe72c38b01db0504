"""`ledger.json`: which checkpoints and logits are a run's own. Another run's would fit, and give a wrong result."""

import hashlib
import json
import zipfile
from collections.abc import Iterable
from pathlib import Path

from mcua_jax.errors import UserError, reading
from mcua_jax.files import write_json


def identity_of(path: Path) -> str | None:
    """Without reading the arrays. None for what is missing or damaged, which its own reader will report."""
    try:
        if path.is_dir():
            # Orbax notes here, to the nanosecond, when it wrote the checkpoint.
            content = (path / "_CHECKPOINT_METADATA").read_bytes()
        else:
            with zipfile.ZipFile(path) as archive:
                content = repr([(entry.filename, entry.CRC) for entry in archive.infolist()]).encode()
    except (OSError, zipfile.BadZipFile):
        return None
    return hashlib.sha256(content).hexdigest()[:16]


def digest(content: object) -> str:
    """Of anything that JSON can hold."""
    return hashlib.sha256(json.dumps(content, sort_keys=True).encode()).hexdigest()[:16]


def entries(folder: Path) -> dict[str, str]:
    """A run of format 1 has none."""
    file = folder / "ledger.json"
    with reading(file):
        return dict(json.loads(file.read_bytes())) if file.exists() else {}


def record(folder: Path, paths: Iterable[Path]) -> None:
    found = {path.relative_to(folder).as_posix(): identity_of(path) for path in paths}
    write_json(folder / "ledger.json", entries(folder) | found)


def forget(folder: Path, paths: Iterable[Path]) -> None:
    """Comes before they are replaced, so that a kill in between leaves a run that opens."""
    names = {path.relative_to(folder).as_posix() for path in paths}
    write_json(folder / "ledger.json", {name: x for name, x in entries(folder).items() if name not in names})


def require_own(folder: Path, prefix: str) -> None:
    """Checks every entry whose path starts so."""
    for name, identity in entries(folder).items():
        if name.startswith(prefix) and identity_of(folder / name) not in (identity, None):
            raise UserError(
                f"{folder / name} is from another run. Restore this run's own, or train in a new --workdir."
            )

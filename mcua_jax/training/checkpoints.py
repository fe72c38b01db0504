"""Orbax checkpoints of nested dictionaries of arrays.

They are saved from host memory, so they open on any number of devices, and they carry a checksum, because the
storage format notices a missing file but not every changed byte.
"""

import hashlib
from pathlib import Path
from typing import Any

import jax
import numpy as np
import orbax.checkpoint as ocp

from mcua_jax.errors import UserError

Tree = dict[str, Any]


def names_in(tree: Any) -> Any:
    """The pytree with each array replaced by its name in a checkpoint, such as `params.head.kernel`."""
    return jax.tree.map_with_path(lambda path, _: jax.tree_util.keystr(path, simple=True, separator="."), tree)


def by_name(tree: Any) -> Tree:
    return dict(zip(jax.tree.leaves(names_in(tree)), jax.tree.leaves(tree), strict=True))


def _checksum(tree: Tree) -> np.ndarray:
    digest = hashlib.sha256()
    for leaf in jax.tree.leaves(tree):
        flat = np.ascontiguousarray(leaf).reshape(-1)
        digest.update(flat.view(np.uint8).data)
    return np.frombuffer(digest.digest(), np.uint8)


def save(path: Path, tree: Tree) -> None:
    """Returns when the checkpoint is whole; until then `path` does not exist. Every host must call it."""
    tree = jax.tree.map(np.asarray, tree)
    try:
        with ocp.Checkpointer(ocp.PyTreeCheckpointHandler()) as checkpointer:
            checkpointer.save(path, {"tree": tree, "checksum": _checksum(tree)})
    except (OSError, ValueError) as error:
        full = any(sign in str(error) for sign in ("No space left", "quota exceeded"))
        cause = "the disk is full" if full else str(error).splitlines()[0][:200]
        raise UserError(f"Could not save {path}: {cause}. Mend that, and the same command resumes.") from error


def load(path: Path, remedy: str = "Restore it from a copy, or train in a new --workdir") -> Tree:
    damaged = UserError(f"The checkpoint {path} is missing or damaged. {remedy}.")
    try:
        with ocp.Checkpointer(ocp.PyTreeCheckpointHandler()) as checkpointer:
            stored = checkpointer.restore(path)
        tree, checksum = stored["tree"], stored["checksum"]
    except Exception as error:  # Orbax wraps some read failures in a bare Exception
        raise damaged from error
    if not np.array_equal(checksum, _checksum(tree)):
        raise damaged
    return tree

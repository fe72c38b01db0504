"""Keys for the store: digests of everything that a stage's result depends on."""

import hashlib
from typing import Any

import jax
import numpy as np
import PIL

from mcua_jax import devices, store
from mcua_jax.run import package_version


def uses_store() -> bool:
    """Of several hosts only the first does, since the others may have other cache folders."""
    return devices.is_writer() and store.is_open()


def key_of(program: str, *inputs: Any) -> str:
    """`program` is the text of the lowered step, and `inputs` are pytrees of all else that it is given.

    That text covers the architecture, its settings, the precision and the kernels, and a plugin's code too, so no
    list of them can fall out of date.
    """
    environment = package_version(), jax.__version__, PIL.__version__, devices.describe()
    digest = hashlib.sha256(f"{environment}{program}".encode())
    for path, leaf in jax.tree.leaves_with_path(inputs):
        array = np.ascontiguousarray(leaf)
        digest.update(f"{jax.tree_util.keystr(path)}{array.dtype}{array.shape}".encode())
        digest.update(array.reshape(-1).view(np.uint8).data)
    return digest.hexdigest()[:32]

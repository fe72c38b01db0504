"""Reading `torch.save` files without PyTorch, since some pathology models come in no other form."""

import pickle
import zipfile
from collections import OrderedDict
from pathlib import Path
from typing import Any

import ml_dtypes
import numpy as np

_STORAGES = {"FloatStorage": "<f4", "HalfStorage": "<f2", "LongStorage": "<i8", "BFloat16Storage": ml_dtypes.bfloat16}


def _tensor(storage: np.ndarray, offset: int, shape: tuple[int, ...], strides: tuple[int, ...], *_: Any) -> np.ndarray:
    # The constructor checks that the view stays inside the storage.
    size = storage.itemsize
    return np.ndarray(shape, storage.dtype, storage.view(np.uint8), offset * size, [step * size for step in strides])


def read_torch_file(path: Path) -> dict[str, np.ndarray]:
    """Reads a plain dictionary of tensors. A file that would run any other code is refused."""

    class TensorsOnly(pickle.Unpickler):
        def find_class(self, module: str, name: str) -> Any:
            allowed = {"collections.OrderedDict": OrderedDict, "torch._utils._rebuild_tensor_v2": _tensor}
            if module == "torch" and name in _STORAGES:
                return name
            if f"{module}.{name}" not in allowed:
                raise ValueError(f"it holds a {module}.{name}, and only plain tensors are read")
            return allowed[f"{module}.{name}"]

        def persistent_load(self, reference: Any) -> np.ndarray:
            _, kind, key, *_ = reference
            return np.frombuffer(archive.read(f"{root}/data/{key}"), _STORAGES[kind])

    try:
        with zipfile.ZipFile(path) as archive:
            root = archive.namelist()[0].partition("/")[0]
            tensors = TensorsOnly(archive.open(f"{root}/data.pkl")).load()
    except (zipfile.BadZipFile, KeyError, pickle.UnpicklingError) as error:
        raise ValueError("it is neither safetensors nor a file of PyTorch 1.6 or later") from error
    if not isinstance(tensors, dict) or not all(isinstance(tensor, np.ndarray) for tensor in tensors.values()):
        raise ValueError("it is not a plain dictionary of tensors")
    return dict(tensors)

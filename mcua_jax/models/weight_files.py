"""Finding a checkpoint's files, from a file, a folder or a name on the Hugging Face hub."""

import json
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import NamedTuple

from mcua_jax.config import hub_name
from mcua_jax.errors import UserError
from mcua_jax.progress import log

_DAY_SECONDS = 24 * 3600
_INDEX = ".index.json"  # lists the shards of a large checkpoint
_USUAL_NAMES = ("model.safetensors", f"model.safetensors{_INDEX}", "pytorch_model.bin", f"pytorch_model.bin{_INDEX}")
Find = Callable[[str], Path | None]


class WeightFiles(NamedTuple):
    """`find` gives a file that came with the tensors, such as `config.json`, or None."""

    shards: list[Path]
    find: Find


def locate(name: str) -> WeightFiles:
    path = Path(name).expanduser()
    file = _in_folder(name, path) if path.is_dir() else path if path.is_file() else _from_hub(name)
    find = partial(_beside, file) if path.exists() else partial(_in_same_commit, name, file)
    if not file.name.endswith(_INDEX):
        return WeightFiles([file], find if _owns_folder(file) else lambda _: None)
    shards = []
    for shard in sorted(set(json.loads(file.read_bytes())["weight_map"].values())):
        if (found := find(shard)) is None:
            raise UserError(f"The weights {name} lack their shard {shard}. Fetch them again.")
        shards.append(found)
    return WeightFiles(shards, find)


def _owns_folder(file: Path) -> bool:
    """Where a folder also has weights under a usual name, its config describes those."""
    return file.name in _USUAL_NAMES or not any(_beside(file, usual) for usual in _USUAL_NAMES)


def _beside(file: Path, name: str) -> Path | None:
    other = file.parent / name
    return other if other.is_file() else None


def _in_folder(name: str, folder: Path) -> Path:
    for usual in _USUAL_NAMES:
        if (folder / usual).is_file():
            return folder / usual
    raise _no_weights(name)


def _no_weights(name: str) -> UserError:
    return UserError(f"{name} has no model.safetensors or pytorch_model.bin. Name the weights file itself.")


def _from_hub(name: str) -> Path:
    """The cache comes first, so a model that has been fetched once needs no network and does not change."""
    import huggingface_hub
    from huggingface_hub import errors

    repository, revision = hub_name(name)
    try:
        for usual in _USUAL_NAMES:
            cached = huggingface_hub.try_to_load_from_cache(repository, usual, revision=revision)
            if isinstance(cached, str):
                return Path(cached)
        for usual in _USUAL_NAMES:
            with suppress(errors.RemoteEntryNotFoundError):
                return _download(repository, usual, revision)
    except (OSError, errors.HFValidationError) as error:
        raise UserError(
            f"The weights {name!r} are not a local path and could not be had from the Hugging Face hub "
            f"({type(error).__name__}).\nCheck the name, the network and `hf auth login`, "
            "or set --config.branches.N.weights to a local copy."
        ) from error
    raise _no_weights(name)


def _download(repository: str, file: str, revision: str | None) -> Path:
    from huggingface_hub import constants, hf_hub_download

    # The hub's HTTP client overflows on a timeout of over 24 days, and this setting outranks any argument.
    constants.HF_HUB_ETAG_TIMEOUT = min(constants.HF_HUB_ETAG_TIMEOUT, _DAY_SECONDS)
    return Path(hf_hub_download(repository, file, revision=revision))


def _in_same_commit(name: str, weights: Path, file: str) -> Path | None:
    """None if the model has no such file, or if it is not cached and the hub cannot be reached."""
    import huggingface_hub
    from huggingface_hub import errors

    repository, _ = hub_name(name)
    commit = weights.parent.name
    cached = huggingface_hub.try_to_load_from_cache(repository, file, revision=commit)
    if cached is not None:
        return Path(cached) if isinstance(cached, str) else None
    try:
        return _download(repository, file, commit)
    except errors.RemoteEntryNotFoundError:
        return None
    except errors.LocalEntryNotFoundError:
        log.warning(f"The hub cannot be reached to see if {name} has a {file}, and the cache has none.")
        return None
    except OSError as error:
        raise UserError(f"Cannot fetch {file} of {name}: {error}") from error

"""Who may write to a run folder: the locks, and whether a command continues the run that is there."""

from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

import filelock

from mcua_jax.config import Config
from mcua_jax.errors import UserError
from mcua_jax.plugins import changed_plugins, plugins_of, sampler_label
from mcua_jax.presets import to_dict
from mcua_jax.run import Run

# These change how a run is computed and not its result, so a resumed run may set them anew.
FREE_SETTINGS = ("cache_gb", "checkpoint_seconds")
_NEW_FOLDER = "Choose a new --workdir, which reuses the cached stages that still hold"


def earlier_run(folder: Path, config: Config) -> Run | None:
    """The run that `folder` holds, or None if it is free. It must have this config, and the same plugins."""
    if not (folder / "config.json").exists():
        holds_files = folder.is_file() or any(not path.name.startswith(".") for path in folder.glob("*"))
        # A job for another fold may have started the run meanwhile, and it writes the config first.
        if holds_files and not (folder / "config.json").exists():
            raise UserError(f"--workdir={folder} holds files that are not a run. Choose a new or empty folder.")
        return None
    run = Run.open(folder, finished=False)
    # A sampler can be drawn again, unless a finished run's predictions rest on it.
    free = run.config.gate.samplers[1 if run.is_finished else 0 :]
    old, new = (_fixed_fields(one, run.is_finished) for one in (run.config, continuing(run, config)))
    if changed := list(_differences(old, new)):
        raise UserError(
            f"{folder} holds a run with another config ({changed[0]} differs). {_NEW_FOLDER}.\n"
            f"To go on with that run as it began, pass --config={folder / 'config.json'}."
        )
    free_labels = set(map(sampler_label, free))
    for label, plugin in changed_plugins(run).items():
        if label not in free_labels:
            raise UserError(f"{plugin.file} has changed since {folder} was trained with its {label}. {_NEW_FOLDER}.")
    if absent := sorted(run.plugins.keys() - plugins_of(run.config).keys() - free_labels):
        raise UserError(f"{folder} was trained with a {absent[0]} of your own. Pass its file as --plugin.")
    return run


def continuing(run: Run, config: Config) -> Config:
    """The command that began a run of format 1 had no `fold_seed` to give, and trained no final model."""
    if run.first_format > 1:
        return config
    return replace(config, fold_seed=config.fold_seed or run.config.fold_seed, final_model=False)


def _fixed_fields(config: Config, is_finished: bool) -> dict[str, Any]:
    deciding = config.gate.samplers[0]
    fields = {name: value for name, value in to_dict(config).items() if name not in FREE_SETTINGS}
    for branch, stored in zip(config.branches, fields["branches"], strict=True):
        # Either setting can state the same statistics.
        stored.update(input_statistics=branch.stated_statistics, raw_pixels_for=None)
    fields["gate"]["samplers"] = deciding
    fields["samplers"] = {deciding: config.sampler_settings[deciding]} if is_finished else {}
    return fields


def _differences(old: Any, new: Any, path: tuple[str, ...] = ()) -> Iterator[str]:
    if isinstance(old, list) and isinstance(new, list) and len(old) == len(new):
        old, new = dict(enumerate(old)), dict(enumerate(new))
    if isinstance(old, dict) and isinstance(new, dict):
        for key in old | new:
            yield from _differences(old.get(key), new.get(key), (*path, str(key)))
    elif old != new:
        yield ".".join(path)


@contextmanager
def locked(folder: Path, folds: Iterable[int]) -> Iterator[None]:
    """Claims these folds. The system releases a lock when its process dies, so a kill never blocks a resumption."""
    folder.mkdir(parents=True, exist_ok=True)
    with ExitStack() as stack:
        try:
            for fold in folds:
                stack.enter_context(filelock.FileLock(folder / f".lock{fold}").acquire(blocking=False))
        except filelock.Timeout as error:
            raise UserError(
                f"{folder} is in use by another process. Wait for it, or choose another --workdir.\n"
                f"If none is running on any machine, the lock is stale: delete {folder}/.lock*"
            ) from error
        yield


def starting(folder: Path) -> filelock.BaseFileLock:
    """Jobs for different folds take turns to check and write the files that they share."""
    return filelock.FileLock(folder / ".lock")

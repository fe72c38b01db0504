"""Loading a config from a preset or a file, and changing its fields by name."""

import ast
import json
import runpy
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from pydantic import TypeAdapter, ValidationError

from mcua_jax.config import Config
from mcua_jax.errors import UserError
from mcua_jax.files import PathLike

_PACKAGE = Path(__file__).parent
# A wheel has the presets inside the package; a checkout has them beside it.
PRESET_FOLDER = _PACKAGE / "configs" if (_PACKAGE / "configs").is_dir() else _PACKAGE.parent / "configs"
_CONFIG = TypeAdapter(Config)


def preset_names() -> list[str]:
    return sorted(path.stem for path in PRESET_FOLDER.glob("*.py"))


def load_config(source: PathLike | Config, overrides: Mapping[str, Any] | None = None) -> Config:
    """A preset by name, a Python file with `get_config()`, or a run's `config.json`, with dotted fields replaced.

    >>> load_config("mcua", {"finetune.epochs": 1, "branches.weights": "random"}).branches[2].weights
    'random'
    """
    fields = to_dict(source if isinstance(source, Config) else _read(str(source)))
    overrides = overrides or {}
    for name, value in overrides.items():
        path = name.split(".")
        if path[0] == "samplers" and len(path) > 2:
            # Only the sampler knows its settings, and it checks them. Its name may hold a dot.
            fields["samplers"].setdefault(".".join(path[1:-1]), {})[path[-1]] = _parse(value, None)
        else:
            _assign(fields, path, value, name)
    for stage in ("finetune", "context"):
        # `steps` replaces `epochs`, so a preset's steps would undo the epochs that were asked for.
        if f"{stage}.epochs" in overrides and f"{stage}.steps" not in overrides:
            fields[stage]["steps"] = None
    return from_dict(fields)


def to_dict(config: Config) -> dict[str, Any]:
    return _CONFIG.dump_python(config, mode="json")


def from_dict(fields: Mapping[str, Any]) -> Config:
    try:
        return _CONFIG.validate_python(fields)
    except ValidationError as error:
        raise UserError(_first_problem(error, "config")) from error


def from_stored(fields: Mapping[str, Any]) -> Config:
    """A run's config. In format 1, `seed` cut the folds too."""
    return from_dict({"fold_seed": fields["seed"], **fields})


def run_python_file(path: PathLike, function: str = "") -> Any:
    """Runs a user's config or plugin file, and returns the result of `function` if it defines one."""
    file = Path(path).expanduser()
    if not file.is_file():
        raise UserError(f"{path} is not a file. Check the path.")
    try:
        return runpy.run_path(str(file)).get(function, lambda: None)()
    except ValidationError as error:
        raise UserError(f"{path}: {_first_problem(error, error.title)}") from error


def _first_problem(error: ValidationError, root: str) -> str:
    problem = error.errors()[0]
    return f"{'.'.join(map(str, (root, *problem['loc'])))} cannot be {problem['input']!r}: {problem['msg']}."


def _read(source: str) -> Config:
    path = PRESET_FOLDER / f"{source}.py" if source in preset_names() else Path(source).expanduser()
    if not path.is_file() or path.suffix not in (".py", ".json"):
        raise UserError(
            f"--config={source} is no .py or .json file and no preset. Presets: {', '.join(preset_names())}."
        )
    if path.suffix == ".json":
        try:
            return from_stored(json.loads(path.read_bytes())["config"])
        except (ValueError, KeyError, TypeError) as error:
            raise UserError(f"{path} is not a run's config.json. Pass one, or a Python config file.") from error
    config = run_python_file(path, "get_config")
    if not isinstance(config, Config):
        raise UserError(f"{path} must define get_config(), returning a Config. The presets in configs/ show how.")
    return config


def _assign(node: Any, path: list[str], value: Any, name: str) -> None:
    key: Any = path[0]
    if isinstance(node, list) and not key.isdigit():
        for item in node:
            _assign(item, path, value, name)
        return
    known = list(node) if isinstance(node, dict) else list(map(str, range(len(node)))) if isinstance(node, list) else []
    if key not in known:
        raise UserError(f"--config.{name} is not a setting. In place of {key!r} use: {', '.join(known) or 'nothing'}.")
    key = int(key) if isinstance(node, list) else key
    if path[1:]:
        _assign(node[key], path[1:], value, name)
    else:
        node[key] = _parse(str(value) if isinstance(value, Path) else value, node[key])


def _parse(value: Any, current: Any) -> Any:
    """Reads a flag's text the way the field's present value suggests; validation has the last word."""
    if isinstance(current, str):
        return str(value)
    if isinstance(value, str):
        with suppress(ValueError, SyntaxError):
            value = ast.literal_eval(value)
    if isinstance(current, list) and not isinstance(value, list | tuple):
        return value.split(",") if isinstance(value, str) else [value]
    return value

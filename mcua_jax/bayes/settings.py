"""Giving a sampler its settings from the config."""

import inspect
from collections.abc import Callable, Collection
from typing import Any

from jaxtyping import PRNGKeyArray
from pydantic import ConfigDict, PositiveInt, TypeAdapter, ValidationError

from mcua_jax.bayes.samplers import SAMPLERS, Draws, Sampler, Trained
from mcua_jax.config import Config
from mcua_jax.errors import UserError

_COMMON_SETTINGS = {"method": str, "samples": PositiveInt}
_SETTING = ConfigDict(allow_inf_nan=False, arbitrary_types_allowed=True)


def configured(config: Config, name: str) -> Callable[[Trained, PRNGKeyArray], Draws]:
    """The sampler with the config's settings for it, checked against its signature.

    Two more settings hold for any sampler: `samples` replaces `gate.samples`, and `method` names the sampler itself.

    >>> from mcua_jax import load_config
    >>> configured(load_config("demo", {"samplers.sgld.steps": 0}), "sgld")
    Traceback (most recent call last):
    mcua_jax.errors.UserError: --config.samplers.sgld.steps cannot be 0: Input should be greater than 0.
    """
    sampler, given = SAMPLERS[config.method_of(name)], config.samplers.get(name, {})
    types, others_type = _setting_types(name, sampler, given)
    settings = {}
    for field, value in given.items():
        flag, kind = f"--config.samplers.{name}.{field}", types.get(field, others_type)
        if kind is None:
            raise UserError(f"{flag} is not a setting of {config.method_of(name)}. It has: {', '.join(types)}.")
        try:
            (settings[field],) = TypeAdapter(tuple[kind], config=_SETTING).validate_python([value])  # type: ignore[valid-type]
        except ValidationError as error:
            raise UserError(f"{flag} cannot be {value!r}: {error.errors()[0]['msg']}.") from error
    settings.pop("method", None)
    count = settings.pop("samples", config.gate.samples)
    return lambda trained, key: sampler(trained, count, key, **settings)


def _setting_types(name: str, sampler: Sampler, given: Collection[str]) -> tuple[dict[str, Any], Any]:
    """The types of the sampler's named settings, and that of any others, which is None unless it takes `**`."""
    try:
        signature = inspect.signature(sampler, eval_str=True)
    except NameError:
        signature = inspect.signature(sampler)
    parameters = list(signature.parameters.values())
    types = {}
    for one in parameters[3:]:
        if one.kind in (one.VAR_POSITIONAL, one.VAR_KEYWORD):
            continue
        if one.name in _COMMON_SETTINGS:
            raise UserError(f"The sampler {name} has an argument {one.name}, which all samplers reserve. Rename it.")
        if one.default is one.empty and one.name not in given:
            raise UserError(f"The sampler {name} needs --config.samplers.{name}.{one.name}. Give it a value.")
        types[one.name] = Any if one.annotation is one.empty or isinstance(one.annotation, str) else one.annotation
    takes_others = any(one.kind is one.VAR_KEYWORD for one in parameters)
    return types | _COMMON_SETTINGS, Any if takes_others else None

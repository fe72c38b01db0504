"""MCUa and 3E-Net in JAX. Each command of `mcua` is one function here, and `load` gives a run's model."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from mcua_jax.data.memory import in_memory as in_memory
    from mcua_jax.data.reading import DataSource as DataSource
    from mcua_jax.errors import UserError as UserError
    from mcua_jax.model import Model as Model
    from mcua_jax.model import init as init
    from mcua_jax.model import load as load
    from mcua_jax.pipelines.audit import audit as audit
    from mcua_jax.pipelines.calibrate import calibrate as calibrate
    from mcua_jax.pipelines.compare import compare as compare
    from mcua_jax.pipelines.embed import embed as embed
    from mcua_jax.pipelines.evaluate import evaluate as evaluate
    from mcua_jax.pipelines.explain import explain as explain
    from mcua_jax.pipelines.predict import predict as predict
    from mcua_jax.pipelines.sample import sample as sample
    from mcua_jax.pipelines.slide import classify_slide as classify_slide
    from mcua_jax.pipelines.train import train as train
    from mcua_jax.presets import load_config as load_config
    from mcua_jax.store import clear_cache as clear_cache
    from mcua_jax.store import list_cache as list_cache

# Imported on first use, so that `--help` and `eval` do not wait for JAX.
_HOMES = {
    "UserError": "errors",
    "DataSource": "data.reading",
    "in_memory": "data.memory",
    "load_config": "presets",
    **dict.fromkeys(("Model", "init", "load"), "model"),
    "classify_slide": "pipelines.slide",
    **dict.fromkeys(("clear_cache", "list_cache"), "store"),
    **{name: f"pipelines.{name}" for name in ("audit", "calibrate", "evaluate", "explain", "predict", "train")},
    **{name: f"pipelines.{name}" for name in ("compare", "embed", "sample")},
}
__all__ = sorted(_HOMES)


def __dir__() -> list[str]:
    return __all__


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f"{__name__}.{_HOMES[name]}"), name)

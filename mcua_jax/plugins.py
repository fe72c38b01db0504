"""Which of a user's files a run was made with, so that it notices when one has changed."""

import json

from mcua_jax.config import Config
from mcua_jax.progress import log
from mcua_jax.registry import PLUGINS, Plugin
from mcua_jax.run import Run


def plugins_of(config: Config) -> dict[str, Plugin]:
    """The loaded plugins that a run of this config is made with, under labels such as `loss evidential`."""
    stages = config.finetune, config.context
    parts = [
        *(("architecture", branch.architecture) for branch in config.branches),
        ("context network", config.context.network),
        *(("loss", stage.loss) for stage in stages),
        *(("optimiser", stage.optimiser) for stage in stages),
    ]
    labelled = {f"{kind} {name}": (kind, name) for kind, name in parts}
    labelled |= {sampler_label(name): ("sampler", config.method_of(name)) for name in config.gate.samplers}
    return {label: PLUGINS[key] for label, key in labelled.items() if key in PLUGINS}


def sampler_label(name: str) -> str:
    return f"sampler {name}"


def digests_of(config: Config) -> dict[str, str]:
    return {label: plugin.digest for label, plugin in plugins_of(config).items()}


def sampler_version(config: Config, name: str) -> str:
    """Changes with the sampler's settings and with its file."""
    return json.dumps([config.sampler_settings[name], digests_of(config).get(sampler_label(name))], sort_keys=True)


def gate_digests(config: Config) -> dict[str, str]:
    """Those of the score and the combiner, which only a certified threshold depends on."""
    keys = ("score", config.gate.score), ("combiner", config.gate.combiner)
    return {" ".join(key): PLUGINS[key].digest for key in keys if key in PLUGINS}


def changed_plugins(run: Run) -> dict[str, Plugin]:
    """Those that are loaded from other text than the run was made with, or in place of a built-in part."""
    changed = {label: one for label, one in plugins_of(run.config).items() if run.plugins.get(label) != one.digest}
    # Format 1 did not record its plugins.
    return {label: one for label, one in changed.items() if label in run.plugins or run.first_format > 1}


def note_changed_plugins(run: Run) -> None:
    """No error, because the edit may have been to another part of the file, and the run must still open."""
    for label, plugin in changed_plugins(run).items():
        remedy = "`mcua sample` draws it again" if label.startswith("sampler ") else "restore it, or train again"
        log.warning(
            f"{plugin.file} has changed since {run.folder.name} was made with its {label}. If that part has, {remedy}."
        )

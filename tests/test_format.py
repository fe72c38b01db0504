"""What a released run folder looks like. A change here needs a new format version and a migration."""

import json

import jax
import numpy as np
from helpers import ROOT

from mcua_jax.presets import from_dict, to_dict
from mcua_jax.training import checkpoints

FORMAT_1 = ROOT / "tests/format_1.json"


def layout(folder):
    """The names and shapes of all that a later release must read, but no values."""
    arrays = {file.relative_to(folder).as_posix(): dict(np.load(file)) for file in folder.glob("**/*.npz")}
    for name in ("backbone", "fold0/head", "fold0/context0"):
        arrays[name] = checkpoints.load(folder / "checkpoints/tiny" / name)
    stored = json.loads((folder / "config.json").read_text())
    return {
        "config": stored.pop("config"),
        "keys": sorted([*stored, *stored["data"]]),
        "spec": json.loads((folder / "checkpoints/tiny/backbone.json").read_text()),
        "shapes": jax.tree.map(lambda x: "x".join(map(str, x.shape)), arrays),
    }


def test_a_run_has_the_layout_of_format_1(trained):
    released, now = json.loads(FORMAT_1.read_text()), layout(trained)
    # Settings may be added, with defaults that keep an old config's meaning.
    assert to_dict(from_dict(released.pop("config"))) == now.pop("config")
    assert now == released

"""`calibration.json`: the threshold that `calibrate` has certified."""

import json
import math
from collections.abc import Mapping
from typing import Any

from mcua_jax import ledger
from mcua_jax.errors import UserError
from mcua_jax.evaluation.wording import certified_goal
from mcua_jax.files import write_json
from mcua_jax.plugins import gate_digests
from mcua_jax.progress import log
from mcua_jax.run import Run


def _referral_rules(run: Run) -> list[str]:
    """What decides, beside the threshold, which images are answered. A certificate is for one such set."""
    return ["quality", "tissue", "agreement", *(["familiarity"] if run.familiarity_file.exists() else [])]


def _checksum(run: Run, content: Mapping[str, Any]) -> str:
    """Ties the content to this run's data and backbones."""
    backbones = {name: identity for name, identity in ledger.entries(run.folder).items() if name.endswith("/backbone")}
    return ledger.digest([content, run.data.fingerprint, backbones])


def save_certificate(run: Run, facts: Mapping[str, object]) -> None:
    content = {**facts, "plugins": gate_digests(run.config), "rules": _referral_rules(run)}
    write_json(run.calibration_file, content | {"checksum": _checksum(run, content)})


def read_certificate(run: Run) -> dict[str, Any] | None:
    """One of format 1 has neither `rules` nor a checksum, so only its numbers can be checked."""
    file = run.calibration_file
    if not file.exists():
        return None
    try:
        stored = dict(json.loads(file.read_bytes()))
        checksum = stored.pop("checksum", None)
        if run.first_format == 1 and checksum is None and stored.keys().isdisjoint(("rules", "plugins")):
            is_sound = 0 <= stored["threshold"] < math.inf and 0 < stored["max_error"] < 1
        else:
            is_sound = checksum == _checksum(run, stored)
    except (ValueError, KeyError, TypeError):
        is_sound = False
    if not is_sound:
        raise UserError(
            f"{file} has been edited, or is from another run, so it certifies nothing.\n"
            "Calibrate again, or delete it. To use a threshold of your own, pass --threshold."
        )
    return stored


def goal_of(certificate: Mapping[str, Any]) -> str:
    return certified_goal(certificate["max_error"], certificate.get("max_miss"))


def certified_threshold(run: Run) -> float | None:
    stored = read_certificate(run)
    if stored is None:
        return None
    if stored.get("plugins", {}).items() - gate_digests(run.config).items():
        file = run.calibration_file
        raise UserError(f"The plugin of the score or combiner has changed since {file}. Calibrate again, or delete it.")
    if stored.get("rules") == _referral_rules(run):
        log.info(f"Using the threshold certified for {goal_of(stored)}.")
    else:
        log.warning(f"The threshold was certified for {goal_of(stored)} under other referral rules. Calibrate again.")
    return stored["threshold"]

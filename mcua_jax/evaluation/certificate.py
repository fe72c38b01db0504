"""`calibration.json`: the threshold that `calibrate` has certified."""

import json
from collections.abc import Mapping

from mcua_jax.errors import UserError
from mcua_jax.evaluation.wording import certified_goal
from mcua_jax.files import write_json
from mcua_jax.plugins import gate_digests
from mcua_jax.progress import log
from mcua_jax.run import Run, reading


def _referral_rules(run: Run) -> list[str]:
    """What decides, beside the threshold, which images are answered. A certificate is for one such set."""
    return ["quality", "tissue", "agreement", *(["familiarity"] if run.familiarity_file.exists() else [])]


def save_certificate(run: Run, facts: Mapping[str, object]) -> None:
    write_json(run.calibration_file, {**facts, "plugins": gate_digests(run.config), "rules": _referral_rules(run)})


def certified_threshold(run: Run) -> float | None:
    file = run.calibration_file
    if not file.exists():
        return None
    with reading(file):
        stored = json.loads(file.read_bytes())
        if stored.get("plugins", {}).items() - gate_digests(run.config).items():
            raise UserError(
                f"The plugin of the score or combiner has changed since {file}. Calibrate again, or delete it."
            )
        goal = certified_goal(stored["max_error"], stored.get("max_miss"))
        if stored.get("rules") == _referral_rules(run):
            log.info(f"Using the threshold certified for {goal}.")
        else:
            log.warning(f"The threshold was certified for {goal} under other referral rules. Calibrate again.")
        return stored["threshold"]

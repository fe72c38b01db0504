"""The table of one row for each image, as `eval`, `predict` and `slide` write it."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

from mcua_jax.evaluation.judge import Verdicts

_COLUMNS = ("prediction", "referral", "best_guess", "uncertainty", "voters")


@dataclass(frozen=True)
class Prediction:
    """`prediction` is empty exactly when `referral` gives a reason. An unreadable image has only that."""

    prediction: str = ""
    referral: str = ""
    best_guess: str = ""
    uncertainty: float | None = None
    voters: int = 0
    probabilities: dict[str, float] = field(default_factory=dict)

    @property
    def is_unreadable(self) -> bool:
        return not self.probabilities

    def cells(self, classes: Sequence[str]) -> list[object]:
        return [*(getattr(self, name) for name in _COLUMNS), *(self.probabilities.get(name) for name in classes)]


def columns(classes: Sequence[str]) -> list[str]:
    return [*_COLUMNS, *(f"p_{name}" for name in classes)]


def predictions(verdicts: Verdicts, classes: Sequence[str]) -> Iterator[Prediction]:
    decisions, votes = verdicts.decisions, verdicts.votes
    for row, referral in enumerate(verdicts.referrals):
        probabilities = decisions.probabilities[row]
        yield Prediction(
            "" if referral else classes[probabilities.argmax()],
            str(referral),
            classes[votes.static[row].argmax()],
            float(votes.uncertainty[row]),
            int(decisions.voting[row].sum()),
            dict(zip(classes, probabilities.tolist(), strict=True)),
        )

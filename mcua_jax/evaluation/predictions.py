"""The table of one row for each image, as `eval`, `predict` and `slide` write it."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

from mcua_jax.uncertainty.gate import Decisions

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


def predictions(decisions: Decisions, classes: Sequence[str]) -> Iterator[Prediction]:
    votes = decisions.votes
    for row, referral in enumerate(decisions.referrals):
        probabilities = decisions.probabilities[row]
        yield Prediction(
            prediction="" if referral else classes[probabilities.argmax()],
            referral=str(referral),
            best_guess=classes[votes.static[row].argmax()],
            uncertainty=float(votes.uncertainty[row]),
            voters=int(decisions.voting[row].sum()),
            probabilities=dict(zip(classes, probabilities.tolist(), strict=True)),
        )

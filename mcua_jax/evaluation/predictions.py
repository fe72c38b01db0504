"""The table of one row for each image, as `eval`, `predict` and `slide` write it."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

from mcua_jax.data.dataset import Columns, name_key
from mcua_jax.evaluation.study import Groups
from mcua_jax.files import Table
from mcua_jax.uncertainty.gate import DISPUTED, UNCERTAIN, Decisions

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

    @property
    def is_assessed(self) -> bool:
        """Whether the image was fit for the members to judge, so that their numbers mean something."""
        return self.referral in ("", UNCERTAIN, DISPUTED)

    def probability_of(self, classes: Sequence[str]) -> float | None:
        return None if self.is_unreadable else sum(self.probabilities[name] for name in classes)


def prediction_table(
    identities: Table,
    results: Sequence[Prediction],
    classes: Sequence[str],
    groups: Groups | None = None,
    further: Columns | None = None,
) -> Table:
    """`identities` are the leading columns. A further column with one of our headings gets the prefix `manifest_`."""
    table = dict(identities)
    table |= {name: [getattr(result, name) for result in results] for name in _COLUMNS}
    for name, members in ({name: [name] for name in classes} | dict(groups or {})).items():
        table[f"p_{name}"] = [result.probability_of(members) for result in results]
    for heading, cells in (further or {}).items():
        while name_key(heading) in map(name_key, table):
            heading = f"manifest_{heading}"
        table[heading] = cells
    return table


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

"""The figures that a study quotes: by group of classes, by patient, by a manifest's columns, and of its cohort."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np
from jaxtyping import Bool

from mcua_jax.data.dataset import Columns, number_patients, rows_by_name
from mcua_jax.evaluation import metrics as m
from mcua_jax.evaluation.diagnosis import Diagnosis, Pooling
from mcua_jax.evaluation.intervals import Amounts, Resamples
from mcua_jax.evaluation.metrics import Flags, Labels, Metrics
from mcua_jax.evaluation.study import Study, column_named
from mcua_jax.run import Images
from mcua_jax.uncertainty.gate import Decisions

_MOST_VALUES = 20  # a column with more is an id or a measurement, and is tabulated only on request


class Outcomes(NamedTuple):
    """Of images or of patients. `answers` count only where `answered`. A patient may have several true classes."""

    truth: Bool[np.ndarray, "row class"]
    guesses: Labels
    answers: Labels
    answered: Flags
    resamples: Resamples

    @classmethod
    def of(cls, images: Images, decisions: Decisions, rows: list[int] | slice = slice(None)) -> "Outcomes":
        static = decisions.votes.static[rows]
        truth = np.eye(static.shape[1], dtype=bool)[images.labels[rows]]
        resamples = Resamples(number_patients(images.patients[rows]))
        return cls(truth, static.argmax(axis=1), decisions.classes[rows], decisions.answered[rows], resamples)

    def share(self, name: str, flags: Flags, among: Amounts) -> Metrics:
        part = flags * among
        return {name: m.ratio(part.sum(), among.sum()), f"{name}_interval": self.resamples.share(part, among)}

    def accuracies(self) -> Metrics:
        labels, has_one_class = self.truth.argmax(axis=1), self.truth.sum(axis=1) == 1
        return {
            **self.share("accuracy", self.guesses == labels, has_one_class),
            "answered": int(self.answered.sum()),
            **self.share("wa_acc", self.answers == labels, has_one_class & self.answered),
            **self.share("referred", ~self.answered, np.ones_like(self.answered)),
        }


def group_rows(outcomes: Outcomes, study: Study, classes: Sequence[str]) -> list[Metrics]:
    """Each named group against the other classes or, if none is named, each class."""
    rows = []
    for name, members in (study.groups or {name: (name,) for name in classes}).items():
        is_member = np.isin(classes, members)
        positive = outcomes.truth @ is_member
        rows.append(
            {
                "name": name,
                "classes": list(members),
                "positives": int(positive.sum()),
                "referred_positives": int(np.sum(positive & ~outcomes.answered)),
                "static": _two_by_two(outcomes, positive, is_member[outcomes.guesses], np.ones_like(positive)),
                "selective": _two_by_two(outcomes, positive, is_member[outcomes.answers], outcomes.answered),
            }
        )
    return rows


def _two_by_two(outcomes: Outcomes, positive: Flags, called: Flags, among: Flags) -> Metrics:
    cells = {
        "found": positive & called,
        "missed": positive & ~called,
        "false_alarms": ~positive & called,
        "cleared": ~positive & ~called,
    }
    return {
        **{name: int(np.sum(flags & among)) for name, flags in cells.items()},
        **outcomes.share("sensitivity", called, among & positive),
        **outcomes.share("specificity", ~called, among & ~positive),
        **outcomes.share("ppv", positive, among & called),
        **outcomes.share("npv", ~positive, among & ~called),
        **outcomes.share("miss_rate", ~called, among & positive),
    }


def by_column(images: Images, decisions: Decisions, columns: Columns, study: Study, classes: Sequence[str]) -> Metrics:
    """The results for each value of the columns that the study names, or else of those with a few values."""
    chosen = {name: column_named(name, columns, "by") for name in study.by}
    chosen = chosen or {name: cells for name, cells in columns.items() if 1 < len(set(cells)) <= _MOST_VALUES}

    def row(value: str, rows: list[int]) -> Metrics:
        outcomes = Outcomes.of(images, decisions, rows)
        matrix = m.confusion(images.labels[rows], outcomes.guesses, len(classes))
        return {
            "value": value,
            "images": len(rows),
            "patients": len(rows_by_name(images.patients[rows].tolist())),
            "balanced_accuracy": m.balanced_accuracy(matrix),
            **outcomes.accuracies(),
            "groups": group_rows(outcomes, study, classes) if study.groups else [],
        }

    def table(cells: list[str]) -> list[Metrics]:
        return [row(value, rows) for value, rows in rows_by_name([cell or "(empty)" for cell in cells]).items()]

    return {name: table(cells) for name, cells in chosen.items()}


class Case(NamedTuple):
    """A patient or a slide. `label` is empty where its images' labels give no one diagnosis."""

    rows: list[int]
    label: str
    found: Diagnosis


def case_level(
    cases: Mapping[str, Case],
    pooling: Pooling,
    outcomes: Outcomes,
    images: Images,
    study: Study,
    classes: Sequence[str],
) -> Metrics:
    def numbers(names: list[str]) -> Labels:
        return np.array([classes.index(name) if name else -1 for name in names])

    found = [case.found for case in cases.values()]
    labels = numbers([case.label for case in cases.values()])
    guesses = numbers([one.best_guess for one in found])
    answered = np.array([not one.referral for one in found])
    # Two slides of one patient are not independent.
    patients = number_patients(images.patients[[case.rows[0] for case in cases.values()]])
    truth = np.array([outcomes.truth[case.rows].any(axis=0) for case in cases.values()])
    truth[labels >= 0] = np.eye(len(classes), dtype=bool)[labels[labels >= 0]]
    by_case = Outcomes(truth, guesses, guesses, answered, Resamples(patients))
    reasons, counts = np.unique([one.referral for one in found if one.referral], return_counts=True)
    scored = answered & (labels >= 0)
    equal_weights = np.zeros(len(images.labels))
    for case in cases.values():
        equal_weights[case.rows] = 1 / len(case.rows)
    return {
        "per": study.per,
        "pooling": pooling.method,
        "severity": list(study.severity),
        "count": len(cases),
        "mixed_labels": int(np.sum(labels < 0)),
        **by_case.accuracies(),
        "referral_reasons": dict(zip(map(str, reasons), counts.tolist(), strict=True)),
        "confusion": m.confusion(labels[scored], guesses[scored], len(classes)).tolist(),
        **outcomes.share("patient_score", outcomes.guesses == images.labels, equal_weights),
        "groups": group_rows(by_case, study, classes),
    }


def cohort_table(images: Images, classes: Sequence[str]) -> Metrics:
    """How many images and known patients there are, in all and in each class."""

    def counts(patients: np.ndarray) -> Metrics:
        sizes = [len(rows) for rows in rows_by_name(patients.tolist()).values()]
        return {
            "images": len(patients),
            "patients": len(sizes),
            "without_patient": len(patients) - sum(sizes),
            "median_per_patient": float(np.median(sizes)) if sizes else None,
            "most_per_patient": max(sizes, default=None),
        }

    by_class = [counts(images.patients[images.labels == label]) for label in range(len(classes))]
    return counts(images.patients) | {"by_class": by_class}

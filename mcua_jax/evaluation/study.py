"""What a user asks of a report beyond the classes: groups of them, their severity, and columns to go by."""

import hashlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from mcua_jax.data.dataset import Columns, name_key, rows_by_name
from mcua_jax.errors import UserError

Groups = Mapping[str, Sequence[str]]
PATIENT = "patient"


@dataclass(frozen=True)
class Study:
    """Classes are spelled as the run spells them. `per` is the column whose images get one diagnosis.

    >>> Study.of(["Benign", "InSitu", "Invasive"], {"carcinoma": ["in situ", "invasive"]}).groups
    {'carcinoma': ('InSitu', 'Invasive')}
    """

    groups: dict[str, tuple[str, ...]] = field(default_factory=dict)
    severity: tuple[str, ...] = ()
    per: str = PATIENT
    by: tuple[str, ...] = ()

    @classmethod
    def of(
        cls,
        classes: Sequence[str],
        groups: Groups | None = None,
        severity: Sequence[str] = (),
        per: str = PATIENT,
        by: Sequence[str] = (),
    ) -> "Study":
        checked = {name: _classes_named(members, classes, "group") for name, members in (groups or {}).items()}
        for name, members in checked.items():
            if not name:
                raise UserError("A group needs a name, as in --group=NAME:CLASS,CLASS.")
            if not 0 < len(members) < len(classes):
                raise UserError(f"The group {name!r} must hold some of the classes, and not all: {', '.join(classes)}.")
            if name in classes and members != (name,):
                raise UserError(f"The group {name!r} has the name of a class. Give it another.")
        order = _classes_named(severity, classes, "severity")
        if order and len(order) < len(classes):
            raise UserError(f"--severity must list every class once, from mildest to worst: {', '.join(classes)}.")
        return cls(checked, order, PATIENT if name_key(per) == PATIENT else per, tuple(_listed(by)))

    @property
    def folder_name(self) -> str:
        """Tells the results of this study from those of another."""
        return f"study_{hashlib.sha256(repr(self).encode()).hexdigest()[:6]}"

    def cases(self, patients: Sequence[str], columns: Columns) -> dict[str, list[int]]:
        """The rows that get each diagnosis. Where patients share a value of `per`, such as `A1`, each has their own."""
        if self.per == PATIENT:
            return rows_by_name(patients)
        cases = {}
        for value, rows in rows_by_name(column_named(self.per, columns, "per")).items():
            by_patient = rows_by_name([patients[row] or "?" for row in rows])
            for patient, own in by_patient.items():
                cases[f"{patient}/{value}" if len(by_patient) > 1 else value] = [rows[number] for number in own]
        return cases

    def require_columns(self, columns: Columns) -> None:
        for name in self.by:
            column_named(name, columns, "by")
        if self.per != PATIENT:
            column_named(self.per, columns, "per")


def _listed(names: Sequence[str]) -> Sequence[str]:
    return [names] if isinstance(names, str) else names


def _classes_named(names: Sequence[str], classes: Sequence[str], flag: str) -> tuple[str, ...]:
    spelled = {name_key(name): name for name in classes}
    keys = [name_key(str(name)) for name in _listed(names)]
    for key, name in zip(keys, _listed(names), strict=True):
        if key not in spelled:
            raise UserError(f"--{flag} names {name!r}, which is not one of the run's classes: {', '.join(classes)}.")
    return tuple(spelled[key] for key in dict.fromkeys(keys))


def column_named(name: str, columns: Columns, flag: str) -> list[str]:
    for heading, cells in columns.items():
        if name_key(heading) == name_key(name):
            return cells
    raise UserError(
        f"--{flag}={name} is not a further column of the manifest, which has: {', '.join(columns) or 'none'}. "
        "Every report has results by class and by patient."
    )

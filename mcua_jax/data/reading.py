"""What a user may state about a data set, where its own names do not settle it."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import PurePosixPath

from mcua_jax.data.dataset import Example
from mcua_jax.errors import UserError, first_few
from mcua_jax.files import PathLike

NONE = "none"


@dataclass(frozen=True)
class DataSource:
    """A manifest or a folder, with how to read it. It can stand wherever their path can.

    Each `_column` names a manifest's heading, or is `none` if no column has that meaning.
    `layout` names the levels of a folder, as in `patient/class`, with `*` for one that means nothing.
    `patient_pattern` is a regular expression whose first group finds the patient in each file's name or, if it has
    a slash, in its path.

    >>> import mcua_jax
    >>> mcua_jax.audit(DataSource("images", patient_pattern=r"^(\\d)")).without_patient
    0
    """

    path: PathLike
    path_column: str | None = None
    label_column: str | None = None
    patient_column: str | None = None
    split_column: str | None = None
    fold_column: str | None = None
    layout: str | None = None
    patient_pattern: str | None = None

    @property
    def columns(self) -> dict[str, str]:
        """The stated headings by their meaning."""
        stated = {name.removesuffix("_column"): value for name, value in vars(self).items() if name.endswith("_column")}
        return {meaning: heading for meaning, heading in stated.items() if heading is not None}

    def with_patients(self, examples: Sequence[Example]) -> list[Example]:
        """Those that `patient_pattern` finds, if there is one."""
        if self.patient_pattern is None:
            return list(examples)
        try:
            pattern = re.compile(self.patient_pattern)
        except re.error as error:
            raise UserError(f"--patient_pattern={self.patient_pattern} is no regular expression: {error}.") from error
        texts = (one.path if "/" in self.patient_pattern else PurePosixPath(one.path).name for one in examples)
        matches = map(pattern.search, texts)
        patients = [match and match[min(pattern.groups, 1)] for match in matches]
        if lacking := [example.path for example, patient in zip(examples, patients, strict=True) if not patient]:
            raise UserError(f"--patient_pattern={self.patient_pattern} finds no patient in {first_few(lacking, 3)}.")
        return [replace(example, patient=str(patient)) for example, patient in zip(examples, patients, strict=True)]

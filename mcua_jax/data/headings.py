"""Which of a manifest's columns mean what. One that might hide a patient or a test side is never passed over."""

import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from mcua_jax.data.dataset import is_unknown, name_key, side_named
from mcua_jax.data.reading import NONE
from mcua_jax.errors import UserError
from mcua_jax.progress import log

_ID = "(s|id|uid|uuid|identifier|idx|index|hash|no|nr|num|number|code|barcode)?"
# In order of preference. Parts run from the largest to the smallest.
_PEOPLE = ("patient", "pid", "subject", "donor", "participant", "person", "case", "mrn")
_PARTS = ("accession", "specimen", "biopsy", "block", "slide", "wsi")
_FILE = "(file|image|img|tile|patch)"
_PATHS = (
    *("path", f"{_FILE}path", f"{_FILE}?filename", f"{_FILE}(name|file)", "file", f"{_FILE}id", _FILE, "id"),
    "(slide|wsi)(id|name|path|file|filename)",
)
_LABELS = "class(name|label|id)?|diagnosis|category|target|grade"
_FOLDS = f"(k|cv)?fold{_ID}|cv"
# Headings that leave a doubt. A group's heading does not where it names an attribute, as `patient_age` does.
_GROUPS = f".*({'|'.join((*_PEOPLE, *_PARTS))}|id$).*|(group|sample|section|core|lesion|animal|mouse){_ID}"
_ATTRIBUTES = (
    "(?<!im)age$|sex|gender|note|comment|scanner|type|date|stain|site|cent(er|re)|label|class|status|valid|oid$"
)
_SIDE_WORDS = re.compile(r"set|subset|partition|split|train(ing)?|test(ing)?|val(id|idation)?|holdout")
_MOST_SIDES = 20


class Meanings(NamedTuple):
    """The position of each column that has a meaning. `part` is a slide or the like, for rows with no patient."""

    path: int
    label: int | None
    patient: int | None
    part: int | None
    split: int | None
    fold: int | None


def _key(heading: str) -> str:
    return re.sub(r"[\W_]", "", name_key(heading))


def is_header(cells: Sequence[str], stated: Mapping[str, str], with_label: bool) -> bool:
    """Whether the row has a heading for the images' files and, `with_label`, one for their classes."""
    keys = [_key(cell) for cell in cells]
    if with_label and not any(re.fullmatch(f"label|{_LABELS}", key) for key in keys):
        return False
    if "path" in stated:
        return _key(stated["path"]) in keys
    return any(re.fullmatch(pattern, key) for pattern in _PATHS for key in keys)


class _Table:
    def __init__(self, file: Path, headings: list[str], columns: list[list[str]], stated: Mapping[str, str]) -> None:
        self.file, self.headings, self.columns = file, headings, columns
        self.keys = [_key(heading) for heading in headings]
        self.stated = {meaning: self._position(meaning, heading) for meaning, heading in stated.items()}
        self.taken = set(self.stated.values())

    def _position(self, meaning: str, heading: str) -> int | None:
        if _key(heading) in self.keys:
            return self.keys.index(_key(heading))
        if _key(heading) == NONE and meaning not in ("path", "label"):
            return None
        raise UserError(f"--{meaning}_column={heading} is not a column of {self.file}: {', '.join(self.headings)}.")

    def matching(self, *patterns: str) -> list[int]:
        """The free columns with such a heading and something in them, in the order of the patterns."""
        found = (n for pattern in patterns for n, key in enumerate(self.keys) if re.fullmatch(pattern, key))
        return [n for n in dict.fromkeys(found) if n not in self.taken and not all(map(is_unknown, self.columns[n]))]

    def words(self, position: int) -> list[str]:
        return re.findall("[a-z]+", re.sub("(?<=[a-z])(?=[A-Z])", " ", self.headings[position]).lower())

    def values(self, position: int) -> set[str]:
        return set(self.columns[position])

    def take(self, positions: Sequence[int]) -> int | None:
        if not positions:
            return None
        if self.keys.count(self.keys[positions[0]]) > 1:
            raise UserError(f"{self.file} has two columns called `{self.headings[positions[0]]}`. Remove one.")
        self.taken.add(positions[0])
        return positions[0]

    def doubt(self, position: int, suspicion: str, meaning: str) -> UserError:
        heading = self.headings[position]
        return UserError(
            f"{self.file} has a column `{heading}`, which may {suspicion}.\n"
            f"Pass --{meaning}_column='{heading}' if it does, and --{meaning}_column=none if no column does."
        )


def find_meanings(
    file: Path, headings: list[str], columns: list[list[str]], stated: Mapping[str, str], labelled: bool
) -> Meanings:
    """A set that is not `labelled` is only classified, so it has no label, split or fold, and nothing can leak."""
    table = _Table(file, headings, columns, stated)
    path = table.stated["path"] if "path" in stated else table.take(table.matching(*_PATHS))
    if path is None:
        raise UserError(f"{file} lists no images.")
    label = split = fold = None
    if labelled:
        label = table.stated["label"] if "label" in stated else _find_label(table)
        split = table.stated["split"] if "split" in stated else _find_split(table)
        fold = table.stated["fold"] if "fold" in stated else _find_fold(table)
    patient, part = (table.stated["patient"], None) if "patient" in stated else _find_patient(table, labelled)
    return Meanings(path, label, patient, part, split, fold)


def _find_label(table: _Table) -> int | None:
    if "label" in table.keys:
        return table.take([table.keys.index("label")])
    candidates = table.matching(_LABELS)
    if len(candidates) != 1:
        choices = [table.headings[n] for n in candidates] or table.headings
        raise UserError(f"{table.file} has no column `label`. Name one with --label_column: {', '.join(choices)}.")
    return table.take(candidates)


def _find_split(table: _Table) -> int | None:
    if exact := table.matching("split"):
        return table.take(exact)
    # Whatever its heading, a column that says `train` and `test` means them.
    few_valued = [n for n in table.matching(".+") if 1 < len(table.values(n)) <= _MOST_SIDES]
    sides = {n: set(map(side_named, table.values(n))) for n in few_valued}
    of_sides = [n for n, found in sides.items() if "train" in found and found & {"validation", "test"}]
    if len(of_sides) > 1:
        raise table.doubt(of_sides[0], "give the split, as may another", "split")
    for position in () if of_sides else few_valued:
        words = table.words(position)
        if "fold" not in table.keys[position] and (sides[position] - {None} or any(map(_SIDE_WORDS.fullmatch, words))):
            raise table.doubt(position, "mark test images (its cells must then be train or test)", "split")
    return table.take(of_sides)


def _find_fold(table: _Table) -> int | None:
    fold = table.take(table.matching(_FOLDS))
    others = [n for n in table.matching(".*fold.*") if len(table.values(n)) > 1]
    if fold is None and others:
        raise table.doubt(others[0], "give the folds", "fold")
    return fold


def _find_patient(table: _Table, labelled: bool) -> tuple[int | None, int | None]:
    people = table.matching(*(name + _ID for name in _PEOPLE), *(name + "name" for name in _PEOPLE))
    # `case` may also tell cases from controls.
    patient = table.take([n for n in people if table.keys[n] != "case" or len(table.values(n)) > 2])
    unknown = [
        row for row in range(len(table.columns[0])) if patient is None or is_unknown(table.columns[patient][row])
    ]
    if not unknown:
        return patient, None

    def groups_them(position: int) -> bool:
        cells = [table.columns[position][row] for row in unknown if not is_unknown(table.columns[position][row])]
        return len(set(cells)) < len(cells) or (bool(cells) and position in people)

    parts = table.matching(*(f"{name}({_ID}|name|path|file|filename)" for name in _PARTS))
    suspects = [n for n in table.matching(_GROUPS) if not re.search(_ATTRIBUTES, table.keys[n])]
    doubts = [n for n in suspects if n not in parts and groups_them(n)]
    if doubts and labelled:
        raise table.doubt(doubts[0], "tell whose images these are", "patient")
    part = table.take([n for n in parts if not all(is_unknown(table.columns[n][row]) for row in unknown)])
    if part is not None and labelled:
        log.warning(
            f"{table.file}: where no patient is given, `{table.headings[part]}` stands for one. "
            "A patient with several of them can still be on both sides of a fold."
        )
    return patient, part

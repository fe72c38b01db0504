"""Which neighbouring patches a member reads together. Patches are numbered from 0 in row-major order."""

from collections.abc import Sequence
from typing import Protocol

from mcua_jax.registry import Registry
from mcua_jax.tiling import Grid

Tuples = tuple[tuple[int, ...], ...]
_MOVES = {"U": (-1, 0), "D": (1, 0), "L": (0, -1), "R": (0, 1)}


class Pattern(Protocol):
    def __call__(self, grid: Grid, /) -> Tuples:
        """Patch tuples of one length; none if the pattern does not fit the grid."""


PATTERNS: Registry[Pattern] = Registry("pattern")


def placements(grid: Grid, shapes: Sequence[str]) -> Tuples:
    """Every placement of each shape. A shape is its moves from a starting patch: Up, Down, Left or Right.

    >>> placements((2, 3), ["DLL"])
    ((2, 5, 4, 3),)
    """
    rows, columns = grid
    found = []
    for shape in shapes:
        cells = [(0, 0)]
        for move in shape:
            if move not in _MOVES:
                raise ValueError(f"shape {shape!r} has a move other than U, D, L or R")
            cells.append((cells[-1][0] + _MOVES[move][0], cells[-1][1] + _MOVES[move][1]))
        if len(set(cells)) < len(cells):
            raise ValueError(f"shape {shape!r} visits a patch twice")
        for start in range(rows * columns):
            placed = [(start // columns + down, start % columns + right) for down, right in cells]
            if all(0 <= row < rows and 0 <= column < columns for row, column in placed):
                found.append(tuple(row * columns + column for row, column in placed))
    return tuple(found)


def of_shapes(*shapes: str) -> Pattern:
    """The pattern made of all placements of these shapes."""
    return lambda grid: placements(grid, shapes)


@PATTERNS.register("whole")
def snake(grid: Grid) -> Tuples:
    """One tuple that winds through every patch."""
    rows, columns = grid
    moves = "D".join("RL"[row % 2] * (columns - 1) for row in range(rows))
    return placements(grid, [moves])


PATTERNS.update(
    singles=of_shapes(""),
    pairs=of_shapes("R", "D"),
    lines=of_shapes("RR", "DD"),
    corners=of_shapes("RD", "DR", "LD", "DL"),
    squares=of_shapes("RDL"),
)

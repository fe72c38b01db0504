"""Which neighbouring patches a member reads together. Patches are numbered from 0 in row-major order."""

from collections.abc import Sequence
from typing import Protocol

from mcua_jax.registry import Registry
from mcua_jax.tiling import Grid

Tuples = tuple[tuple[int, ...], ...]
WINDOW_CENTRE = 4  # the number of the middle patch of 3x3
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
            row, column = cells[-1]
            down, right = _MOVES[move]
            cells.append((row + down, column + right))
        if len(set(cells)) < len(cells):
            raise ValueError(f"shape {shape!r} visits a patch twice")
        for start in range(rows * columns):
            start_row, start_column = divmod(start, columns)
            placed = [(start_row + down, start_column + right) for down, right in cells]
            if all(0 <= row < rows and 0 <= column < columns for row, column in placed):
                found.append(tuple(row * columns + column for row, column in placed))
    return tuple(found)


def of_shapes(*shapes: str) -> Pattern:
    """The pattern made of all placements of these shapes.

    >>> pairs = of_shapes("R", "D")
    >>> pairs((2, 2))
    ((0, 1), (2, 3), (0, 2), (1, 3))
    """
    return lambda grid: placements(grid, shapes)


@PATTERNS.register("whole")
def snake(grid: Grid) -> Tuples:
    """One tuple that winds through every patch, turning back at the end of each row.

    >>> snake((2, 3))
    ((0, 1, 2, 5, 4, 3),)
    """
    rows, columns = grid
    directions = ["L" if row % 2 else "R" for row in range(rows)]
    moves = "D".join(direction * (columns - 1) for direction in directions)
    return placements(grid, [moves])


PATTERNS.update(
    singles=of_shapes(""),
    pairs=of_shapes("R", "D"),
    lines=of_shapes("RR", "DD"),
    corners=of_shapes("RD", "DR", "LD", "DL"),
    squares=of_shapes("RDL"),
)

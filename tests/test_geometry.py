import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from mcua_jax.patterns import PATTERNS, placements
from mcua_jax.tiling import grid_shape, patch_origins, scaled_size, typical_size

sides = st.integers(16, 200)
grids = st.tuples(st.integers(1, 5), st.integers(1, 6))


@pytest.mark.parametrize(
    ("size", "stride", "count"),
    [((448, 336), 28, 45), ((448, 336), 56, 15), ((296, 224), 9, 9), ((296, 224), 18, 5), ((896, 672), 112, 35)],
)
def test_the_papers_patch_counts(size, stride, count):
    assert len(patch_origins(size, 224, stride)) == count


@given(sides, sides, st.integers(4, 16), st.integers(1, 40), st.booleans())
def test_patches_stay_inside_in_row_major_order(width, height, patch, stride, cover):
    origins = patch_origins((width, height), patch, stride, cover)
    assert len(origins) == np.prod(grid_shape((width, height), patch, stride, cover))
    assert origins.min() == 0 and (origins + patch <= (height, width)).all()
    assert origins.tolist() == sorted(origins.tolist())


@given(sides, sides, st.integers(4, 16), st.integers(1, 40))
def test_covering_patches_reach_every_pixel(width, height, patch, stride):
    seen = np.zeros((height, width), bool)
    for top, left in patch_origins((width, height), patch, stride, cover=True):
        seen[top : top + patch, left : left + patch] = True
    assert seen.all()


def test_an_image_smaller_than_a_patch_has_no_grid():
    with pytest.raises(ValueError, match="smaller"):
        grid_shape((100, 300), 224, 112)


@given(st.integers(20, 3000), st.floats(1, 3))
def test_scaling_keeps_the_aspect_ratio(height, ratio):
    native = round(height * ratio), height
    width, scaled = scaled_size(native, 336, 224, 112)
    assert scaled in (224, 336) and width == pytest.approx(scaled * native[0] / height, abs=0.5)


def test_portrait_images_count_as_landscape():
    assert typical_size([(460, 700), (700, 460), (700, 456)]) == (700, 460)


def test_shapes_give_the_papers_pairs():
    assert set(PATTERNS["pairs"]((2, 3))) == {(0, 1), (0, 3), (3, 4), (1, 4), (1, 2), (2, 5), (4, 5)}


@pytest.mark.parametrize("name", list(PATTERNS))
@given(grids)
def test_every_pattern_conforms(name, grid):
    tuples = PATTERNS[name](grid)
    assert len({len(group) for group in tuples}) <= 1 and len(set(tuples)) == len(tuples)
    for group in tuples:
        assert len(set(group)) == len(group) and max(group) < grid[0] * grid[1]
        steps = np.abs(np.diff(np.divmod(group, grid[1]))).sum(0)
        assert (steps == 1).all()


@given(grids)
def test_whole_holds_every_patch(grid):
    (group,) = PATTERNS["whole"](grid)
    assert sorted(group) == list(range(grid[0] * grid[1]))


@pytest.mark.parametrize("shape", ["RL", "RX"])
def test_a_bad_shape_is_refused(shape):
    with pytest.raises(ValueError, match=shape):
        placements((3, 3), [shape])

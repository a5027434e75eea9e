import numpy as np
from hypothesis import example, given
from hypothesis import strategies as st

from tests.oracle import Row, check, paddle, parametrize_rows, random_floats

F = paddle.nn.functional
X, GRID = random_floats(2, 4, 5, 6), random_floats(2, 3, 4, 2, low=-1.5, high=1.5)
TIES = np.linspace(-1.25, 1.25, 22, dtype="float32").round(0).reshape(1, 1, 11, 2) * np.float32(0.25)
DYNAMIC_AXES = [0, 2, 3]


def wrap_deform_conv(**options):
    return lambda x, offset, w, mask=None: paddle.vision.ops.deform_conv2d(x, offset, w, mask=mask, **options)


@parametrize_rows(
    Row("grid_sample", F.grid_sample, X, GRID, dynamic=[True, [0, 1, 2]]),
    Row("grid_sample-float64", F.grid_sample, X.astype("float64"), GRID.astype("float64"), dynamic=False),
    Row(
        "grid_sample-halves",
        lambda x, g: F.grid_sample(x, g, "nearest"),
        random_floats(1, 1, 5, 5),
        TIES,
        dynamic=False,
    ),
    Row(
        "grid_sample-mirrored-halves",
        lambda x, g: F.grid_sample(x, g, "nearest", "reflection", False),
        random_floats(1, 1, 4, 4),
        np.arange(-3, 3, 0.5, dtype="float32").reshape(1, 1, 6, 2),
        dynamic=False,
    ),
    Row("affine_grid", lambda t: F.affine_grid(t, [2, 1, 3, 4]), random_floats(2, 2, 3), dynamic=[[0]]),
    Row("affine_grid-one-row", lambda t: F.affine_grid(t, [2, 1, 1, 4]), random_floats(2, 2, 3), dynamic=False),
    Row("affine_grid-3d", lambda t: F.affine_grid(t, [2, 1, 2, 1, 4], False), random_floats(2, 3, 4), dynamic=[[0]]),
    Row(
        "affine_grid-shape-tensor",
        lambda t, x: F.affine_grid(t, paddle.shape(x)),
        random_floats(2, 2, 3),
        X,
        dynamic=[[0], True],
    ),
    Row(
        "deformable",
        wrap_deform_conv(),
        X,
        random_floats(2, 12, 3, 5),
        random_floats(3, 4, 3, 2),
        dynamic=[DYNAMIC_AXES, DYNAMIC_AXES, False],
    ),
    Row(
        "deformable-mask-groups",
        wrap_deform_conv(stride=[2, 1], padding=[1, 2], dilation=[1, 2], deformable_groups=2, groups=2),
        X,
        random_floats(2, 24, 3, 8),
        random_floats(6, 2, 3, 2),
        random_floats(2, 12, 3, 8),
        dynamic=[DYNAMIC_AXES, DYNAMIC_AXES, False, DYNAMIC_AXES],
    ),
)
def test_sampling_operator_matches_paddle(row):
    row.check()


@given(
    st.lists(st.integers(1, 5), min_size=2, max_size=3),
    st.sampled_from(["bilinear", "nearest"]),
    st.sampled_from(["zeros", "border", "reflection"]),
    st.booleans(),
)
@example([2, 3, 2], "nearest", "zeros", False)
def test_grid_sample_matches_paddle_for_any_mode(size, mode, padding, align_corners):
    grid = random_floats(2, *[3] * len(size), len(size), low=-4, high=4)
    grid[0] /= 4  # half of the points are inside
    check(
        lambda x, grid: F.grid_sample(x, grid, mode, padding, align_corners),
        random_floats(2, 2, *size),
        grid,
        opsets=[11, None, 20],
        dynamic=[True, [0, 1]],
    )

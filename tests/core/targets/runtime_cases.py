"""For each legalization that avoids a fault of a runtime: the target, and a graph that has the fault."""

import numpy as np

from tests.rewrites import random_floats

SPECIAL_FLOATS = np.float32([0, -0.0, 1, -1, -2, 0.5, 1e-30, 200, -200, np.inf, -np.inf, np.nan])
FINITE_FLOATS = SPECIAL_FLOATS[:9]
_SHIFTED_SPECIAL_FLOATS = {"x": SPECIAL_FLOATS, "b": np.roll(SPECIAL_FLOATS, 1)}
_LOOP = "Loop(n, t, x) <body = b (int64 i, bool c, float[2] a) => (bool d, float[2] o{}) {{ d = Identity(c) {} }}>"
_ROI_ALIGN = "y = RoiAlign <output_height = 2, output_width = 3, spatial_scale = 0.5> (x, boxes, images)"
# One box extends past the image, one has no area and one is inverted.
_REGIONS = {
    "x": random_floats(2, 3, 6, 7),
    "boxes": np.float32([[1, 2, 12, 7], [-9, -5, 30, 21], [3, 3, 3, 8], [9, 9, 2, 1], [4, 4, 5, 5]]),
    "images": np.array([1, 0, 1, 0, 1]),
}
_COUNTS = {"n": np.array(3), "t": np.array(True), "x": random_floats(2)}

# The pass: its target, the nodes, the inputs and the constants. `y` is the output.
RUNTIME_CASES = {
    "avoid_softplus_overflow": ("opencv", "y = Softplus(x)", {"x": FINITE_FLOATS}, {}),
    "refine_small_tanh": ("mnn", "y = Tanh(x)", {"x": random_floats(8) * np.float32(1e-7)}, {}),
    "replace_less_with_greater": ("mnn", "y = Less(x, b)", _SHIFTED_SPECIAL_FLOATS, {}),
    "restore_integer_quotients": (
        "openvino",
        "d = Div(a, b) y = Floor(d)",
        {"a": np.float32(np.arange(50)[:, None] * np.arange(1, 99)), "b": np.arange(1, 99, dtype=np.float32)},
        {},
    ),
    "normalize_negative_indices": (
        "mnn",
        "y = GatherElements(x, i)",
        {"x": random_floats(3, 2), "i": np.array([[-1, 1], [-3, 0]])},
        {},
    ),
    "compare_booleans_as_integers": (
        "opencv",
        "y = Equal(a, b)",
        {"a": np.array([True, True, False]), "b": np.array([True, False, False])},
        {},
    ),
    "expand_where_operands": (
        "mnn",
        "y = Where(c, a, b)",
        {"c": random_floats(4, 3) > 0, "a": random_floats(4, 3), "b": random_floats(4, 1)},
        {},
    ),
    "flatten_batched_weight": (
        "openvino",
        "x = Compress <axis = 0> (rows, c) y = MatMul(x, w)",
        {"rows": random_floats(3, 3), "c": np.array([True, False, True])},
        {"w": random_floats(4, 3, 2)},
    ),
    "isolate_shape_preserving_transpose": (
        "openvino",
        "s = MatMul(q, k) p = Softmax(s) m = MatMul(p, v) y = Transpose <perm = [0, 2, 1, 3]> (m)",
        {"q": random_floats(2, 8, 8, 15), "k": random_floats(2, 8, 15, 8), "v": np.abs(random_floats(2, 8, 8, 15))},
        {},
    ),
    "carry_scan_outputs": (
        "mnn",
        "last, y = " + _LOOP.format(", float[2] row", "o = Add(a, x) row = Neg(o)"),
        _COUNTS,
        {},
    ),
    "copy_loop_operands": ("opencv", "y = " + _LOOP.format("", "o = Add(a, x)"), _COUNTS | {"n": np.array(0)}, {}),
    "copy_branch_outputs": (
        "opencv",
        "y = If(c) <then_branch = a () => (float[2] p) { p = Neg(x) }, "
        "else_branch = b () => (float[2] q) { q = Identity(x) }>",
        {"c": np.array(False), "x": random_floats(2)},
        {},
    ),
    "reshape_scalar_inputs": ("opencv", "y = Gather(x, i)", {"x": random_floats(3, 2), "i": np.array(1)}, {}),
    "cast_to_bool_by_comparison": ("mnn", "y = Cast <to = 9> (x)", {"x": SPECIAL_FLOATS}, {}),
    "compare_floats_by_order": ("mnn", "y = Equal(x, b)", {"x": SPECIAL_FLOATS, "b": -SPECIAL_FLOATS}, {}),
    "expand_compared_floats": ("mnn", "y = Greater(a, b)", {"a": random_floats(3, 1), "b": random_floats(9)}, {}),
    "avoid_winograd_convolution": (
        "mnn",
        "y = Conv <pads = [1, 1, 1, 1]> (x, w)",
        {"x": np.abs(random_floats(1, 8, 9, 9))},
        {"w": np.abs(random_floats(8, 8, 3, 3))},
    ),
    "decompose_prelu": ("mnn", "y = PRelu(x, s)", {"x": random_floats(1, 3, 2, 3)}, {"s": random_floats(3)}),
    "expand_matmul_batches": (
        "mnn",
        "y = MatMul(a, b)",
        {"a": random_floats(2, 1, 2, 3), "b": random_floats(4, 3, 2)},
        {},
    ),
    "move_batch_axis_first": (
        "ncnn",
        "r = Reshape(x, split) t = Transpose <perm = [2, 0, 3, 1, 4]> (r) q = Gather(t, one) s = Softmax(q) "
        "y = Reshape(s, merged)",
        {"x": random_floats(2, 5, 24)},
        {"split": np.array([2, 5, 3, 2, 4]), "one": np.array(1), "merged": np.array([2, 40])},
    ),
    "extend_empty_reduction": (
        "opencv",
        "e = Slice(x, zero, end) s = ReduceSum(e, zero) y = Add(s, x)",
        {"x": random_floats(3, 2), "end": np.array([0])},
        {"zero": np.array([0])},
    ),
    "prevent_gelu_fusion": (
        "mnn",
        "d = Div(x, root) e = Erf(d) f = Add(e, one) m = Mul(x, f) y = Mul(m, half)",
        {"x": np.linspace(-2, 2, 16, dtype=np.float32)},
        {"root": np.float32(2**0.5), "one": np.float32(1), "half": np.float32(0.5)},
    ),
    "replace_dynamic_unsqueeze": (
        "mnn",
        "x = Slice(rows, one, last) y = Unsqueeze(x, one)",
        {"rows": random_floats(3), "last": np.array([2])},
        {"one": np.array([1])},
    ),
    "zero_empty_regions": ("mnn", _ROI_ALIGN, _REGIONS, {}),
    "decompose_roi_align": ("tensorrt-rtx", _ROI_ALIGN, _REGIONS, {}),
    "unroll_shape_changing_loop": (
        "tensorrt-rtx",
        "y = Loop(n, t, x) <body = b (int64 i, bool c, float[N] a) => (bool d, float[M] o) "
        "{ d = Less(i, last) e = Neg(a) o = Concat <axis = 0> (a, e) }>",
        {"x": random_floats(2)},
        {"n": np.array(5), "t": np.array(True), "last": np.array(2)},
    ),
    "compute_vector_as_matrix": ("tensorrt-rtx", "y = ArgMax <keepdims = 0> (x)", {"x": random_floats(5)}, {}),
    "dilate_transposed_kernel": (
        "tensorrt-rtx",
        "y = ConvTranspose <strides = [2, 2], dilations = [2, 1]> (x, w)",
        {"x": random_floats(1, 2, 3, 3)},
        {"w": random_floats(2, 3, 2, 2)},
    ),
    "remove_default_reduction": (
        "tensorrt",
        "y = ScatterND(x, i, u)",
        {"x": random_floats(3, 2), "u": random_floats(1, 2)},
        {"i": np.array([[1]])},
    ),
}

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

_TIED_VALUES = {"x": np.floor(random_floats(3, 40) * 3)}
_IMAGE, _VOLUME = {"x": random_floats(2, 3, 5, 7)}, {"x": random_floats(2, 3, 4, 5, 6)}
_GRU = 's, y = GRU <hidden_size = 3, direction = "bidirectional", linear_before_reset = 1> (x, w, r, b)'
_GRU_WEIGHTS = {"w": random_floats(2, 9, 4), "r": random_floats(2, 9, 3), "b": random_floats(2, 18)}
_DEQUANTIZED = "q = QuantizeLinear(x, scale, zero_point) d = DequantizeLinear(q, scale, zero_point) "
_QUANTIZATION = {"scale": np.float32(0.0371), "zero_point": np.int8(0)}
_SIZE = "s = Shape(dynamic_x) size = Cast <to = 1> (s) "

# The pass: its target, the nodes, the inputs and the constants. `y` is the output.
# A name may end with a variant after a colon. An input whose name starts with "dynamic" has dynamic dimensions.
RUNTIME_CASES = {
    "avoid_softplus_overflow": ("opencv", "y = Softplus(x)", {"x": FINITE_FLOATS}, {}),
    "refine_tanh_in_expm1": (
        "mnn",
        "t = Tanh(x) e = Exp(x) s = Add(e, one) y = Mul(t, s)",
        {"x": random_floats(8) * np.float32(1e-7)},
        {"one": np.float32(1)},
    ),
    "replace_greater_with_less": ("openvino", "y = Greater(x, b)", _SHIFTED_SPECIAL_FLOATS, {}),
    "replace_magnitude_comparison": (
        "mnn",
        "a = Abs(x) y = Less(a, bound)",
        {"x": SPECIAL_FLOATS},
        {"bound": np.float32(np.inf)},
    ),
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
    "stabilize_top_k:full": ("openvino", "v, y = TopK(x, k)", _TIED_VALUES, {"k": np.array([40])}),
    "stabilize_top_k:partial": (
        "mnn",
        "f = Floor(x) v, y = TopK <largest = 0> (f, k)",
        _TIED_VALUES,
        {"k": np.array([9])},
    ),
    "raise_iou_threshold": (
        "openvino",
        "y = NonMaxSuppression(boxes, scores, count, half)",
        {"boxes": np.float32([[[0, 0, 2, 2], [0, 0, 2, 1]]]), "scores": np.float32([[[0.9, 0.8]]])},
        {"count": np.array([2]), "half": np.float32([0.5])},
    ),
    "compare_with_finite_extreme": (
        "openvino",
        "m = ReduceMax <axes = [1]> (x) y = Greater(m, lowest)",
        {"x": np.float32([[-np.inf] * 3, [-np.inf, -5, -np.inf]])},
        {"lowest": np.float32(-np.inf)},
    ),
    "refine_size_ratios": (
        "openvino",
        _SIZE + "rows, columns = Split(size) step = Div(rows, columns) m = Mul(i, step) y = Floor(m)",
        {"dynamic_x": random_floats(61, 122), "i": np.arange(122, dtype=np.float32)},
        {},
    ),
    "decompose_prelu_after_matmul": (
        "openvino",
        "m = MatMul(x, w) y = PRelu(m, slope)",
        _IMAGE,
        {"w": random_floats(7, 4), "slope": random_floats(3, 1, 1)},
    ),
    "remove_unit_gather": (
        "openvino",
        "u = Unsqueeze(dynamic_x, zero) y = Gather(u, zero)",
        {"dynamic_x": random_floats(4, 1, 4)},
        {"zero": np.array([0])},
    ),
    "remove_ceil_mode": (
        "mnn",
        "y = MaxPool <kernel_shape = [2, 2], strides = [1, 2], pads = [0, 1, 0, 1], ceil_mode = 1> (x)",
        _IMAGE,
        {},
    ),
    "remove_ceil_mode:dynamic": (
        "openvino",
        "y = MaxPool <kernel_shape = [2, 3], strides = [2, 2], pads = [1, 1, 1, 0], ceil_mode = 1> (dynamic_x)",
        {"dynamic_x": random_floats(1, 2, 5, 7)},
        {},
    ),
    "remove_ceil_mode:dilated": (
        "openvino",
        "y = MaxPool <kernel_shape = [2], dilations = [2], strides = [3], pads = [1, 1], ceil_mode = 1> (x)",
        {"x": random_floats(1, 2, 5)},
        {},
    ),
    **{
        f"remove_ceil_mode:count_include_pad={flag}": (
            "mnn",
            "y = AveragePool <kernel_shape = [2, 2], strides = [2, 2], pads = [1, 1, 1, 1], ceil_mode = 1, "
            f"count_include_pad = {flag}> (dynamic_x)",
            {"dynamic_x": random_floats(1, 2, 5, 6)},
            {},
        )
        for flag in (0, 1)
    },
    **{
        f"widen_narrow_3d_conv:{name}": (
            "openvino",
            f"y = Conv <strides = [2, 1, 3], {padding}> ({name}, w)",
            {name: random_floats(1, 1, 4, 5, 2)},
            {"w": random_floats(2, 1, 3, 2, 5)},
        )
        for name, padding in {"x": "pads = [0, 0, 2, 0, 0, 2]", "dynamic_x": 'auto_pad = "SAME_LOWER"'}.items()
    },
    **{
        f"decompose_irregular_resize:nearest on {target}": (
            target,
            f'y = Resize <coordinate_transformation_mode = "asymmetric", nearest_mode = "floor"> ({name}, "", "", s)',
            {name: random_floats(1, 2, 6, 14)},
            {"s": np.array([1, 2, 4, 4])},
        )
        for target, name in {"mnn": "x", "opencv": "dynamic_x"}.items()
    },
    "expand_compared_floats:packed": (
        "mnn",
        "p = MaxPool <kernel_shape = [2, 2]> (x) y = Greater(c, p)",
        {"x": random_floats(2, 5, 3, 3) - 3},
        {"c": random_floats(5, 2, 2) - 2},
    ),
    **{
        f"prevent_int8_propagation:{nodes}": (
            "openvino",
            _DEQUANTIZED + nodes,
            _IMAGE,
            _QUANTIZATION
            | {
                "c": np.float32(0.3),
                "w": random_floats(3),
                "pads": np.array([0, 1, 0, 0] * 2),
            },
        )
        for nodes in (
            'y = Clip(d, "", c)',
            "y = Pad(d, pads, c)",
            'p = Pad(d, pads) y = Clip(p, "", c)',
            "s = Add(d, c) y = InstanceNormalization <epsilon = 0.01> (s, w, w)",
        )
    },
    "isolate_channel_scales": (
        "openvino",
        _DEQUANTIZED + "m = Mul(d, w) y = GlobalAveragePool(m)",
        {"x": random_floats(2, 6, 5)},
        _QUANTIZATION | {"w": random_floats(6, 1)},
    ),
    "isolate_conv_bias": (
        "openvino",
        "x = Conv(dynamic_x, w, b) " + _DEQUANTIZED + "s = Shape(dynamic_x) n = Gather(s, zero) "
        'sizes = Concat <axis = 0> (n, image_size) y = Resize <mode = "linear"> (d, "", "", sizes)',
        {"dynamic_x": random_floats(3, 2, 4, 4)},
        _QUANTIZATION
        | {"w": random_floats(5, 2, 1, 1), "b": random_floats(5)}
        | {"zero": np.array([0]), "image_size": np.array([5, 8, 8])},
    ),
    "prevent_int8_extremum": (
        "openvino",
        "m = ReduceMin <keepdims = 0, axes = [2, 3]> (image) x = Concat <axis = 1> (c, m) "
        + _DEQUANTIZED
        + "y = Neg(d)",
        {"image": random_floats(3, 4, 6, 6)},
        _QUANTIZATION | {"c": random_floats(3, 4)},
    ),
    "prevent_int8_max_pool": (
        "opencv",
        _DEQUANTIZED + "y = MaxPool <kernel_shape = [1, 2]> (d)",
        _IMAGE,
        _QUANTIZATION,
    ),
    "extend_empty_selections": (
        "opencv",
        "n = NonZero(c) i = Squeeze(n, zero) e = Gather(x, i) m = MatMul(e, x) y = Concat <axis = 0> (m, x)",
        {"x": random_floats(3, 3), "c": np.zeros(3, bool)},
        {"zero": np.array([0])},
    ),
    "replace_multi_axis_tile": (
        "openvino",
        "y = Tile(dynamic_x, r)",
        {"dynamic_x": random_floats(2, 1, 1, 7)},
        {"r": np.array([1, 2, 1, 2])},
    ),
    "replace_automatic_padding": (
        "openvino",
        'y = ConvTranspose <auto_pad = "SAME_UPPER"> (x, w)',
        _IMAGE,
        {"w": random_floats(3, 2, 3, 2)},
    ),
    "pad_before_average_pool": (
        "mnn",
        "y = AveragePool <kernel_shape = [5], pads = [0, 1], count_include_pad = 1> (x)",
        {"x": random_floats(1, 2, 9)},
        {},
    ),
    "reshape_matmul_operands:vector": ("opencv", "y = MatMul(x, w)", _IMAGE, {"w": random_floats(7)}),
    "reshape_matmul_operands:batch": ("opencv", "y = MatMul(x, w)", _IMAGE, {"w": random_floats(1, 7, 4)}),
    "transpose_gemm_input": (
        "mnn",
        "y = Gemm <transA = 1> (x, w)",
        {"x": random_floats(2, 5)},
        {"w": random_floats(2, 3)},
    ),
    "shift_inner_softmax": ("mnn", "y = Softmax <axis = 1> (x)", {"x": random_floats(2, 3, 5, 7) + 100}, {}),
    "decompose_log_softmax": ("opencv", "y = LogSoftmax(x)", {"x": np.float32([[0, -200, 0.5]])}, {}),
    "decompose_log_sum_exp": (
        "mnn",
        "y = ReduceLogSumExp <axes = [1], keepdims = 0> (x)",
        {"x": random_floats(2, 3) + 100},
        {},
    ),
    "center_normalized_input": (
        "opencv",
        "y = LayerNormalization(x, w)",
        {"x": np.float32([[1000, 1001, 1003, 1004]])},
        {"w": random_floats(4)},
    ),
    "decompose_low_rank_batch_norm": (
        "mnn",
        "y = BatchNormalization(x, w, w, w, w)",
        {"x": random_floats(2, 3, 3)},
        {"w": np.float32([1, 2, 3])},
    ),
    "expand_residual_operands": (
        "opencv",
        "c = Conv(x, w) y = Add(c, pooled)",
        _IMAGE | {"pooled": random_floats(2, 4, 1, 1)},
        {"w": random_floats(4, 3, 1, 1)},
    ),
    "add_initial_gru_state": ("opencv", _GRU, {"x": random_floats(5, 2, 4)}, _GRU_WEIGHTS),
    "decompose_recurrent_layer": ("mnn", _GRU, {"x": random_floats(5, 2, 4)}, _GRU_WEIGHTS),
    "decompose_irregular_resize:cubic": (
        "mnn",
        'y = Resize <mode = "cubic"> (x, "", scales)',
        _IMAGE,
        {"scales": np.float32([1, 1, 2, 1.5])},
    ),
    "decompose_irregular_resize:volume": (
        "opencv",
        'y = Resize <mode = "linear"> (x, "", "", sizes)',
        _VOLUME,
        {"sizes": np.array([2, 3, 3, 7, 6])},
    ),
    "decompose_irregular_pad:reflect": (
        "mnn",
        'y = Pad <mode = "reflect"> (x, pads)',
        _IMAGE,
        {"pads": np.array([1, 0, 2, 0, 0, 2, 0, 1])},
    ),
    "decompose_irregular_pad:computed": (
        "mnn",
        "last = Identity(pads) y = Pad(x, last)",
        _IMAGE | {"pads": np.array([0, 0, -1, 2, 0, 0, 1, -3])},
        {},
    ),
    "decompose_high_rank_pad": (
        "opencv",
        "y = Pad(x, pads)",
        {"x": random_floats(*[2] * 6)},
        {"pads": np.array([1, 0, -1] * 2 + [0, 1, 0] * 2)},
    ),
    "replace_reversed_slice": (
        "mnn",
        "y = Slice(dynamic_x, start, end, axis, step)",
        {"dynamic_x": random_floats(2, 7)},
        {"start": np.array([-2]), "end": np.array([1 - 2**63]), "axis": np.array([1]), "step": np.array([-2])},
    ),
    "hide_size_divisors": ("mnn", _SIZE + "y = Div(dynamic_x, size)", {"dynamic_x": random_floats(5)}, {}),
    "decompose_computed_clip": (
        "mnn",
        'y = Clip(x, "", high)',
        {"x": random_floats(9), "high": np.array(0.25, np.float32)},
        {},
    ),
    "compute_1d_conv_in_2d": (
        "mnn",
        "y = Conv <group = 2> (x, w)",
        {"x": random_floats(2, 4, 5)},
        {"w": random_floats(4, 2, 2)},
    ),
    "dilate_3d_kernel": (
        "mnn",
        "y = Conv <dilations = [2, 1, 1]> (x, w)",
        _VOLUME,
        {"w": random_floats(2, 3, 2, 2, 2)},
    ),
    "separate_3d_pool": (
        "mnn",
        "y = AveragePool <kernel_shape = [3, 2, 3], pads = [1, 0, 1, 1, 0, 1]> (x)",
        _VOLUME,
        {},
    ),
    "reduce_3d_global_pool": ("mnn", "y = GlobalMaxPool(x)", _VOLUME, {}),
    "flatten_transpose_before_3d_conv": (
        "openvino",
        "t = Transpose <perm = [0, 3, 1, 2]> (x) u = Unsqueeze(t, one) y = Conv(u, w)",
        _IMAGE,
        {"one": np.array([1]), "w": random_floats(2, 1, 2, 2, 2)},
    ),
    "avoid_power_of_zero": ("ncnn", "y = Pow(x, p)", {"x": np.float32([[0, 0.5, 4]])}, {"p": np.float32(1.5)}),
    "add_layer_norm_bias": ("ncnn", "y = LayerNormalization(x, w)", _IMAGE, {"w": random_floats(7)}),
    "decompose_softsign": ("ncnn", "y = Softsign(x)", _IMAGE, {}),
}

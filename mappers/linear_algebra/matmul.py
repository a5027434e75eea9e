"""Matrix multiplication and related operators."""

import math
from functools import partial, reduce

from paddlemap import Builder, DType, Int, Mapper, Unsupported, Value, register
from paddlemap.mappers.common.operands import Tensor, lookup_option, promote_types, upcast_to_float32
from paddlemap.mappers.common.post_operations import apply_activation, apply_reshape
from paddlemap.mappers.math.complex_numbers import apply_bilinear
from paddlemap.mappers.math.reduction import reduce_sum, reduce_sum_exact


def _transpose_if(g: Builder, x: Value, condition: bool) -> Value:
    return g.swap_axes(x, -2, -1) if condition and x.rank > 1 else x


def emit_matmul(g: Builder, x: Value, y: Value, transpose_x: bool = False, transpose_y: bool = False) -> Value:
    x, y = promote_types(g, x, y)
    return g.MatMul(_transpose_if(g, x, transpose_x), _transpose_if(g, y, transpose_y))


@register("matmul", "bmm")
class MatMul(Mapper):
    def opset7(
        self, g: Builder, x: Tensor, y: Tensor, *, transpose_x: bool = False, transpose_y: bool = False
    ) -> Tensor:
        return apply_bilinear(partial(emit_matmul, g, transpose_x=transpose_x, transpose_y=transpose_y), x, y)


@register("legacy_matmul")
class LegacyMatMul(Mapper):
    """A vector is a row on the left and a column on the right, and can be transposed as such."""

    def opset7(self, g: Builder, x: Value, y: Value, *, transpose_x: bool, transpose_y: bool, alpha: float) -> Value:
        left, right = x[None] if x.rank == 1 else x, y[:, None] if y.rank == 1 else y
        out = emit_matmul(g, left, right, transpose_x, transpose_y) * g.cast(alpha, x.dtype)
        vector_axes = [axis for axis, v in ((-2, x), (-1, y)) if v.rank == 1 and out.dims[axis] == 1]
        return g.squeeze(out, vector_axes)


@register("mv")
class MatrixVector(Mapper):
    def opset7(self, g: Builder, x: Value, vec: Value) -> Value:
        return g.MatMul(x, vec)


@register("dot")
class Dot(Mapper):
    def opset7(self, g: Builder, x: Tensor, y: Tensor) -> Tensor:
        return apply_bilinear(lambda a, b: reduce_sum_exact(g, a * b, [-1]), x, y)


@register("multi_dot")
class MultiDot(Mapper):
    def opset7(self, g: Builder, x: list[Value]) -> Value:
        return reduce(g.MatMul, x)


@register("addmm", "baddbmm")
class AddMatMul(Mapper):
    def opset7(
        self, g: Builder, input: Value, x: Value, y: Value, *, beta: float, alpha: float, out_dtype: DType | None
    ) -> Value:
        if out_dtype is not None:  # Paddle accumulates 16-bit products in float32
            wide_operands = (upcast_to_float32(g, operand) for operand in (input, x, y))
            return g.cast(self.opset7(g, *wide_operands, beta=beta, alpha=alpha, out_dtype=None), out_dtype)
        return g.MatMul(x, y) * alpha + input * beta if beta else g.MatMul(x, y) * alpha


@register("linear_v2")
class Linear(Mapper):
    def opset7(self, g: Builder, input: Value, weight: Value, bias: Value, *, transpose_weight: bool) -> Value:
        return emit_matmul(g, input, weight, transpose_y=transpose_weight) + bias


def _merge_trailing_axes(g: Builder, x: Value, start: int) -> Value:
    """Merge the axes from `start` on into one."""
    if not 0 < start < x.rank + 1:
        raise Unsupported(f"{x} cannot be flattened at axis {start}")
    sizes = g.sizes(x)
    merged: Int = math.prod(sizes[start:])
    return g.reshape(x, [*sizes[:start], merged])


@register("matmul_with_flatten")
class MatMulWithFlatten(Mapper):
    def opset7(self, g: Builder, x: Value, y: Value, *, x_num_col_dims: int, y_num_col_dims: int) -> Value:
        out = g.MatMul(_merge_trailing_axes(g, x, x_num_col_dims), g.Flatten(y, axis=y_num_col_dims))
        return g.reshape(out, [*g.sizes(x)[:x_num_col_dims], *g.sizes(y)[y_num_col_dims:]])


def _apply_epilogue(g: Builder, x: Value, activation: str) -> Value:
    """The fused kernels use cuBLASLt's GELU, which is the tanh form."""
    functions = {"": g.Identity, "none": g.Identity, "relu": g.Relu, "gelu": partial(g.Gelu, approximate="tanh")}
    return lookup_option("the activation", activation, functions)(x)  # type: ignore[operator, no-any-return]


@register("fc", "gemm_epilogue")
class FullyConnected(Mapper):
    ignores = ("support_int8", "scale_in", "scale_weights")  # only oneDNN's `quantize` makes use of these

    def opset7(
        self,
        g: Builder,
        input: Value,
        w: Value,
        bias: Value | None,
        *,
        in_num_col_dims: int,
        activation_type: str,
        padding_weights: bool = False,
        fuse_activation: str = "",
        fuse_alpha: float = 0,
        fuse_beta: float = 0,
        fused_output_scale: float = 1,
        fused_reshape2_shape: list[int] | None = None,
    ) -> Value:
        out = g.MatMul(_merge_trailing_axes(g, input, in_num_col_dims), w[:-4, :-4] if padding_weights else w)
        out = _apply_epilogue(g, out if bias is None else out + g.flatten(bias), activation_type)
        out = apply_activation(g, out, fuse_activation, fuse_alpha, fuse_beta, fused_output_scale)
        return apply_reshape(g, out, fused_reshape2_shape)


@register("fused_gemm_epilogue")
class FusedLinear(Mapper):
    def opset7(
        self, g: Builder, x: Value, y: Value, bias: Value, *, trans_x: bool, trans_y: bool, activation: str
    ) -> Value:
        return _apply_epilogue(g, emit_matmul(g, x, y, trans_x, trans_y) + bias, activation)


@register("batch_fc")
class BatchedLinear(Mapper):
    def opset7(self, g: Builder, input: Value, w: Value, bias: Value) -> Value:
        return g.MatMul(input, w) + bias[:, None]


@register("batched_gemm")
class GroupedMatMul(Mapper):
    """Multiplies each group of rows by a separate matrix or, with `trans_lhs`, by the same rows of rhs."""

    def opset7(
        self, g: Builder, lhs: Value, rhs: Value, *, batch_sizes: list[int], trans_lhs: bool, trans_rhs: bool
    ) -> Value:
        if not batch_sizes or (trans_lhs and trans_rhs):
            raise Unsupported("expected non-empty batch_sizes, and at most one of trans_lhs and trans_rhs")
        groups = g.split(lhs, batch_sizes, 0)
        if trans_lhs:
            return g.stack([emit_matmul(g, a, b, True) for a, b in zip(groups, g.split(rhs, batch_sizes, 0))], 0)
        return g.concat([emit_matmul(g, rows, rhs[i], transpose_y=trans_rhs) for i, rows in enumerate(groups)], 0)


@register("bilinear")
class Bilinear(Mapper):
    """out[n, k] = x[n] @ weight[k] @ y[n]"""

    def opset7(self, g: Builder, x: Value, y: Value, weight: Value, bias: Value | None) -> Value:
        out = g.transpose(reduce_sum(g, g.MatMul(x, weight) * y, [2]), [1, 0])
        return out if bias is None else out + bias


@register("fsp")
class FlowOfSolution(Mapper):
    """The mean over pixels of the product of each two channels."""

    def opset7(self, g: Builder, x: Value, y: Value) -> Value:
        x, y = _merge_trailing_axes(g, x, 2), _merge_trailing_axes(g, y, 2)
        return emit_matmul(g, x, y, transpose_y=True) / g.cast(g.size(x, 2), x.dtype)


@register("kron")
class Kronecker(Mapper):
    def opset7(self, g: Builder, x: Tensor, y: Tensor) -> Tensor:
        def compute_kron(a: Value, b: Value) -> Value:
            rank = max(a.rank, b.rank)
            a, b = (g.unsqueeze(v, range(rank - v.rank)) for v in (a, b))
            blocks = g.unsqueeze(a, range(1, 2 * rank, 2)) * g.unsqueeze(b, range(0, 2 * rank, 2))
            return g.reshape(blocks, [m * n for m, n in zip(g.sizes(a), g.sizes(b))])

        return apply_bilinear(compute_kron, x, y)


@register("cross")
class Cross(Mapper):
    limits = "without an axis, the dimensions up to the first of size 3 must be static"

    def opset7(self, g: Builder, x: Tensor, y: Tensor, *, axis: int) -> Tensor:
        def compute_cross(a: Value, b: Value) -> Value:
            # Paddle's sentinel for "the first axis of size 3" is 9.
            cross_axis = next((i for i in range(a.rank) if a.known_size(i) == 3), axis) if axis == 9 else axis
            a1, a2, b1, b2 = (g.Gather(v, order, axis=cross_axis) for v in (a, b) for order in ([1, 2, 0], [2, 0, 1]))
            return a1 * b2 - a2 * b1

        return apply_bilinear(compute_cross, x, y)

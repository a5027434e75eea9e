"""Conversions of sparse tensors, and operators on their stored values."""

import math
from dataclasses import replace
from typing import Any

from paddlemap import Builder, Unsupported, Value, Values, register
from paddlemap.core.tensors.dtypes import INT64
from paddlemap.mappers.common.indices import require_positive
from paddlemap.mappers.sparse.tensor import SparseMapper, SparseTensor, require_sparse


@register("sparse_sparse_coo_tensor", "sparse_coo_tensor_sp")
class CreateSparse(SparseMapper):
    def opset16(self, g: Builder, values: Value, indices: Value, *, shape: list[int]) -> Values:
        grid_shape = tuple(shape[: indices.known_size(0)])
        require_positive("shape", *grid_shape)
        keys = g.cast(indices[0], INT64)
        for axis, size in enumerate(grid_shape[1:], 1):
            keys = keys * size + g.cast(indices[axis], INT64)
        return self.build_results(SparseTensor(keys, values, grid_shape, indices.dtype))


@register("sparse_to_dense", "coo_to_dense_sp")
class SparseToDense(SparseMapper):
    def opset16(self, g: Builder, x: Any) -> Value:
        x = require_sparse(x)
        row_shape = g.sizes(x.values)[1:]
        zeros = g.full([math.prod(x.grid_shape), *row_shape], 0, x.values.dtype)
        return g.reshape(g.ScatterND(zeros, x.keys[:, None], x.values), [*x.grid_shape, *row_shape])


@register("sparse_values", "values_coo_sp")
class SparseValues(SparseMapper):
    def opset16(self, g: Builder, x: Any) -> Value:
        return require_sparse(x).values


@register("sparse_indices", "indices_sp")
class SparseIndices(SparseMapper):
    def opset16(self, g: Builder, x: Any) -> Value:
        return g.cast(g.stack(require_sparse(x).compute_coordinates(), 0), x.index_dtype)


@register("sparse_add", "add_coo_coo_sp", "add_coo_dense_sp")
class SparseAdd(SparseMapper):
    limits = "y is a bias, or has the indices of x; a sum of 0 stays stored, as in Paddle's GPU kernel"

    def opset16(self, g: Builder, x: Any, y: Any) -> Values:
        x = require_sparse(x)
        if isinstance(y, SparseTensor):
            x, y = x.coalesce(g), y.coalesce(g)
            if x.keys is not y.keys:
                raise Unsupported("x and y may have different indices")
            y = y.values
        elif y.rank != 1:
            raise Unsupported(f"the dense operand {y} should be a vector")
        return self.build_results(replace(x, values=x.values + y))


@register("sparse_relu", "relu_coo_sp", "relu6_coo_sp", "leaky_relu_coo_sp")
class SparseActivation(SparseMapper):
    def opset16(self, g: Builder, x: Any, *, alpha: float = 0) -> Values:
        values = require_sparse(x).values
        if self.op.name == "relu6_coo_sp":
            values = g.Clip(values, 0, 6)
        else:
            values = g.LeakyRelu(values, alpha=alpha) if alpha else g.Relu(values)
        return self.build_results(replace(x, values=values))


@register("sparse_batch_norm", "batch_norm_sp_")
class SparseBatchNorm(SparseMapper):
    ignores = ("momentum", "data_layout", "data_format")  # the channels are always last

    def opset16(
        self,
        g: Builder,
        x: Any,
        mean: Value,
        variance: Value,
        scale: Value,
        bias: Value,
        *,
        epsilon: float,
        is_test: bool,
        use_global_stats: bool,
        trainable_statistics: bool,
    ) -> Values:
        if not (use_global_stats or (is_test and not trainable_statistics)):
            raise Unsupported("it is in training mode; call eval() on the layer before saving")
        values = g.BatchNormalization(require_sparse(x).values, scale, bias, mean, variance, epsilon=epsilon)
        return self.build_results(replace(x, values=values))

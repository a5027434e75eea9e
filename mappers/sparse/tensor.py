"""The representation of a sparse tensor. Paddle has no signatures for its operators, so inputs are in file order."""

import math
from dataclasses import dataclass, replace
from typing import Any

from paddlemap import Builder, Mapper, Unsupported, Value
from paddlemap.core.paddle_ir.program import flatten_ports, walk_ops
from paddlemap.core.tensors.dtypes import DType


@dataclass(frozen=True)
class SparseTensor:
    """Row `i` of `values` is at the row-major index `keys[i]` of a grid of `grid_shape`."""

    keys: Value
    values: Value
    grid_shape: tuple[int, ...]
    index_dtype: DType
    is_coalesced: bool = False  # the keys are distinct and ascending

    def compute_coordinates(self) -> list[Value]:
        shape = self.grid_shape
        return [self.keys / math.prod(shape[axis + 1 :]) % size for axis, size in enumerate(shape)]

    def coalesce(self, g: Builder) -> "SparseTensor":
        """Sort the keys, and sum the rows of equal ones."""
        if self.is_coalesced:
            return self
        keys, _, rows = g.Unique(self.keys, outputs=3)
        zeros = g.full([g.size(keys, 0), *g.sizes(self.values)[1:]], 0, self.values.dtype)
        values = g.ScatterND(zeros, rows[:, None], self.values, reduction="add")
        return replace(self, keys=keys, values=values, is_coalesced=True)


def require_sparse(x: object) -> SparseTensor:
    if not isinstance(x, SparseTensor):
        raise Unsupported(f"expected a sparse COO tensor, not {x}")
    return x


class SparseMapper(Mapper):
    limits = "COO tensors that the model creates and converts to dense ones, outside control flow"

    def build_results(self, sparse: SparseTensor) -> list[Any]:
        """Return `sparse` for the result that is not declared dense. The formats differ in the order of results."""
        results, body = flatten_ports(self.op.results), self.program.body
        sparse_vars = {var for var in results if var.dtype is None}
        dense_vars = list(body.results)
        for op in walk_ops(body):
            dense_vars += [var for block in op.blocks for var in block.results]
            if not (op.name.startswith("sparse_") or op.name.endswith(("_sp", "_sp_"))):
                dense_vars += flatten_ports(op.inputs.values())
        if not sparse_vars.isdisjoint(dense_vars):
            raise Unsupported("ONNX runtimes have no sparse tensors; convert its result with to_dense() or values()")
        return [sparse if var in sparse_vars else None for var in results]

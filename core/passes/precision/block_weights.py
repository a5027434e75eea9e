"""Round a MatMul's weight to 4 or 8 bits, with one scale for each block of inputs of each output."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from functools import partial
from typing import NamedTuple

import ml_dtypes
import numpy as np

from paddlemap.core.onnx_ir.graph import Node
from paddlemap.core.passes.precision.gptq import round_with_gptq
from paddlemap.core.passes.precision.int8_weights import is_matmul, is_quantizable
from paddlemap.core.tensors.dtypes import FLOAT32, INT8, Array
from paddlemap.core.tensors.weights import Weight, get_raw_bytes

_MIN_INPUTS, _MIN_OUTPUTS = 32, 8  # a smaller layer saves nothing


class BlockWeight(NamedTuple):
    """Signed, without zero points. The last block of each output may be short."""

    bits: int
    integers: Weight  # int8 [outputs, inputs]
    scales: Weight  # float32 [outputs, blocks]

    @property
    def block_size(self) -> int:
        return get_block_size(self.bits, self.integers.shape[1])


class Int4Tensor(Weight):
    """The elements of `source`, which ONNX stores two to a byte."""

    __slots__ = ("source",)

    def __init__(self, source: Weight) -> None:
        super().__init__(np.dtype(ml_dtypes.int4), source.shape, source.steps)
        self.source, self.nbytes = source, (source.size + 1) // 2

    def load(self) -> Array:
        return self.source.load().astype(self.dtype)

    def iterate_chunks(self) -> Iterator[memoryview]:
        yield get_raw_bytes(pack_nibbles(np.pad(self.source.load().reshape(-1), (0, self.size % 2))))


def get_block_size(bits: int, input_count: int) -> int:
    """A larger block is faster and less accurate. OpenVINO takes only whole blocks."""
    return 64 if bits == 8 and input_count % 64 == 0 else 32


def pack_nibbles(integers: Array) -> Array:
    """Pack pairs along the last axis of 8-bit `integers`, the first of each in the low 4 bits."""
    nibbles = integers.view(np.uint8) & 15
    return np.asarray(nibbles[..., ::2] | nibbles[..., 1::2] << 4)


def has_block_quantizable_weight(node: Node) -> bool:
    if not (is_matmul(node) and is_quantizable(node)):
        return False
    output_count, input_count = get_matrix_shape(node)
    return input_count >= _MIN_INPUTS and output_count >= _MIN_OUTPUTS


def get_matrix_shape(node: Node) -> tuple[int, int]:
    """Return the numbers of outputs and inputs."""
    rows, columns = (node.get_input(1).known_size(axis) for axis in range(2))
    return (rows, columns) if node.attrs.get("transB") else (columns, rows)


def load_matrix(node: Node) -> Array:
    """Return the weight as [outputs, inputs]."""
    weight = np.asarray(node.get_input(1).const)
    return weight if node.attrs.get("transB") else weight.T


def round_matrix(matrix: Array, bits: int, hessians: Sequence[Array] = ()) -> tuple[Array, Array]:
    """Return the integers and scales of a finite `matrix`. `hessians` cover consecutive blocks of its columns."""
    block_size = get_block_size(bits, matrix.shape[1])
    limit, starts = 1 << (bits - 1), range(0, matrix.shape[1], block_size)
    scales, integers = np.empty((len(matrix), len(starts)), FLOAT32), np.empty(matrix.shape, INT8)

    def round_column(offset: int, index: int, values: Array) -> Array:
        scale = scales[:, (offset + index) // block_size]
        integers[:, offset + index] = rounded = np.clip(np.rint(values / scale), -limit, limit - 1)
        return np.asarray(rounded * scale)

    for index, start in enumerate(starts):
        block = matrix[:, start : start + block_size]
        lows, highs = block.min(axis=1), block.max(axis=1)
        scale = np.where(highs > -lows, highs, lows) / -limit  # the largest magnitude gets the one unpaired integer
        scales[:, index] = np.where(np.abs(scale) < np.finfo(FLOAT32).tiny, 1, scale)
        integers[:, start : start + block_size] = np.clip(np.rint(block / scales[:, index, None]), -limit, limit - 1)
    start = 0
    for hessian in hessians:
        round_with_gptq(matrix[:, start : start + len(hessian)], hessian, partial(round_column, start))
        start += len(hessian)
    return integers, scales

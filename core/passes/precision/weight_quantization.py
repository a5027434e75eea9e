"""The pass that replaces the weights of MatMul nodes with block-wise quantized ones, and the choices it consults."""

from __future__ import annotations

import json
from collections.abc import Mapping
from functools import partial
from types import MappingProxyType
from typing import NamedTuple

import numpy as np

from paddlemap.core.builder.builder import Builder
from paddlemap.core.onnx_ir.graph import Graph, Node, Value
from paddlemap.core.ops.inference import Type
from paddlemap.core.passes.infrastructure.base import Pass, graph_pass
from paddlemap.core.passes.infrastructure.choices import create_tensor_keys
from paddlemap.core.passes.infrastructure.rewriter import Rewriter, rewrite_rule
from paddlemap.core.passes.precision.block_weights import (
    BlockWeight,
    Int4Tensor,
    get_matrix_shape,
    has_block_quantizable_weight,
    pack_nibbles,
)
from paddlemap.core.tensors.dtypes import FLOAT32, UINT8, Array
from paddlemap.core.tensors.weights import LazyTensor, Weight

BLOCKED_DEQUANTIZE_OPSET = 21
_METADATA_KEY = "paddlemap.weight_quantization"
_INT8_ACCURACY_LEVEL = 4  # the kernel may round each block of activations to int8


class WeightQuantizationChoices(NamedTuple):
    """A layer is identified by the key of its output, from `create_tensor_keys`."""

    uses_matmul_nbits: bool
    weights: Mapping[str, BlockWeight] = MappingProxyType({})

    def create_metadata(self) -> dict[str, str]:
        bits = {key: weight.bits for key, weight in sorted(self.weights.items())}
        return {_METADATA_KEY: json.dumps({"bits": bits}, ensure_ascii=False)}


def create_weight_quantization_pass(choices: WeightQuantizationChoices) -> Pass:
    @graph_pass
    def quantize_weights(graph: Graph, g: Builder) -> bool:
        """Store the weights of the selected layers in blocks of 4 or 8 bits."""
        keys = create_tensor_keys(graph)

        @rewrite_rule("MatMul", "Gemm")
        def quantize_weights(rewriter: Rewriter, node: Node) -> Value | None:
            weight = choices.weights.get(keys[node.output])
            # Bisection disables earlier passes, after which a key may name another tensor.
            if not (weight and has_block_quantizable_weight(node) and weight.integers.shape == get_matrix_shape(node)):
                return None
            product = (_emit_matmul_nbits if choices.uses_matmul_nbits else _emit_dequantized_matmul)(g, node, weight)
            return product if (bias := node.get_optional_input(2)) is None else product + bias

        return quantize_weights(graph)

    return quantize_weights


def _pack_blocks(bits: int, block_size: int, integers: Array) -> Array:
    """MatMulNBits takes whole blocks of unsigned integers, whose default zero point is the middle of their range."""
    padded = np.pad(integers, [(0, 0), (0, -integers.shape[1] % block_size)])
    unsigned = padded.view(UINT8) + np.uint8(1 << (bits - 1))
    return pack_nibbles(unsigned) if bits == 4 else unsigned


def _create_constants(g: Builder, node: Node, integers: Weight, scales: Weight) -> list[Value]:
    constants, name = [g.const(integers), g.const(scales)], node.get_input(1).name or "weight"
    constants[0].name, constants[1].name = f"{name}.quantized", f"{name}.scale"
    return constants


def _emit_matmul_nbits(g: Builder, node: Node, weight: BlockWeight) -> Value:
    output_count, input_count = weight.integers.shape
    shape = (*weight.scales.shape, weight.block_size * weight.bits // 8)
    blocks = LazyTensor(UINT8, shape, partial(_pack_blocks, weight.bits, weight.block_size), [weight.integers])
    attrs = {"K": input_count, "N": output_count, "bits": weight.bits, "block_size": weight.block_size}
    inputs = [node.get_input(0), *_create_constants(g, node, blocks, weight.scales)]
    attrs["accuracy_level"] = _INT8_ACCURACY_LEVEL
    return g.custom("MatMulNBits", inputs, attrs, domain="com.microsoft", types=[node.output])[0]


def _emit_dequantized_matmul(g: Builder, node: Node, weight: BlockWeight) -> Value:
    integers, scales = (
        LazyTensor(tensor.dtype, tensor.shape[::-1], np.transpose, [tensor])
        for tensor in (weight.integers, weight.scales)
    )
    inputs = _create_constants(g, node, Int4Tensor(integers) if weight.bits == 4 else integers, scales)
    dequantizer = Node("DequantizeLinear", [*inputs], {"axis": 0, "block_size": weight.block_size}, g.layer)
    return g.MatMul(node.get_input(0), g.append_node(dequantizer, [Type(FLOAT32, integers.shape)])[0])

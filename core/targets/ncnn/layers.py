"""Operators that pnnx or ncnn's layers compute incorrectly, in forms that they compute correctly."""

from __future__ import annotations

from paddlemap.core.onnx_ir.graph import Node, Value
from paddlemap.core.passes.infrastructure.rewriter import Rewriter, rewrite_rule
from paddlemap.core.passes.legalization import resizing
from paddlemap.core.tensors.dtypes import FLOAT32

_MIN_BASE = 1e-30


@rewrite_rule("Pow")
def avoid_power_of_zero(rewriter: Rewriter, node: Node) -> Value | None:
    """Pow(x, p)  =>  Pow(Max(x, tiny), p) * Clip(x / tiny, 0, 1), since ncnn's is Exp(p * Log(x))"""
    g, (x, exponent) = rewriter.g, node.operands
    if x.dtype != FLOAT32 or (power := exponent.scalar or 0) <= 0 or not power % 1:
        return None
    return g.Pow(g.Clip(x, _MIN_BASE), exponent) * g.Clip(x * (1 / _MIN_BASE), 0, 1)


@rewrite_rule("LayerNormalization")
def add_layer_norm_bias(rewriter: Rewriter, node: Node) -> Value | None:
    """LayerNormalization(x, scale)  =>  LayerNormalization(x, scale, zeros), since pnnx converts only that form"""
    if len(node.operands) > 2 or len(node.outputs) > 1:
        return None
    return rewriter.g.emit(node.op, [*node.operands, rewriter.g.full_like(node.get_input(1), 0)], node.attrs)[0]


@rewrite_rule("Softsign")
def decompose_softsign(rewriter: Rewriter, node: Node) -> Value:
    """Softsign(x)  =>  x * Reciprocal(Abs(x) + 1), since pnnx fuses the quotient into a layer that ncnn lacks"""
    g, x = rewriter.g, node.get_input(0)
    return x * g.Reciprocal(g.Abs(x) + 1)


def has_asymmetric_pads(node: Node) -> bool:
    pads = tuple(node.attrs.get("pads", ()))
    return pads[: len(pads) // 2] != pads[len(pads) // 2 :]


def has_larger_begin_pads(node: Node) -> bool:
    pads = tuple(node.attrs.get("pads", ()))
    return any(before > after for before, after in zip(pads, pads[len(pads) // 2 :]))


def has_irregular_pads(node: Node) -> bool:
    """Return True if a Pad crops, or extends the batch axis."""
    pads = node.get_input(1).ints or [0, 0]
    return min(pads) < 0 or any(pads[:: len(pads) // 2])


def is_irregular_resize(node: Node) -> bool:
    """Return True unless ncnn's Interp layer samples the same coordinates as the Resize."""
    transformation = resizing.get_transformation(node)
    if node.attrs.get("mode", "nearest") == "nearest":
        is_regular = transformation == "asymmetric" and node.attrs.get("nearest_mode") == "floor"
    else:
        has_one_sample = 1 in (node.output.shape or ())[2:]
        is_regular = transformation == "half_pixel" or (transformation != "asymmetric" and not has_one_sample)
    return not (is_regular and resizing.is_plain_image_resize(node))

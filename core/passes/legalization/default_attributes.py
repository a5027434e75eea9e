"""Write the attributes that ONNX lets a node omit, since some toolchains do not know the defaults."""

from __future__ import annotations

from typing import Any

from paddlemap.core.builder.builder import Builder
from paddlemap.core.onnx_ir.graph import Graph, Node
from paddlemap.core.ops.schemas import Schema, get_schema
from paddlemap.core.passes.infrastructure.base import graph_pass
from paddlemap.core.tensors import dimensions

_WINDOWED_OPS = ("AveragePool", "Conv", "ConvTranspose", "LpPool", "MaxPool")


@graph_pass
def write_default_attributes(graph: Graph, g: Builder) -> None:
    """Set every omitted attribute to its default."""
    for node in graph.walk():
        op_schema = None if node.domain else get_schema(node.op, g.opset)
        if op_schema and op_schema.attribute_types:
            defaults = (
                op_schema.defaults | _get_window_defaults(node, op_schema)
                if node.op in _WINDOWED_OPS
                else op_schema.defaults
            )
            # RNN's default names two activations, which is one too many for a single direction.
            node.attrs = {name: value for name, value in defaults.items() if name != "activations"} | node.attrs


def _get_window_defaults(node: Node, op_schema: Schema) -> dict[str, Any]:
    """Return the defaults that depend on the rank of `node`, which `op_schema` lacks."""
    kernel = node.attrs.get("kernel_shape") or (dimensions.get_static_shape(node.get_input(1).shape) or ())[2:]
    spatial_rank = len(kernel)
    defaults = {"kernel_shape": tuple(kernel), "strides": (1,) * spatial_rank, "dilations": (1,) * spatial_rank}
    if node.attrs.get("auto_pad", "NOTSET") == "NOTSET" and "output_shape" not in node.attrs:
        defaults["pads"] = (0, 0) * spatial_rank
    return {name: value for name, value in defaults.items() if spatial_rank and name in op_schema.attribute_types}

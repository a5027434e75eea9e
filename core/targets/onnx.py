"""The default target: standard ONNX for any runtime."""

from paddlemap.core.builder.builder import Builder
from paddlemap.core.onnx_ir.graph import Graph
from paddlemap.core.passes.infrastructure.base import graph_pass
from paddlemap.core.passes.infrastructure.rewriter import apply_rules
from paddlemap.core.passes.legalization.float_weights import prevent_runtime_weight_quantization
from paddlemap.core.passes.legalization.kernel_faults import (
    expand_where_operands,
    flatten_batched_weight,
    isolate_shape_preserving_transpose,
    replace_less_with_greater,
)
from paddlemap.core.passes.legalization.quantized_weights import avoid_int8_matmul_saturation
from paddlemap.core.passes.legalization.runtime_folding import prevent_runtime_conv_folding
from paddlemap.core.passes.legalization.sequence_lengths import mask_padded_steps
from paddlemap.core.passes.legalization.sigmoid_tails import preserve_sigmoid_tails
from paddlemap.core.targets.target import Target, register_target


@graph_pass
def select_portable_forms(graph: Graph, g: Builder) -> bool:
    """Where a node has two exact forms, use the one that OpenVINO, OpenCV and MNN compute correctly too.

    Only for a Paddle model: an ONNX file keeps its author's forms.
    """
    return graph.origin is None and bool(
        apply_rules(
            graph,
            mask_padded_steps,
            expand_where_operands,
            flatten_batched_weight,
            isolate_shape_preserving_transpose,
            replace_less_with_greater,
        )
    )


register_target(
    Target(
        "onnx",
        int8_format="onnxruntime",
        legalizations=[
            avoid_int8_matmul_saturation,
            select_portable_forms,
            prevent_runtime_conv_folding,
            prevent_runtime_weight_quantization,
            preserve_sigmoid_tails,
        ],
    )
)

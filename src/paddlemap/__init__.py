"""Export PaddlePaddle models to ONNX."""

from __future__ import annotations

import importlib

from paddlemap.core.errors import NeedsOpset, PaddlemapError, Unsupported
from paddlemap.core.version import __version__

TYPE_CHECKING = False  # `typing` is slow to import
if TYPE_CHECKING:
    from paddlemap.api.conversion import export
    from paddlemap.api.inspection import inspect
    from paddlemap.api.ocr import export_ocr
    from paddlemap.api.optimization import optimize
    from paddlemap.api.quantization import quantize
    from paddlemap.api.verification import verify
    from paddlemap.core.builder.builder import Builder
    from paddlemap.core.builder.tensor_builder import Int, Number
    from paddlemap.core.lowering.auto_mapping import DynamicInput, DynamicOutput, auto_map
    from paddlemap.core.lowering.mapper import Mapper, Values, register
    from paddlemap.core.onnx_ir.graph import Complex, Graph, Node, Value
    from paddlemap.core.passes.infrastructure.base import Pass, graph_pass, register_pass
    from paddlemap.core.passes.infrastructure.rewriter import Rewriter, rewrite_rule
    from paddlemap.core.targets.registry import get_target
    from paddlemap.core.targets.target import Target, TargetConstraint, register_target
    from paddlemap.core.tensors.dtypes import DType

# Each name is imported on first use, so that the command line answers before numpy and onnx load.
_HOMES = {
    "api.conversion": ("export",),
    "core.lowering.auto_mapping": ("DynamicInput", "DynamicOutput", "auto_map"),
    "core.builder.builder": ("Builder",),
    "core.builder.tensor_builder": ("Int", "Number"),
    "core.passes.infrastructure.base": ("Pass", "graph_pass", "register_pass"),
    "core.passes.infrastructure.rewriter": ("Rewriter", "rewrite_rule"),
    "core.targets.registry": ("get_target",),
    "core.targets.target": ("TargetConstraint", "Target", "register_target"),
    "core.tensors.dtypes": ("DType",),
    "core.onnx_ir.graph": ("Complex", "Graph", "Node", "Value"),
    "core.lowering.mapper": ("Mapper", "Values", "register"),
    "api.ocr": ("export_ocr",),
    "api.optimization": ("optimize",),
    "api.quantization": ("quantize",),
    "api.inspection": ("inspect",),
    "api.verification": ("verify",),
}

__all__ = [
    "Builder",
    "Complex",
    "DType",
    "DynamicInput",
    "DynamicOutput",
    "Graph",
    "Int",
    "Mapper",
    "NeedsOpset",
    "Node",
    "Number",
    "PaddlemapError",
    "Pass",
    "Rewriter",
    "Target",
    "TargetConstraint",
    "Unsupported",
    "Value",
    "Values",
    "__version__",
    "auto_map",
    "export",
    "export_ocr",
    "get_target",
    "graph_pass",
    "inspect",
    "optimize",
    "quantize",
    "register",
    "register_pass",
    "register_target",
    "rewrite_rule",
    "verify",
]

if not TYPE_CHECKING:

    def __getattr__(name: str) -> object:
        for home, names in _HOMES.items():
            if name in names:
                return getattr(importlib.import_module(f"paddlemap.{home}"), name)
        raise AttributeError(f"module 'paddlemap' has no attribute {name!r}")

    def __dir__() -> list[str]:
        return __all__

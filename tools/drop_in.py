"""Translate paddle2onnx's options to keywords of `paddlemap.export`. An option with no equivalent is an error."""

from __future__ import annotations

import os
from collections.abc import Mapping
from types import ModuleType
from typing import Any

from paddlemap import mappers
from paddlemap.compiler.plugins import load_plugins
from paddlemap.core.errors import PaddlemapError, suggest_closest_name
from paddlemap.core.files.paths import PathLike
from paddlemap.core.paddle_ir.program import walk_ops
from paddlemap.core.readers.paddle.locate import locate_model
from paddlemap.core.readers.paddle.reader import read_program

# paddle2onnx writes standard operators for its default backend, and so does the target `onnx`.
_TARGETS = {"onnxruntime": "onnx", "tensorrt": "tensorrt", "rknn": "rknn", "others": "onnx"}
_DYNAMIC_RKNN_TARGET = "rknn-dynamic"


def translate_options(
    model: PathLike,
    params: PathLike | None,
    *,
    opset_version: int,
    auto_upgrade_opset: bool,
    dist_prim_all: bool,
    enable_optimize: bool,
    custom_op_info: Mapping[str, str] | None,
    deploy_backend: str,
    external_file: str,
    export_fp16_model: bool,
    input_shapes: Mapping[str, Any] | None = None,
) -> dict[str, Any]:
    deploy_backend = str(deploy_backend).lower()
    if params is not None and not os.path.lexists(params) and not _has_weights(model):
        params = None  # Paddle writes no file for a model without weights
    if dist_prim_all:
        raise PaddlemapError(
            "enable_dist_prim_all has Paddle split composite operators, but paddlemap exports without Paddle "
            "and maps them directly. Leave it out."
        )
    if deploy_backend not in _TARGETS:
        raise PaddlemapError(f"There is no backend {deploy_backend!r}.{suggest_closest_name(deploy_backend, _TARGETS)}")
    if deploy_backend in ("tensorrt", "others") and _is_quantized(model, params):
        raise PaddlemapError(
            f"For the backend {deploy_backend}, paddle2onnx turns a quantized model into a float one and a file of "
            "scales. paddlemap keeps the scales in QuantizeLinear and DequantizeLinear nodes, and writes no such "
            "file. Use `paddlemap export`, with --target tensorrt for TensorRT."
        )
    # PaddleX passes no backend, so the environment may replace the default one.
    default_target = os.environ.get("PADDLEMAP_TARGET", "").strip() if deploy_backend == "onnxruntime" else ""
    target = default_target or _TARGETS[deploy_backend]
    plugins = _create_passthrough_plugin(custom_op_info) if custom_op_info else []
    if deploy_backend == "rknn" and not input_shapes and _has_dynamic_inputs(model, params):
        target = _DYNAMIC_RKNN_TARGET
        plugins.append(_create_dynamic_rknn_plugin())
    return {
        "params": params,
        "min_opset" if auto_upgrade_opset else "opset": opset_version,
        "target": target,
        "fp16": export_fp16_model,
        "optimize": enable_optimize,
        "plugins": plugins or None,
        "data_name": os.path.basename(external_file) or "external_data",
    }


def _is_quantized(model: PathLike, params: PathLike | None) -> bool:
    with locate_model(model, params) as files:
        return any("quantize" in op.name for op in walk_ops(read_program(files).body))


def _has_weights(model: PathLike) -> bool:
    from paddlemap.core.readers.paddle.legacy import read_legacy
    from paddlemap.core.readers.paddle.pir import read_pir

    with locate_model(model) as files:
        read = read_pir if files.format == "pir" else read_legacy
        return bool(read(files.program, files.program.read_bytes()).weights)


def _has_dynamic_inputs(model: PathLike, params: PathLike | None) -> bool:
    with locate_model(model, params) as files:
        return any(dim < 0 for var in read_program(files).body.args for dim in var.shape or ())


def _create_dynamic_rknn_plugin() -> ModuleType:
    """Create a plugin with a target like `rknn` that accepts dynamic inputs."""
    from paddlemap.core.extensions import add_extensions
    from paddlemap.core.targets.registry import get_target
    from paddlemap.core.targets.target import NOTE, TargetConstraint

    note = TargetConstraint(NOTE, "", "RKNN needs static shapes", "Pass inputs and input_size_list to load_onnx.")
    plugin = ModuleType("dynamic_rknn")
    add_extensions(vars(plugin), [get_target("rknn")._replace(name=_DYNAMIC_RKNN_TARGET, dynamic_shapes=note)])
    return plugin


def _create_passthrough_plugin(node_types: Mapping[str, str]) -> list[ModuleType]:
    """Create a plugin that passes through the operators in `node_types` that have no mapper."""
    from paddlemap.core.extensions import add_extensions
    from paddlemap.core.lowering.auto_mapping import create_auto_mapper
    from paddlemap.core.lowering.mapper import Registration
    from paddlemap.core.readers.paddle.legacy_upgrades import get_current_name

    if not isinstance(node_types, Mapping) or not all(isinstance(name, str) for name in node_types):
        raise PaddlemapError(f"The custom operators must look like {{'paddle_op': 'OnnxOp'}}, not {node_types!r:.80}.")
    registry, plugin = mappers.create_registry(load_plugins(())), ModuleType("custom_ops")
    registrations = [
        Registration(op, create_auto_mapper(op, node_type, "Paddle"), False, "custom_op_info:1")
        for name, node_type in node_types.items()
        if get_current_name(name) not in registry
        for op in dict.fromkeys((name, get_current_name(name)))
    ]
    add_extensions(vars(plugin), registrations)
    return [plugin] if registrations else []

"""`export` and `dygraph2onnx`. Where paddle2onnx aborts or only logs, these raise PaddlemapError."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import paddlemap

POSITIONAL_OPTIONS = (
    "verbose", "enable_onnx_checker", "enable_experimental_op", "enable_optimize", "custom_op_info", "deploy_backend",
    "calibration_file", "external_file", "export_fp16_model", "optimize_tool",
)  # fmt: skip
_SAVE_CONFIGS = ("output_spec", "with_hook", "combine_params", "clip_extra", "skip_forward", "input_names_after_prune")
_EXPORT_CONFIGS = {
    "enable_auto_update_opset": "auto_upgrade_opset",
    "enable_dist_prim_all": "dist_prim_all",
    "enable_verbose": "verbose",
}
_EXPORT_KEYWORDS = ("auto_upgrade_opset", "dist_prim_all", *POSITIONAL_OPTIONS)


def export(
    model_filename: str,
    params_filename: str | None = None,
    save_file: str | None = None,
    opset_version: int = 7,
    auto_upgrade_opset: bool = True,
    *extra_args: Any,
    **options: Any,
) -> bytes | None:
    """Return the model's bytes if `save_file` is None. `extra_args` may be in the order of 1.3.1 or of 2.1.0."""
    # 2.1.0 inserted dist_prim_all first, so its first non-boolean argument has a higher index.
    boolean_count = next((i for i, value in enumerate(extra_args) if not isinstance(value, int)), None)
    is_version_2 = (
        (len(extra_args) > 4 or str(model_filename).endswith(".json")) if boolean_count is None else boolean_count > 4
    )
    names = ("dist_prim_all", *POSITIONAL_OPTIONS) if is_version_2 else POSITIONAL_OPTIONS
    if len(extra_args) > len(names):
        raise TypeError(f"export() takes at most {len(names) + 5} positional arguments")
    keywords = _build_keywords(
        model_filename,
        params_filename or None,
        opset_version,
        auto_upgrade_opset,
        **dict(zip(names, extra_args)),
        **options,
    )
    result = paddlemap.export(model_filename, save_file, **keywords)
    return result if isinstance(result, bytes) else None


def _build_keywords(
    model: str,
    params: str | None,
    opset_version: int,
    auto_upgrade_opset: bool,
    *,
    dist_prim_all: bool = False,
    verbose: bool = False,
    enable_onnx_checker: bool = True,  # the model is always checked
    enable_experimental_op: bool = True,  # no mapper is experimental
    enable_optimize: bool = True,
    custom_op_info: Mapping[str, str] | None = None,
    deploy_backend: str = "onnxruntime",
    calibration_file: str = "",  # only for quantized models on TensorRT, which are refused
    external_file: str = "",
    export_fp16_model: bool = False,
    optimize_tool: str | None = "polygraphy",
) -> dict[str, Any]:
    from paddlemap.tools.drop_in import translate_options

    return {"progress": print if verbose else str} | translate_options(
        model,
        params,
        opset_version=opset_version,
        auto_upgrade_opset=auto_upgrade_opset,
        dist_prim_all=dist_prim_all,
        enable_optimize=enable_optimize and str(optimize_tool) != "None",
        custom_op_info=custom_op_info,
        deploy_backend=deploy_backend,
        external_file=external_file,
        export_fp16_model=export_fp16_model,
    )


def dygraph2onnx(
    layer: Any, save_file: str, input_spec: Sequence[Any] | None = None, opset_version: int = 9, **configs: Any
) -> None:
    """Export a Layer. `paddle.onnx.export` calls this. As in paddle2onnx, unknown `configs` have no effect."""
    from paddlemap.compiler.layers import save_temporarily

    save_configs = {name: value for name, value in configs.items() if name in _SAVE_CONFIGS}
    options = {
        _EXPORT_CONFIGS.get(name, name): value
        for name, value in configs.items()
        if name in _EXPORT_CONFIGS or name in _EXPORT_KEYWORDS
    }
    with save_temporarily(layer, input_spec, **save_configs) as prefix:
        export(str(prefix), None, save_file, opset_version, **options)

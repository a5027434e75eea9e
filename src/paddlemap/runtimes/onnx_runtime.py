"""Create ONNX Runtime sessions."""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence
from typing import Any

from paddlemap.core.errors import PaddlemapError
from paddlemap.core.files.paths import PathLike

_LOG_FATAL_ONLY = 4  # errors are raised as exceptions too


def import_onnxruntime() -> Any:
    try:
        import onnxruntime
    except ImportError:
        raise PaddlemapError(
            "Verifying needs ONNX Runtime, which is not installed. Install it with `pip install onnxruntime`."
        ) from None
    return onnxruntime


def create_session(
    model: PathLike | bytes,
    *,
    thread_count: int = 0,
    optimize: bool = True,
    disabled_optimizers: Sequence[str] | None = None,
    config: Mapping[str, str | bytes] | None = None,
) -> Any:
    """Return an InferenceSession on the CPU provider for a path or a serialized model.

    A `thread_count` of 0 uses all cores. `optimize` enables graph optimizations. `config` holds session config entries.
    """
    onnxruntime = import_onnxruntime()
    options = onnxruntime.SessionOptions()
    options.log_severity_level, options.intra_op_num_threads = _LOG_FATAL_ONLY, thread_count
    if not optimize:
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    for key, value in (config or {}).items():
        options.add_session_config_entry(key, value)
    return onnxruntime.InferenceSession(
        os.fspath(model), options, ["CPUExecutionProvider"], disabled_optimizers=disabled_optimizers
    )

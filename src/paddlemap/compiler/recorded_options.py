"""The metadata in which an export records the options that determine its graph."""

from __future__ import annotations

import json
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from paddlemap.core.files.atomic_write import PRODUCER
from paddlemap.core.onnx_format.graph_protos import get_metadata
from paddlemap.core.onnx_format.provenance import OPTIONS_KEY
from paddlemap.options.groups import CompilerOptions

# The same options give the same bytes in every release, whatever the order of their declarations.
_LEADING_NAMES = "opset min_opset target index_dtype fp16 static_nms optimize disable_pass input_shape".split()


def record_options(options: CompilerOptions) -> dict[str, str]:
    values = options.get_recorded_values()
    values = {name: values[name] for name in _LEADING_NAMES if name in values} | values
    return {OPTIONS_KEY: json.dumps(values, default=_convert_to_json)} if values else {}


def _convert_to_json(value: Any) -> object:
    """Convert a numpy integer, or a mapping that is not a dict."""
    return dict(value) if isinstance(value, Mapping) else int(value)


def read_recorded_options(path: Path) -> CompilerOptions | None:
    """Return the options that an export records. Return None for another converter's file or damaged metadata."""
    from paddlemap.core.readers.onnx.model_file import OnnxFile

    model = OnnxFile(path).model
    names = [name for name, option in CompilerOptions.get_declarations().items() if option.is_recorded]
    with suppress(ValueError, TypeError, RecursionError):
        recorded = dict(json.loads(get_metadata(model).get(OPTIONS_KEY, "{}")))
        if model.producer_name == PRODUCER:
            return CompilerOptions(**{name: recorded[name] for name in names if name in recorded})
    return None

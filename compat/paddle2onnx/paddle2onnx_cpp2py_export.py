"""The functions of paddle2onnx's extension module."""

from collections.abc import Mapping, Sequence
from typing import Any

import paddlemap
from paddle2onnx import convert


def export(model_filename: str, params_filename: str, *options: Any) -> bytes | None:
    """Return the model's bytes. `options` are those of 1.3.1's `export`, from `opset_version` on."""
    opset_options, keywords = options[:2], dict(zip(convert.POSITIONAL_OPTIONS, options[2:]))
    return convert.export(model_filename, params_filename, None, *opset_options, **keywords)


def optimize(input_path: str, output_path: str, input_shapes: Mapping[str, Sequence[int]] | None = None) -> None:
    paddlemap.optimize(input_path, output_path, input_shape=input_shapes or None)


def convert_to_fp16(input_path: str, output_path: str) -> None:
    paddlemap.optimize(input_path, output_path, fp16=True)


def get_all_supported_operators() -> list[str]:
    """Return the names of the operators that convert, in both formats."""
    from paddlemap import mappers
    from paddlemap.tools.operator_list import list_operators

    return sorted(
        {name for entry in list_operators(mappers.create_registry()) for name in (entry.name, *entry.legacy_names)}
    )


get_all_supported_operators_pir = get_all_supported_operators

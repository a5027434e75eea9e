"""`quantize`: convert a model to int8, as far as it stays accurate and gets faster."""

from __future__ import annotations

from typing import Any

from paddlemap.api.options import QuantizeOptions
from paddlemap.api.signatures import KeywordDecorators
from paddlemap.api.summary import Summary
from paddlemap.api.workflow import convert_model, prepare_plan
from paddlemap.compiler.compilation import Source
from paddlemap.compiler.onnx_source import OnnxSource
from paddlemap.compiler.plan import Plan
from paddlemap.compiler.sources import open_source
from paddlemap.core.errors import InvalidOptionError
from paddlemap.core.files.paths import PathLike
from paddlemap.core.files.temporary import create_temporary_directory
from paddlemap.core.onnx_format.graph_protos import get_opset
from paddlemap.core.passes.precision.quantization_pass import QuantizationChoices
from paddlemap.measurement.int8_search import create_choices, select_int8_layers
from paddlemap.measurement.search import Measurements
from paddlemap.measurement.weight_search import add_weight_quantization, select_weight_bits
from paddlemap.options.types import check_paths

_MIN_OPSET = 13  # of per-channel scales


@KeywordDecorators(QuantizeOptions).decorate_converter
def quantize(
    model: PathLike | None = None, path: PathLike | None = None, **keywords: Any
) -> Summary | bytes | dict[str, str]:
    """Convert a Paddle model or an ONNX file to int8, and write it to `path`. With no `path`, return the file's bytes.

    Layers stay in float32 where `min_agreement` needs it, and, for a CPU target, where int8 is slower. Raise
    PaddlemapError if no layer remains, if the samples are too few, or if the result fails the test on unseen samples.
    With `weight_bits`, only the weights of matmuls are quantized, and no layer is timed.
    """
    options = QuantizeOptions(**keywords)
    if options.weight_bits:
        return _quantize_weights(model, path, options, int(options.weight_bits))
    if options.opset is not None and options.opset < _MIN_OPSET:
        raise InvalidOptionError(f"Per-channel quantization needs opset {_MIN_OPSET}, not {options.opset}.")
    plan = prepare_plan(options, QuantizationChoices(is_dynamic=options.dynamic))
    if options.list_passes:
        return plan.list_passes()
    plan = plan._replace(quantization=create_choices(plan, options.dynamic, bool(options.images or options.data)))
    check_paths(model=model)
    assert model is not None

    def search(plan: Plan, source: Source) -> tuple[Plan, Measurements]:
        plan, report = select_int8_layers(plan, source, options)
        return plan, Measurements(quantization=report)

    with open_source(model, options.params) as source:
        if isinstance(source, OnnxSource) and (options.opset or get_opset(source.file.model) or 0) < _MIN_OPSET:
            plan = plan.replace_options(opset=_MIN_OPSET)
        return convert_model(plan, source, path, options, model_path=model, search=search)


def _quantize_weights(
    model: PathLike | None, path: PathLike | None, options: QuantizeOptions, bits: int
) -> Summary | bytes | dict[str, str]:
    plan = add_weight_quantization(prepare_plan(options))
    if options.list_passes:
        return plan.list_passes()
    check_paths(model=model)
    assert model is not None
    with open_source(model, options.params) as source, create_temporary_directory() as directory:

        def search(plan: Plan, source: Source) -> tuple[Plan, Measurements]:
            plan, report = select_weight_bits(plan, source, options, bits, directory)
            return plan, Measurements(weight_quantization=report)

        if isinstance(source, OnnxSource) and (get_opset(source.file.model) or 0) < (plan.options.min_opset or 0):
            plan = plan.replace_options(opset=plan.options.min_opset)
        return convert_model(plan, source, path, options, model_path=model, search=search)

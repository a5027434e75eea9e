"""`export_ocr`: convert the models of an OCR pipeline to one ONNX file that reads a page."""

from __future__ import annotations

from contextlib import ExitStack
from pathlib import Path
from typing import TYPE_CHECKING, Any

from paddlemap.api.options import ExportOcrOptions
from paddlemap.api.signatures import KeywordDecorators
from paddlemap.api.summary import Summary
from paddlemap.api.workflow import check_output_path, write_compilation
from paddlemap.compiler.ocr_source import create_ocr_source
from paddlemap.compiler.plan import Plan, create_plan
from paddlemap.core.files.paths import PathLike
from paddlemap.core.image_tasks.ocr import CLASSIFIER, DETECTOR, RECOGNIZER
from paddlemap.core.passes.image_processing.text.segments import REQUIRED_OPSET
from paddlemap.core.readers.paddle.locate import locate_model
from paddlemap.options.groups import CompilerOptions, MeasurementOptions, VerificationOptions
from paddlemap.options.types import check_paths

if TYPE_CHECKING:
    from paddlemap.verification.verifier import Verification


@KeywordDecorators(ExportOcrOptions).decorate_composer
def export_ocr(
    detector: PathLike, recognizer: PathLike, path: PathLike | None = None, **keywords: Any
) -> Summary | bytes:
    """Write one ONNX file that takes an RGB page and returns `boxes`, `scores` and `text_utf8`.

    With no `path`, return the file's bytes. Raise PaddlemapError, and leave an existing file at `path` unchanged, if
    a model cannot be converted or, with `verify`, if the file reads `images` differently than Paddle and OpenCV.
    """
    options = ExportOcrOptions(**keywords)
    options.check_requirements()
    check_paths(detector=detector, recognizer=recognizer)
    plan = create_plan(
        options.convert(CompilerOptions, target="onnxruntime", min_opset=REQUIRED_OPSET, labels=None, images=None)
    )
    models = {DETECTOR: detector, CLASSIFIER: options.classifier, RECOGNIZER: recognizer}
    with ExitStack() as stack:
        files = {role: stack.enter_context(locate_model(model, None)) for role, model in models.items() if model}
        options.progress("reading")
        source = create_ocr_source(files, options)

        def verify(_: Plan, exported_path: Path) -> Verification:
            from paddlemap.verification.workflow import verify_ocr_before_writing

            return verify_ocr_before_writing(files, exported_path, options.convert(VerificationOptions))

        if path is not None:
            model_paths = [model for model in models.values() if model]
            path = check_output_path(path, [*model_paths, *source.paths, *options.list_input_paths()])
        options.progress("converting")
        report = None
        if options.quantize:
            from paddlemap.measurement.ocr_int8_search import quantize_components

            source, report = quantize_components(plan, source, options.convert(MeasurementOptions, labels=None))
        result = write_compilation(source.compile(plan), path, verify=verify if options.verify else None)
        return result._replace(quantization=report) if isinstance(result, Summary) else result

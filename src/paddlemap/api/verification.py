"""`verify`: compare an ONNX file with its Paddle model."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import Any

from paddlemap.api.options import VerifyOptions
from paddlemap.api.signatures import KeywordDecorators
from paddlemap.core.files.paths import PathLike
from paddlemap.core.readers.paddle.locate import locate_model
from paddlemap.options.groups import VerificationOptions
from paddlemap.options.types import check_paths
from paddlemap.verification.custom_operators import attach_libraries
from paddlemap.verification.verifier import Verification
from paddlemap.verification.workflow import verify_model, verify_ocr_model

_IMAGE_RUNTIMES = ("openvino", "opencv", "mnn")


@KeywordDecorators(VerifyOptions).decorate_binary
def verify(model: PathLike, path: PathLike, **keywords: Any) -> Verification:
    """Compare the ONNX file or manifest at `path` with the Paddle model, on `data` (arrays, .npz) or generated inputs.

    Paddle runs in a subprocess of `python`. A mismatch is a result; PaddlemapError means that a model did not run.
    """
    check_paths(model=model, path=path)
    options = VerifyOptions(**keywords)
    options.check_requirements()
    with ExitStack() as stack:
        files = stack.enter_context(locate_model(model, options.params))
        files = attach_libraries(files, options.custom_op_library, options.python)
        options.progress("verifying")
        if options.recognizer:
            line_models = {"classifier": options.classifier, "recognizer": options.recognizer}
            files_by_role = {role: stack.enter_context(locate_model(x, None)) for role, x in line_models.items() if x}
            run = partial(verify_ocr_model, {"detector": files, **files_by_role}, Path(path))
        else:
            run = partial(verify_model, files, Path(path), model_name=model)
        return verify_with_runtime(run, Path(path), options)


def verify_with_runtime(
    run: Callable[[VerificationOptions], Verification], path: Path, options: VerificationOptions
) -> Verification:
    """Compare with Paddle by `run`. A runtime that it cannot use is then compared with ONNX Runtime."""
    if options.runtime in (None, "onnxruntime") or (options.images and options.runtime in _IMAGE_RUNTIMES):
        return run(options)
    from paddlemap.runtime_check.verification import get_runtime_plan, verify_on_runtime

    plan = get_runtime_plan(options)
    result = run(options.replace(runtime=None))
    return verify_on_runtime(result, plan, path, options) if result.passed else result

"""`verify`: compare an ONNX file with its Paddle model."""

from __future__ import annotations

from contextlib import ExitStack
from pathlib import Path
from typing import Any

from paddlemap.api.options import VerifyOptions
from paddlemap.api.signatures import KeywordDecorators
from paddlemap.core.files.paths import PathLike
from paddlemap.core.readers.paddle.locate import locate_model
from paddlemap.options.types import check_paths
from paddlemap.verification.verifier import Verification
from paddlemap.verification.workflow import verify_model, verify_ocr_model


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
        options.progress("verifying")
        if options.recognizer:
            line_models = {"classifier": options.classifier, "recognizer": options.recognizer}
            files_by_role = {role: stack.enter_context(locate_model(x, None)) for role, x in line_models.items() if x}
            return verify_ocr_model({"detector": files, **files_by_role}, Path(path), options)
        return verify_model(files, Path(path), options, model)

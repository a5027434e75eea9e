"""`export`: convert a Paddle model to ONNX."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from paddlemap.api.options import ExportOptions
from paddlemap.api.signatures import KeywordDecorators
from paddlemap.api.summary import Summary
from paddlemap.api.workflow import convert_model, prepare_plan, select_search
from paddlemap.compiler.paddle_source import PaddleSource
from paddlemap.compiler.plan import Plan
from paddlemap.core.errors import InvalidOptionError
from paddlemap.core.files.paths import PathLike
from paddlemap.core.readers.paddle.locate import locate_model
from paddlemap.options.types import check_paths

if TYPE_CHECKING:
    from paddlemap.verification.verifier import Verification

type Layer = Callable[..., Any]  # a paddle.nn.Layer, or a function under paddle.jit.to_static


@KeywordDecorators(ExportOptions).decorate_converter
def export(
    model: PathLike | Layer | None = None, path: PathLike | None = None, **keywords: Any
) -> Summary | bytes | dict[str, str]:
    """Convert a saved Paddle model, or a Layer, and write it to `path`. With no `path`, return the ONNX file's bytes.

    Raise PaddlemapError, and leave an existing file at `path` unchanged, if the model cannot be converted exactly
    or, with `verify`, if ONNX Runtime does not compute what Paddle does.
    """
    options = ExportOptions(**keywords)
    plan = prepare_plan(options)
    if options.list_passes:
        return plan.list_passes()
    with ExitStack() as stack:
        if callable(model):
            from paddlemap.compiler.layers import save_temporarily

            options.progress("saving")
            model = stack.enter_context(save_temporarily(model, options.input_spec))
        elif options.input_spec is not None:
            raise InvalidOptionError("`input_spec` is for a Layer. Use `input_shape` for a saved model.")
        check_paths(model=model)
        assert model is not None
        files = stack.enter_context(locate_model(model, options.params))
        if options.verify:
            from paddlemap.verification.custom_operators import attach_libraries

            files = attach_libraries(files, options.custom_op_library, options.python)
        options.progress("reading")
        source = PaddleSource(files)

        def verify(plan: Plan, exported_path: Path) -> Verification:
            from paddlemap.api.verification import verify_with_runtime
            from paddlemap.verification.workflow import require_agreement, verify_export

            run = partial(verify_export, source, plan, exported_path, names=(model, path or "not written"))
            return require_agreement(verify_with_runtime(run, exported_path, options), options)

        return convert_model(
            plan,
            source,
            path,
            options,
            model_path=model,
            search=select_search(options),
            verify=verify if options.verify else None,
        )

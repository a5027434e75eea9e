"""Save a live `paddle.nn.Layer` to a temporary directory."""

from __future__ import annotations

import re
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from paddlemap.core.errors import PaddlemapError
from paddlemap.core.files.temporary import create_temporary_directory


@contextmanager
def save_temporarily(layer: Any, input_spec: Sequence[Any] | None, **configs: Any) -> Iterator[Path]:
    """Yield the path prefix of the saved model. `configs` are passed to `paddle.jit.save`."""
    paddle = sys.modules.get("paddle")  # a caller with a Layer has already imported it
    if paddle is None or not callable(layer):
        raise PaddlemapError(f"The model must be a path or a paddle.nn.Layer, not {layer!r:.80}.")
    with create_temporary_directory() as directory:
        prefix = directory / "model"
        try:
            with _preserve_layer_state(paddle, layer):
                paddle.jit.save(layer, str(prefix), input_spec, **configs)
        except Exception as error:  # it runs the user's `forward`
            hint = "Check `input_spec`." if input_spec else "Pass input_spec=[paddle.static.InputSpec(...)]."
            raise PaddlemapError(f"paddle.jit.save cannot save {type(layer).__name__}: {error}\n{hint}") from error
        try:
            yield prefix
        except PaddlemapError as error:  # name the layer instead of its temporary file
            error.args = (re.sub(rf"{re.escape(str(prefix))}\.\w+", type(layer).__name__, str(error)),)
            raise


@contextmanager
def _preserve_layer_state(paddle: Any, layer: Any) -> Iterator[None]:
    """Saving puts the layers and the tracer in evaluation mode, and replaces each `forward` with a static one."""
    layers = layer.sublayers(include_self=True) if isinstance(layer, paddle.nn.Layer) else []
    state_dicts = [vars(sublayer) for sublayer in layers]
    state_dicts += [value for state_dict in state_dicts for value in state_dict.values() if isinstance(value, dict)]
    snapshots = [dict(state_dict) for state_dict in state_dicts]
    tracer = paddle.base.framework._dygraph_tracer()
    was_training = tracer and tracer._train_mode
    try:
        yield
    finally:
        for state_dict, snapshot in zip(state_dicts, snapshots):
            state_dict.clear()
            state_dict.update(snapshot)
        if tracer:
            tracer._train_mode = was_training

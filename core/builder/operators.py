"""`g.AnyOnnxOp(...)` at run time. The generated operators.pyi gives each operator's signature to type checkers."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any


class OnnxOperators:
    emit: Callable[..., list[Any]]

    def __getattr__(self, op: str) -> Callable[..., Any]:
        if not op[0].isupper():
            raise AttributeError(f"the builder has no {op!r}")

        def emit_operator(*inputs: Any, outputs: int | None = None, **attrs: Any) -> Any:
            results = self.emit(op, inputs, attrs, outputs)
            return results[0] if outputs is None and len(results) == 1 else results

        setattr(self, op, emit_operator)
        return emit_operator

"""One error that lists every unsupported operator of an export."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from paddlemap.core.errors import PaddlemapError, Unsupported, escape_control_characters
from paddlemap.core.paddle_ir.program import Op

_MAX_LOCATIONS = 3
NO_MAPPER = "no mapper converts it"


class LoweringFailure(NamedTuple):
    op: Op
    error: Unsupported


class LoweringError(PaddlemapError):
    """`required_opset` is the lowest sufficient opset, if the opset is the only problem."""

    def __init__(
        self,
        source: str,
        refusals: Sequence[LoweringFailure],
        max_opset: int | None = None,
        required_opset: int | None = None,
    ) -> None:
        self.refusals, self.required_opset = refusals, required_opset
        groups: dict[tuple[str, str], dict[Op, None]] = {}
        for op, error in refusals:
            groups.setdefault((op.name, str(error)), {})[op] = None
        if required_opset:
            lines = [f"The model needs opset {required_opset}, and this export may use at most {max_opset}."]
        else:
            lines = [f"{source or 'The model'} cannot be converted exactly."]
        for (name, reason), ops in groups.items():
            lines.append(f"  {name}: {reason}")
            lines += [f"    at {op.format_location()}" for op in list(ops)[:_MAX_LOCATIONS]]
            if len(ops) > _MAX_LOCATIONS:
                lines.append(f"    and {len(ops) - _MAX_LOCATIONS} more")
        if required_opset:
            lines.append(f"Export with --opset {required_opset}, or exclude these operators with --outputs.")
        else:
            lines.append(
                "Exclude these operators with --outputs (`paddlemap inspect` lists the tensors), "
                "or map them in a plugin (`paddlemap new-mapper OP --from MODEL` starts one)."
            )
        if any(op.is_custom and str(error) == NO_MAPPER for op, error in refusals) and not required_opset:
            lines.append("If an operator comes from a newer Paddle, upgrade paddlemap.")
        super().__init__(escape_control_characters("\n".join(lines)))

    def __reduce__(self) -> tuple[type[PaddlemapError], tuple[str]]:
        """Pickle only the message."""
        return PaddlemapError, (str(self),)

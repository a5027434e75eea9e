"""Write docs/operators.md from the built-in mappers: python scripts/generate_operator_list.py"""

from __future__ import annotations

from pathlib import Path

from paddlemap import mappers
from paddlemap.tools.operator_list import list_operators

PAGE = Path(__file__).parent.parent / "docs" / "operators.md"
INTRODUCTION = """\
# Operators

<!-- Written by scripts/generate_operator_list.py. -->

{count} operators convert, under their names in Paddle 3. `paddlemap ops NAME` shows one.
An in-place form (`set_value_`) converts as the plain one does. Indices out of range, on which Paddle stops, are left
to the runtime.

**Opset** is the lowest for the plain float32 case. Other attributes and dtypes, dynamic dimensions and bounds computed
at run time, may need a higher one; the export then takes it, or names it if you chose the opset.

Infinities, an empty batch and an input smaller than a pooling window give Paddle's result on ONNX Runtime, or an error
at run time. float64 is computed in float64; recurrent layers, NMS and `erfinv` reject it.

The operators `NAME_grad` and `NAME_double_grad` are the first and second derivatives that `paddle.grad` leaves in a
program. Where there is none, at a bound of `clip` or a tie in `max` or `maximum`, a `.json` model gets Paddle 3.3's
value and a `.pdmodel` Paddle 2.6's.

A result can differ from Paddle's in these cases:

| Case | Reason |
| --- | --- |
| The order of ties in a sort; integer overflow | Paddle defines no result. |
| NaN in max pooling, `maxout`, infinity norms and NMS, and in Paddle 2's `max`, `min`, `maximum` and `minimum` | Paddle defines no result: it depends on the position of the NaN, or on the kernel. |
| Random numbers, also with a seed | Paddle's CPU and GPU kernels draw different numbers. |
| `roi_align` with `aligned` and no `sampling_ratio`, of a box without area | Paddle's CPU kernel gives NaN. Its GPU kernel gives 0, as the export does. |
| The gradient of `gather` along an axis other than 0, in Paddle 2.6 | Its CPU kernel repeats the first row. The export gives the derivative, as Paddle 3 does. |
| `relu` of NaN | Paddle gives 0 and ONNX Runtime gives NaN. A guard would keep runtimes from fusing `relu` into convolutions. |
| Max pooling of a window in which a convolution or a matmul gave only -inf | Paddle gives -3.4e38 and ONNX Runtime that or -inf. Other sources of -inf, such as masks, are guarded. |

| Operator | Opset | Names in Paddle 1 and 2 | Limits |
| --- | --- | --- | --- |
"""  # noqa: E501


def render_page() -> str:
    registry = mappers.create_registry()
    entries = list_operators(registry)
    text = INTRODUCTION.format(count=len(entries))
    for entry in entries:
        text += f"| `{entry.name}` | {entry.get_min_opset} | {', '.join(entry.legacy_names)} | {entry.limits} |\n"
    text += "\n## Not mapped\n\nA [plugin](plugins.md) can map any of these.\n\n| Reason | Operators |\n| --- | --- |\n"
    for reason in dict.fromkeys(registry.unmapped.values()):
        names = sorted(name for name, name_reason in registry.unmapped.items() if name_reason == reason)
        text += f"| {reason[0].upper()}{reason[1:]} | {', '.join(names)} |\n"
    return text


if __name__ == "__main__":
    PAGE.write_text(render_page(), "utf-8")

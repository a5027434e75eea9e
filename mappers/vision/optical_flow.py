"""Comparing two feature maps at a range of displacements."""

from paddlemap import Builder, Mapper, Unsupported, Value, register
from paddlemap.core.builder.tensor_builder import END
from paddlemap.mappers.common.indices import require_positive
from paddlemap.mappers.common.windows import pad_spatial_axes

_MAX_STEPS = 20


@register("correlation")
class Correlation(Mapper):
    """One channel for each displacement of the second map. The kernel always multiplies."""

    limits = f"kernel_size 1; up to {_MAX_STEPS} displacements in each direction"
    ignores = ("corr_type_multiply",)

    def opset7(
        self,
        g: Builder,
        input1: Value,
        input2: Value,
        *,
        pad_size: int,
        kernel_size: int,
        max_displacement: int,
        stride1: int,
        stride2: int,
    ) -> Value:
        require_positive("the strides", stride1, stride2)
        if kernel_size != 1:
            raise Unsupported(f"with kernel_size {kernel_size}, Paddle's kernel reads outside its input")
        if not 0 <= (steps := max_displacement // stride2) <= _MAX_STEPS:
            raise Unsupported(f"max_displacement // stride2 is {steps}; expected 0 to {_MAX_STEPS}")

        def crop_shifted_window(x: Value, *shift: int) -> Value:
            starts, ends = [max_displacement + s for s in shift], [s - max_displacement or END for s in shift]
            return g.slice(x, [2, 3], starts, ends, [stride1] * 2)

        first, second = (pad_spatial_axes(g, x, [pad_size] * 4) for x in (input1, input2))
        reference, shifts = crop_shifted_window(first, 0, 0), [step * stride2 for step in range(-steps, steps + 1)]
        return g.concat(
            [g.ReduceMean(reference * crop_shifted_window(second, dy, dx), [1]) for dy in shifts for dx in shifts], 1
        )

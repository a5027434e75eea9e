"""Dropout, which at inference is a multiplication or the identity."""

from paddlemap import Builder, Mapper, Number, Unsupported, Value, Values, register


def apply_dropout(g: Builder, x: Value, p: Number, mode: str, is_test: bool) -> Value:
    if not is_test and (isinstance(p, Value) or p != 0):
        raise Unsupported("is_test is False (training mode); call eval() on the layer before saving")
    if mode == "upscale_in_train":
        return x
    if mode not in ("downgrade_in_infer", "downscale_in_infer"):
        raise Unsupported(f"the mode {mode!r} is unknown")
    return x * g.cast(1 - p, x.dtype)


@register("dropout", "dropout_nd")
class Dropout(Mapper):
    limits = "inference mode only"
    ignores = ("seed_tensor", "seed", "fix_seed", "axis")

    def opset7(self, g: Builder, x: Value, p: Number, *, mode: str, is_test: bool) -> Values:
        return (apply_dropout(g, x, p, mode, is_test),)


@register("fused_dropout_add")
class DropoutAdd(Mapper):
    limits, ignores = Dropout.limits, Dropout.ignores

    def opset7(self, g: Builder, x: Value, y: Value, *, p: Number, mode: str, is_test: bool) -> Values:
        return (apply_dropout(g, x, p, mode, is_test) + y,)

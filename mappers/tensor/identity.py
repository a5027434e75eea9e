"""Operators that return their input unchanged."""

from paddlemap import Builder, Mapper, Value, register


@register("assign", "assign_out", "assign_array", "share_data", "memcpy", "memcpy_d2h", "memcpy_h2d", "shadow_feed")
class Assign(Mapper):
    moves_data = True

    def opset7(self, g: Builder, x: Value) -> Value:
        return x


@register("copy_to", "depend", "npu_identity")
class Placement(Assign):
    """These only set a device, an execution order or a storage format."""

    ignores = ("blocking", "dep", "format")


@register("print")
class Print(Mapper):
    """Prints nothing."""

    def opset7(self, g: Builder, in_: Value, **attributes: object) -> Value:
        return in_

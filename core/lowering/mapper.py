"""The mapper base class and its registration."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, ClassVar, NamedTuple, TypeVar

from paddlemap.core.extensions import add_extensions, get_loading_module
from paddlemap.core.onnx_ir.graph import Complex, Value
from paddlemap.core.paddle_ir.program import Op, Program

type Result = Value | Complex | Sequence[Value] | Sequence[Complex] | None
type Values = Sequence[Result]


class Mapper:
    """Converts one Paddle operator, which is `self.op`.

    Define methods `opsetN(self, g, inputs..., *, attributes...)`. The newest one at or below the export's opset runs,
    and returns the operator's results in Paddle's order. Class attributes: `ignores` names inputs and attributes that
    cannot affect the results; `moves_data` converts complex tensors part by part; `limits` is shown by `paddlemap ops`.
    """

    ignores: ClassVar[tuple[str, ...]] = ()  # inputs and attributes that cannot change the results
    moves_data: ClassVar[bool] = False  # a pure data movement, so each part of a complex tensor is converted separately
    limits: ClassVar[str] = ""  # the unsupported cases, for `paddlemap ops`
    methods: ClassVar[dict[int, Callable[..., Any]]] = {}

    def __init_subclass__(cls) -> None:
        declared_methods = {
            int(name[5:]): method for name, method in vars(cls).items() if name[:5] == "opset" and name[5:].isdigit()
        }
        cls.methods = dict(sorted({**cls.methods, **declared_methods}.items()))

    def __init__(self, op: Op, program: Program) -> None:
        self.op, self.program = op, program

    @classmethod
    def get_min_opset(cls, name: str) -> int:
        """Return the lowest opset for the operator `name`. Some arguments and dtypes need a higher one."""
        return min(cls.methods)


class Registration(NamedTuple):
    name: str
    mapper: type[Mapper]
    replace: bool
    origin: str  # file:line


M = TypeVar("M", bound=type[Mapper])


def register(*names: str, replace: bool = False) -> Callable[[M], M]:
    """Register the class as the mapper of the operators `names`. `replace` overrides a built-in mapper."""
    if not names or not all(isinstance(name, str) for name in names):
        raise TypeError('register takes operator names, as in @register("swish")')
    return lambda mapper: register_mapper(names, mapper, replace)


def register_mapper[M: type[Mapper]](names: Sequence[str], mapper: M, replace: bool) -> M:
    """Register the mapper on the module that is being loaded."""
    if not (isinstance(mapper, type) and issubclass(mapper, Mapper) and mapper.methods):
        raise TypeError(f"{mapper!r} must be a subclass of Mapper with a method such as opset7")
    namespace, origin = get_loading_module()
    add_extensions(namespace, (Registration(name, mapper, replace, origin) for name in names))
    return mapper

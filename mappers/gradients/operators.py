"""`X_grad` differentiates what the mapper of `X` emits, and `X_double_grad` differentiates `X_grad` in turn."""

from collections.abc import Callable, Mapping
from typing import Any

from paddlemap import Builder, Mapper, Node, Unsupported, Value, Values, mappers, register
from paddlemap.core.lowering.binding import get_binder
from paddlemap.core.paddle_ir.program import Op, Var
from paddlemap.core.paddle_ir.signatures import Signature, get_signature
from paddlemap.mappers.common.operands import align_operands
from paddlemap.mappers.gradients.backpropagation import backpropagate
from paddlemap.mappers.gradients.derivatives import RULES, reduce_to_shape

type Arguments = Mapping[str, Any]  # a Value or a list of them, by port

# These do not get `x`. They are linear or piecewise constant in it, and their result has its shape.
_SHAPE_PRESERVING_OPS = (
    "ceil flip floor index_add round scale scatter scatter_nd_add set_value_with_tensor sign tril triu".split()
)
# These get their result and not `x`: the ONNX operator, and its attribute for each of Paddle's.
_OUTPUT_OPS: dict[str, tuple[str, dict[str, str]]] = {
    **{name: (name.title(), {}) for name in ("exp", "reciprocal", "relu", "sigmoid", "sqrt", "tanh")},
    "hardsigmoid": ("HardSigmoid", {"slope": "alpha"}),
    "log_softmax": ("LogSoftmax", {"axis": "axis"}),
    "selu": ("Selu", {"scale": "gamma", "alpha": "alpha"}),
    "softmax": ("Softmax", {"axis": "axis"}),
}
_RESHAPING_OPS = ("flatten", "reshape", "squeeze", "unsqueeze")
_OTHER_OPS = (
    "clip divide expm1 max maximum min minimum pad relu6 rsqrt split split_with_num transpose unbind unstack".split()
)
_TRACED_OPS = """
    abs acos acosh add addmm amax amin asin asinh atan atan2 atanh bmm cast celu concat cos cosh cross cumsum
    diagonal dot elementwise_pow elu erf expand expand_as frobenius_norm gather gather_nd gelu hardswish hardtanh
    index_elementwise_get index_sample index_select layer_norm leaky_relu linear_v2 log log10 log1p log2 logsigmoid
    logsumexp matmul mean mean_all mish multiply mv p_norm pad3d pow prelu prod put_along_axis repeat_interleave
    roll silu sin sinh slice softplus softsign square squared_l2_norm stack stanh strided_slice subtract sum swish
    take_along_axis tan tanh_shrink tile trace where
""".split()
# The double gradient of a linear operator is that operator, applied to the gradients of its inputs' gradients.
_LINEAR_OPS = """
    add concat expand gather gather_nd index_add index_elementwise_get index_select mean pad pad3d repeat_interleave
    reshape slice squeeze stack subtract sum take_along_axis tile transpose unsqueeze where
""".split()
_NONLINEAR_OPS = """
    abs acos bmm celu clip cos divide elu exp leaky_relu linear_v2 log matmul multiply pow relu rsqrt sigmoid silu sin
    softplus sqrt square tanh
""".split()


class _Gradient(Mapper):
    suffix = "_grad"
    limits = "first and second derivatives"

    @property
    def forward_name(self) -> str:
        return self.op.name.removesuffix(self.suffix)

    def _get_signature(self, suffix: str) -> Signature:
        signature = get_signature(self.forward_name + suffix)
        assert signature is not None
        return signature

    def _get_attribute(self, name: str) -> Any:
        return {**self._get_signature("").defaults, **self.op.defaults, **self.op.attrs}[name]

    def _get_argument(self, arguments: Arguments, name: str) -> Any:
        return arguments[name] if name in arguments else self._get_attribute(name)

    @property
    def _is_legacy(self) -> bool:
        """Paddle 2.6 and 3.3 differ at the points where an operator has no derivative."""
        return self.program.format == "legacy"

    def _list_variable_names(self) -> list[str]:
        """Return the forward operator's ports that have a gradient."""
        return [name.removesuffix("_grad") for name in self._get_signature("_grad").results]

    def _apply_forward(self, g: Builder, arguments: Arguments) -> list[Value]:
        mapper_class = mappers.create_registry()[self.forward_name].mapper
        attrs = dict(self.op.attrs)
        if attrs.pop("reduce_all", False) and "axis" not in arguments:
            attrs["axis"] = []
        if self.forward_name == "scale":
            attrs["bias"] = 0.0
        ports: dict[str, Any] = {name: Var(name, None, None) for name in arguments}
        op = Op(self.forward_name, ports, attrs, [result := Var("out", None, None)])
        op.defaults, result.used = {**self._get_signature("").defaults, **self.op.defaults}, True
        method = mapper_class.methods[max(opset for opset in mapper_class.methods if opset <= g.opset)]
        (binder := get_binder(method)).check_arguments(op, mapper_class.ignores)
        positional, keywords = binder.bind_arguments(g, op, arguments)
        results = method(mapper_class(op, self.program), g, *positional, **keywords)
        return [results] if isinstance(results, Value) else [results[0]]

    def _compute_gradients(self, g: Builder, arguments: Arguments, names: list[str]) -> dict[str, Any]:
        """Return the gradients of the ports `names`. `arguments` has `out_grad`, and for some operators `out`."""
        name, arguments = self.forward_name, dict(arguments)
        gradient, out = arguments.pop("out_grad"), arguments.pop("out", None)
        if name in _OTHER_OPS or name in _OUTPUT_OPS or name in _RESHAPING_OPS:
            return {port: self._compute_directly(g, arguments, out, gradient, port) for port in names}
        if name in _SHAPE_PRESERVING_OPS:
            arguments.setdefault("x", gradient)
        elif name == "cast":
            return {"x": g.cast(gradient, arguments["x"].dtype)}
        return _differentiate_ports(g, self._apply_forward, arguments, names, [gradient])

    def _compute_directly(self, g: Builder, arguments: Arguments, out: Value, gradient: Any, port: str) -> Value:
        """The operators whose gradient gets too little to run their mapper, or differs from ONNX's at a tie."""
        name, x = self.forward_name, arguments.get(port, out)
        if name in _OUTPUT_OPS:
            op, attribute_names = _OUTPUT_OPS[name]
            node = Node(op, [None], {new: self._get_attribute(old) for old, new in attribute_names.items()})
            node.outputs = [out]
            return RULES[op](g, node, [gradient], 0)  # type: ignore[return-value]
        if name in _RESHAPING_OPS:
            return g.reshape(gradient, g.sizes(x))
        match name:
            case "divide":
                dividend, divisor = align_operands(
                    g, arguments.get("x", out), arguments["y"], self.op.attrs.get("axis", -1)
                )
                if port == "x":
                    return g.reshape(reduce_to_shape(g, gradient / divisor, dividend), g.sizes(x))
                return g.reshape(reduce_to_shape(g, -(gradient * out / divisor), divisor), g.sizes(x))
            case "clip":
                low, high = (g.cast(self._get_argument(arguments, bound), x.dtype) for bound in ("min", "max"))
                low, high = g.as_scalar(low), g.as_scalar(high)
                return g.Where((x > low) & (x < high) if self._is_legacy else (x >= low) & (x <= high), gradient, 0.0)
            case "pad":
                paddings = self._get_attribute("paddings")
                return g.Pad(gradient, [-size for size in (*paddings[::2], *paddings[1::2])])
            case "expm1":
                return gradient * (out + 1)  # type: ignore[no-any-return]
            case "relu6":
                return g.Where((out > 0) & (out < self.op.attrs.get("threshold", 6)), gradient, 0.0)
            case "rsqrt":
                return gradient * (out * out * out * -0.5)  # type: ignore[no-any-return]
            case "transpose":
                perm = [axis % gradient.rank for axis in self._get_attribute("perm")]
                return g.transpose(gradient, map(perm.index, range(len(perm))))
            case "maximum" | "minimum":
                return reduce_to_shape(g, gradient * self._compute_extremum_share(g, arguments, port), x)
            case "max" | "min":
                return self._compute_reduced_extremum(g, arguments, gradient)
            case "unbind" | "unstack":
                return g.stack(gradient, self._get_attribute("axis"))
        if (axis := arguments["axis"].scalar if "axis" in arguments else self._get_attribute("axis")) is None:
            raise Unsupported("axis must be known at export")
        return g.concat(gradient, axis)

    def _compute_extremum_share(self, g: Builder, arguments: Arguments, port: str) -> Value:
        """At a tie, each operand gets half. In Paddle 2, `y` gets all."""
        x, y = arguments["x"], arguments["y"]
        if self.op.attrs.get("axis", -1) != -1:
            raise Unsupported("the derivative needs axis=-1")
        share = g.cast(x > y if self.forward_name == "maximum" else x < y, x.dtype)
        if not self._is_legacy:
            share = share + g.cast(g.Equal(x, y), x.dtype) * 0.5
        return share if port == "x" else 1 - share

    def _compute_reduced_extremum(self, g: Builder, arguments: Arguments, gradient: Value) -> Value:
        """Equal elements share the gradient. In Paddle 2, each gets all of it."""
        (shares,) = _differentiate_ports(g, self._apply_forward, arguments, ["x"], [gradient]).values()
        if not self._is_legacy:
            return shares  # type: ignore[no-any-return]
        (counts,) = _differentiate_ports(g, self._apply_forward, arguments, ["x"], [g.full_like(gradient, 1)]).values()
        return g.Where(counts > 0, shares / g.Where(counts > 0, counts, 1.0), 0.0)


def _differentiate_ports(
    g: Builder,
    function: Callable[[Builder, Arguments], list[Value]],
    arguments: Arguments,
    names: list[str],
    output_gradients: list[Value | None],
) -> dict[str, Any]:
    """Backpropagate to the ports `names`, each of which holds a tensor or a list of them."""
    slots = [(name, index) for name, port in arguments.items() for index in range(len(_as_list(port)))]

    def group_by_port(values: Mapping[int, Value]) -> dict[str, Any]:
        ports: dict[str, list[Value]] = {}
        for index, value in values.items():
            ports.setdefault(slots[index][0], []).append(value)
        return {name: values if isinstance(arguments[name], list) else values[0] for name, values in ports.items()}

    gradients = backpropagate(
        g,
        lambda tracer, values: function(tracer, group_by_port(dict(enumerate(values)))),
        [_as_list(arguments[name])[index] for name, index in slots],
        [index for index, (name, _) in enumerate(slots) if name in names],
        output_gradients,
    )
    return group_by_port(gradients)


def _as_list(port: Any) -> list[Value]:
    return port if isinstance(port, list) else [port]


@register(
    *(f"{name}_grad" for name in (*_SHAPE_PRESERVING_OPS, *_OUTPUT_OPS, *_RESHAPING_OPS, *_OTHER_OPS, *_TRACED_OPS))
)
class FirstGradient(_Gradient):
    def opset13(self, g: Builder, *inputs: Any, **attributes: Any) -> Values:
        names = self._list_variable_names()
        used_names = [name for index, name in enumerate(names) if self.op.is_used(index)]
        gradients = self._compute_gradients(g, dict(zip(self.op.inputs, inputs)), used_names)
        results = [gradients.get(name) for name in names]
        return results[0] if isinstance(results[0], list) and len(results) == 1 else results


@register(*(f"{name}_double_grad" for name in (*_LINEAR_OPS, *_NONLINEAR_OPS)))
class SecondGradient(_Gradient):
    """`grad_X_grad` is the gradient of the first gradient's result `X_grad`, and `grad_out` was its `out_grad`."""

    suffix = "_double_grad"

    def opset13(self, g: Builder, *inputs: Any, **attributes: Any) -> Values:
        arguments, names = dict(zip(self.op.inputs, inputs)), self._list_variable_names()
        keys = {name: key for name in names for key in (f"grad_{name}_grad", f"{name}_grad_grad") if key in arguments}
        tangents = {name: arguments.pop(key) for name, key in keys.items()}
        gradient, first_result = arguments.pop("grad_out", None), arguments.pop("grad_x", None)
        if not tangents:
            raise Unsupported("it has no gradient to propagate")
        if self.forward_name in _LINEAR_OPS:
            return [self._apply_to_tangents(g, arguments, tangents, gradient)]
        if gradient is None:
            gradient = self._recover_gradient(g, arguments, first_result, next(iter(tangents.values())))
        # These ports are absent if only their shape matters.
        arguments = {**({} if "out" in arguments and len(names) == 1 else tangents), **arguments, "out_grad": gradient}
        results = self._get_signature(self.suffix).results
        ports = ["out_grad" if name == "grad_out_grad" else name.removesuffix("_grad") for name in results]
        gradients = _differentiate_ports(
            g,
            lambda tracer, values: [*self._compute_gradients(tracer, values, [*tangents]).values()],
            arguments,
            [port for index, port in enumerate(ports) if self.op.is_used(index)],
            [*tangents.values()],
        )
        return [gradients.get(port) for port in ports]

    def _apply_to_tangents(
        self, g: Builder, arguments: Arguments, tangents: Arguments, gradient: Value | None
    ) -> Value:
        if self.forward_name == "reshape" and gradient is not None:
            return g.reshape(tangents["x"], g.sizes(gradient))
        zero = g.const(0, _as_list(next(iter(tangents.values())))[0].dtype)
        zeros = {
            name: g.full_like(arguments[name], 0) if name in arguments else zero for name in self._list_variable_names()
        }
        (result,) = self._apply_forward(g, {**arguments, **zeros, **tangents})
        return result if gradient is None else g.expand(result, g.sizes(gradient))

    def _recover_gradient(self, g: Builder, arguments: Arguments, first_result: Value | None, tangent: Value) -> Value:
        """Return `grad_out`. Without the first gradient's result, nothing depends on its values."""
        if first_result is None:
            return tangent
        ones = g.full_like(arguments["out"], 1)
        return first_result / self._compute_gradients(g, {**arguments, "x": ones, "out_grad": ones}, ["x"])["x"]  # type: ignore[no-any-return]

"""Special functions that ONNX lacks, by series that reach the accuracy of float32."""

import math
from collections.abc import Sequence

from paddlemap import Builder, Mapper, Unsupported, Value, register
from paddlemap.core.tensors.dtypes import FLOAT64
from paddlemap.mappers.common.operands import cast_to_float, upcast_to_float32

_BERNOULLI = {2: 1 / 6, 4: -1 / 30, 6: 1 / 42, 8: -1 / 30, 10: 5 / 66}
_SHIFT = 8  # the asymptotic series are evaluated at x + _SHIFT, and a recurrence gives the value at x


def _evaluate_polynomial(x: Value, coefficients: Sequence[float]) -> Value:
    """The constant term comes first."""
    result = x * coefficients[-1]
    for coefficient in reversed(coefficients[1:-1]):
        result = (result + coefficient) * x
    return result + coefficients[0]


def _reflect_argument(g: Builder, x: Value) -> tuple[Value, Value, Value]:
    """Return the mask x < 1/2, max(x, 1 - x), and pi * x reduced to [-pi / 2, pi / 2]."""
    upcast_input = g.cast(x, FLOAT64)
    return upcast_input < 0.5, g.Max(upcast_input, 1 - upcast_input), (upcast_input - g.Round(upcast_input)) * math.pi


@register("lgamma", "gammaln")
class LogGamma(Mapper):
    """Stirling's series, in float64 because its terms cancel near 1 and 2."""

    def opset9(self, g: Builder, x: Value) -> Value:
        x = cast_to_float(g, x)
        is_reflected, z, angle = _reflect_argument(g, x)
        shifted_z = z + _SHIFT
        series = (
            _evaluate_polynomial(1 / (shifted_z * shifted_z), [b / (k * (k - 1)) for k, b in _BERNOULLI.items()])
            / shifted_z
        )
        direct_result = (shifted_z - 0.5) * g.Log(shifted_z) - shifted_z + math.log(2 * math.pi) / 2 + series
        for step in range(_SHIFT):
            direct_result -= g.Log(z + step)
        result = g.Where(is_reflected, math.log(math.pi) - g.Log(g.Abs(g.Sin(angle))) - direct_result, direct_result)
        return g.Where(g.IsInf(x), math.inf, g.cast(result, x.dtype))


def _differentiate_cotangent(order: int) -> list[float]:
    """As a polynomial in the cotangent c, whose own derivative is -(1 + c**2)."""
    terms = [0.0, 1.0]
    for _ in range(order):
        derivative = [power * term for power, term in enumerate(terms)][1:]
        terms = [-a - b for a, b in zip([*derivative, 0, 0], [0, 0, *derivative])]
    return terms


@register("digamma", "polygamma")
class Polygamma(Mapper):
    """The derivatives of the series for lgamma."""

    limits = "orders up to 20"

    def opset9(self, g: Builder, x: Value, *, n: int = 0) -> Value:
        if not 0 <= n <= 20:
            raise Unsupported(f"the order {n} is not between 0 and 20")
        x = cast_to_float(g, x)
        is_reflected, z, angle = _reflect_argument(g, x)
        shifted_z, shift = z + (_SHIFT + n), _SHIFT + n
        terms = [b * math.factorial(k + n - 1) / math.factorial(k) for k, b in _BERNOULLI.items()]
        tail = _evaluate_polynomial(1 / (shifted_z * shifted_z), [0, *terms]) + math.factorial(n) / 2 / shifted_z
        direct_result = (tail + float(math.factorial(n - 1))) / shifted_z**n if n else tail - g.Log(shifted_z)
        for step in range(shift):
            direct_result += float(math.factorial(n)) / (z + step) ** (n + 1)
        cotangent = g.Sin(math.pi / 2 - angle) / g.Sin(angle)
        reflected_result = -direct_result - _evaluate_polynomial(cotangent, _differentiate_cotangent(n)) * math.pi ** (
            n + 1
        )
        if not n:
            reflected_result = g.Where(g.Equal(angle, 0) & (x < 0), math.nan, reflected_result)
        return g.cast(g.Where(is_reflected, reflected_result, direct_result if n % 2 else -direct_result), x.dtype)


@register("erfinv")
class InverseErf(Mapper):
    """The single-precision polynomials of Giles, "Approximating the erfinv function" (2011)."""

    limits = "not float64"

    def opset9(self, g: Builder, x: Value) -> Value:
        if x.dtype == FLOAT64:
            raise Unsupported("ONNX has no erfinv, and its approximation here is for float32; cast the input")
        upcast_input = upcast_to_float32(g, x)
        w = -g.Log((1 - upcast_input) * (1 + upcast_input))
        center = _evaluate_polynomial(w - 2.5, _ERFINV_CENTER)
        tails = g.Where(w < math.inf, _evaluate_polynomial(g.Sqrt(w) - 3, _ERFINV_TAILS), w)
        return g.cast(g.Where(w < 5, center, tails) * upcast_input, cast_to_float(g, x).dtype)


_ERFINV_CENTER = (
    1.50140941, 0.246640727, -4.17768164e-3, -1.25372503e-3, 2.1858087e-4, -4.39150654e-6, -3.5233877e-6,
    3.43273939e-7, 2.81022636e-8,
)  # fmt: skip
_ERFINV_TAILS = (
    2.83297682, 1.00167406, 9.43887047e-3, -7.6224613e-3, 5.73950773e-3, -3.67342844e-3, 1.34934322e-3,
    1.00950558e-4, -2.00214257e-4,
)  # fmt: skip


@register("i0", "i0e", "i1", "i1e")
class Bessel(Mapper):
    """The power series up to a limit, and the asymptotic one beyond. Names that end in e are scaled by exp(-|x|)."""

    def opset9(self, g: Builder, x: Value) -> Value:
        order, upcast_input = int(self.op.name[1]), upcast_to_float32(g, x)
        magnitude = g.Abs(upcast_input)
        limit, terms = (20, 24) if x.dtype == FLOAT64 else (10, 12)
        powers = [(limit // 2) ** (2 * k) / (math.factorial(k) * math.factorial(k + order)) for k in range(2 * limit)]
        power_series = _evaluate_polynomial(magnitude * magnitude / limit**2, powers)
        inverses = [math.prod(((2 * j + 1) ** 2 - 4 * order) / (8 * j + 8) for j in range(k)) for k in range(terms)]
        asymptotic_series = _evaluate_polynomial(1 / magnitude, inverses) / g.Sqrt(magnitude) / math.sqrt(2 * math.pi)
        if order:
            power_series, asymptotic_series = power_series * upcast_input / 2, asymptotic_series * g.Sign(upcast_input)
        power_series, asymptotic_series = (
            (power_series * g.Exp(-magnitude), asymptotic_series)
            if self.op.name.endswith("e")
            else (power_series, asymptotic_series * g.Exp(magnitude))
        )
        return g.cast(g.Where(magnitude < limit, power_series, asymptotic_series), cast_to_float(g, x).dtype)

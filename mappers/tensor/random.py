"""Random numbers: from Paddle's distributions, but drawn by the runtime's generator."""

from paddlemap import Builder, DType, Int, Mapper, Number, Unsupported, Value, register
from paddlemap.core.tensors.dtypes import FLOAT32, FLOAT64, INT64
from paddlemap.mappers.common.operands import create_axis_indices, resolve_axis, upcast_to_float32
from paddlemap.mappers.tensor.constants import build_batch_shape


def _check_opset(g: Builder) -> None:
    if g.opset > 21:
        raise Unsupported("ONNX Runtime has no random operators past opset 21; export with --opset 21 or lower")


def _emit_random(
    g: Builder, op: str, shape: Value, dtype: DType = FLOAT32, seed: int = 0, **parameters: float
) -> Value:
    """In Paddle, a `seed` of 0 means unseeded."""
    _check_opset(g)
    sample_dtype = FLOAT64 if dtype == FLOAT64 else FLOAT32
    attrs = {"seed": float(seed) if seed else None, **{name: float(number) for name, number in parameters.items()}}
    if shape.ints:
        return g.cast(g.emit(op, [], {"shape": shape.ints, "dtype": sample_dtype, **attrs})[0], dtype)
    return g.cast(g.emit(f"{op}Like", [g.full(shape, 0, sample_dtype)], attrs)[0], dtype)


def _sample_uniform_like(g: Builder, x: Value) -> Value:
    return _emit_random(g, "RandomUniform", g.Shape(x), upcast_to_float32(g, x).dtype)


def _sample_gumbel_like(g: Builder, x: Value) -> Value:
    return -g.Log(-g.Log(g.Clip(_sample_uniform_like(g, x), 1e-20, 1 - 2**-24)))


def _sample_uniform(g: Builder, shape: Value, low: Number, high: Number, dtype: DType, seed: int) -> Value:
    if isinstance(low, Value) or isinstance(high, Value):
        low, high = g.cast(low, dtype), g.cast(high, dtype)
        return _emit_random(g, "RandomUniform", shape, dtype, seed) * (high - low) + low
    return _emit_random(g, "RandomUniform", shape, dtype, seed, low=low, high=high)


class Random(Mapper):
    limits = "up to opset 21; a seed does not give Paddle's numbers"


@register("uniform")
class Uniform(Random):
    def opset7(self, g: Builder, shape: Value, min: Number, max: Number, *, dtype: DType, seed: int = 0) -> Value:
        return _sample_uniform(g, shape, min, max, dtype, seed)


@register("uniform_inplace")
class UniformLike(Random):
    def opset7(self, g: Builder, x: Value, *, min: float, max: float, seed: int) -> Value:
        return _sample_uniform(g, g.Shape(x), min, max, x.dtype, seed)


@register("uniform_random_batch_size_like")
class UniformBatchSizeLike(Random):
    def opset7(
        self,
        g: Builder,
        input: Value,
        *,
        shape: list[Int],
        input_dim_idx: int,
        output_dim_idx: int,
        min: float,
        max: float,
        seed: int,
        dtype: DType,
    ) -> Value:
        return _sample_uniform(
            g, build_batch_shape(g, input, shape, input_dim_idx, output_dim_idx), min, max, dtype, seed
        )


@register("gaussian")
class Gaussian(Random):
    def opset7(self, g: Builder, shape: Value, *, mean: float, std: float, seed: int, dtype: DType) -> Value:
        return _emit_random(g, "RandomNormal", shape, dtype, seed, mean=mean, scale=std)


@register("gaussian_inplace")
class GaussianLike(Random):
    def opset7(self, g: Builder, x: Value, *, mean: float, std: float, seed: int) -> Value:
        return _emit_random(g, "RandomNormal", g.Shape(x), x.dtype, seed, mean=mean, scale=std)


def _sample_integers(g: Builder, shape: Value, low: int, high: int, seed: int = 0) -> Value:
    if not 0 < high - low <= 2**53:
        raise Unsupported(f"the range from {low} to {high} is empty, or wider than 2**53")
    # float32 has too few values to spread evenly over a wide range.
    uniform_samples = _emit_random(g, "RandomUniform", shape, FLOAT32 if high - low <= 2**12 else FLOAT64, seed)
    return g.cast(g.Min(uniform_samples * float(high - low), float(high - low - 1)), INT64) + low


@register("randint")
class RandomInteger(Random):
    def opset7(self, g: Builder, shape: Value, *, low: int, high: int, dtype: DType, seed: int = 0) -> Value:
        return g.cast(_sample_integers(g, shape, low, high, seed), dtype)


@register("random")
class RandomIntegerLike(Random):
    def opset7(self, g: Builder, x: Value, *, from_: int, to: int) -> Value:
        return g.cast(_sample_integers(g, g.Shape(x), from_, to), x.dtype)


@register("randperm")
class RandomPermutation(Random):
    def opset7(self, g: Builder, *, n: int, dtype: DType, seed: int = 0) -> Value:
        return g.cast(g.as_index(g.TopK(_emit_random(g, "RandomUniform", g.vector(n), seed=seed), n, axis=0)[1]), dtype)


@register("bernoulli")
class Bernoulli(Random):
    def opset7(self, g: Builder, x: Value) -> Value:
        return g.cast(_sample_uniform_like(g, x) < upcast_to_float32(g, x), x.dtype)


@register("exponential")
class Exponential(Random):
    def opset7(self, g: Builder, x: Value, *, lam: float) -> Value:
        return g.cast(g.Log(g.Max(1 - _sample_uniform_like(g, x), 1e-30)) / -lam, x.dtype)


def _sample_categorical(g: Builder, weights: Value, count: int, seed: int = 0) -> Value:
    _check_opset(g)
    logits = g.Log(g.cast(weights if weights.rank == 2 else weights[None], FLOAT32))
    samples = g.Multinomial(logits, sample_size=count, dtype=INT64, seed=float(seed) if seed else None)
    return samples if weights.rank == 2 else g.squeeze(samples, [0])


@register("multinomial")
class Multinomial(Random):
    def opset7(self, g: Builder, x: Value, num_samples: Int, *, replacement: bool) -> Value:
        if not replacement:  # the largest log-weights under Gumbel noise are a sample without replacement
            return g.as_index(
                g.TopK(g.Log(upcast_to_float32(g, x)) + _sample_gumbel_like(g, x), num_samples, axis=-1)[1]
            )
        if isinstance(num_samples, int):
            return g.as_index(_sample_categorical(g, x, num_samples))
        repeated_logits = g.expand(g.Log(upcast_to_float32(g, x))[..., None, :], [num_samples, 1])
        return g.as_index(g.ArgMax(repeated_logits + _sample_gumbel_like(g, repeated_logits), axis=-1, keepdims=False))


@register("sampling_id")
class SamplingId(Random):
    def opset7(self, g: Builder, x: Value, *, seed: int) -> Value:
        return g.as_index(g.flatten(_sample_categorical(g, x, 1, seed)))


@register("gumbel_softmax")
class GumbelSoftmax(Random):
    def opset7(self, g: Builder, x: Value, *, temperature: float, hard: bool, axis: int) -> Value:
        logits, axis = resolve_axis(g, upcast_to_float32(g, x), axis)
        scores = (logits + _sample_gumbel_like(g, logits)) / temperature
        out = (
            g.Equal(create_axis_indices(g, logits, axis), g.ArgMax(scores, axis=axis))
            if hard
            else g.Softmax(scores, axis=axis)
        )
        return g.reshape(g.cast(out, x.dtype), g.sizes(x))

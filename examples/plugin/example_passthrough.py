"""The same two operators, passed through as custom nodes for a runtime that has kernels for them."""

from paddlemap import DynamicInput, auto_map

auto_map(
    "scaled_tanh",
    "ScaledTanh",
    domain="com.example",
    inputs=["x"],
    outputs=["y"],
    dtypes=["float32"],
    implementation="AI_CPU",
)
auto_map(
    "weighted_sum",
    "WeightedSum",
    domain="com.example",
    dynamic=[DynamicInput("x", count="N")],
    outputs=["y"],
    dtypes=["float32"],
    implementation="AI_CPU",
)

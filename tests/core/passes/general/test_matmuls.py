import pytest

from paddlemap.core.passes.general import gather_pushdown, hoisting, matmuls
from paddlemap.core.targets.onnxruntime import attention
from tests.rewrites import apply_and_verify, random_floats

TOKENS = (2, 5, 8)


def apply_linear(g, x, width, seed=0):
    return g.MatMul(x, random_floats(x.known_size(-1), width, seed=seed)) + random_floats(width, seed=seed)


@pytest.mark.parametrize(("hidden_width", "op_counts"), [(9, {"MatMul": 1, "Add": 1}), (2, None)])
def test_consecutive_matmuls_merge_unless_bottleneck(hidden_width, op_counts):
    assert (
        apply_and_verify(
            matmuls.merge_consecutive_matmuls, lambda g, x: apply_linear(g, apply_linear(g, x, hidden_width), 7), TOKENS
        )
        == op_counts
    )


def test_query_key_value_matmuls_merge():
    def build(g, x):
        return [
            apply_linear(g, x, 8),
            g.Relu(g.MatMul(x, random_floats(8, 8, seed=1))),
            apply_linear(g, x, 8, seed=2) + x,
        ]

    assert apply_and_verify(matmuls.merge_sibling_matmuls, build, TOKENS) == {
        "MatMul": 1,
        "Add": 2,
        "Split": 1,
        "Relu": 1,
    }


@pytest.mark.parametrize("mask", [None, (2, 1, 1, 3), (5, 3), (2, 2, 5, 3)])
def test_attention_is_fused(mask):
    def build(g, q, k, v):
        scores = g.MatMul(q * 0.5, k) / 3
        return g.MatMul(g.Softmax(scores if mask is None else scores + random_floats(*mask), axis=-1), v)

    op_counts = apply_and_verify(attention.fuse_attention, build, (2, 2, 5, 4), (2, 2, 4, 3), (2, 2, 3, 6), unknown=())
    assert op_counts["MultiHeadAttention"] == 1


def test_a_residual_before_a_norm_is_a_sum():
    op_counts = apply_and_verify(
        attention.prevent_skip_layer_norm_fusion,
        lambda g, x: g.LayerNormalization(x + g.Relu(x), random_floats(8)),
        TOKENS,
    )
    assert op_counts == {"Relu": 1, "Sum": 1, "LayerNormalization": 1}


def test_attention_with_shared_keys_stays():
    def build(g, q, k, v):
        return g.MatMul(g.Softmax(g.MatMul(q, k), axis=-1), v)

    assert apply_and_verify(attention.fuse_attention, build, (2, 2, 5, 4), (2, 1, 4, 3), (2, 1, 3, 6)) is None


def test_loop_invariants_are_hoisted():
    def build(g, x):
        return g.Loop(lambda i, state: [None, g.Tanh(state + apply_linear(g, x, 8))], [x], count=3)

    def apply(graph):
        hoisting.hoist_invariants(graph)
        assert [node.op for node in graph.nodes] == ["MatMul", "Add", "Loop"]

    assert apply_and_verify(apply, build, TOKENS)


def build_last_layer(g, x):
    hidden = g.LayerNormalization(g.Tanh(x) + random_floats(5, 8), random_floats(8))
    return hidden, g.LayerNormalization(
        hidden + apply_linear(g, g.Gelu(apply_linear(g, hidden, 16)), 8), random_floats(8)
    )


@pytest.mark.parametrize("token", [0, -1])
def test_gather_pushdown_computes_one_token(token):
    def apply(graph):
        gather_pushdown.push_down_gather(graph)
        assert {node.output.dims[1] for node in graph.nodes[:-1]} == {1}

    assert apply_and_verify(apply, lambda g, x: build_last_layer(g, x)[1][:, token], TOKENS)


def test_gather_pushdown_skips_self_matmul():
    assert apply_and_verify(gather_pushdown.push_down_gather, lambda g, x: g.Relu(g.MatMul(x, x))[1], (3, 3)) is None


def test_gather_pushdown_stops_at_shared_value():
    def build(g, x):
        hidden, result = build_last_layer(g, x)
        return hidden, result[:, 2]

    assert apply_and_verify(gather_pushdown.push_down_gather, build, TOKENS)["LayerNormalization"] == 2
    assert (
        apply_and_verify(gather_pushdown.push_down_gather, lambda g, x: build_last_layer(g, x)[1][..., 2], TOKENS)
        is None
    )
    assert (
        apply_and_verify(
            gather_pushdown.push_down_gather, lambda g, x: g.Softmax(apply_linear(g, x, 4), axis=1)[:, 2], TOKENS
        )
        is None
    )

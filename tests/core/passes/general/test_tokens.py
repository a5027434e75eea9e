import pytest

from paddlemap.core.passes.general import tokens
from paddlemap.core.passes.infrastructure.rewriter import apply_rules
from tests.rewrites import add_conv, apply_and_verify


@pytest.mark.parametrize(
    ("rows", "image", "ranks"),
    [
        ([0, 0, -1], [0, 4, -1, 5], [4, 4]),
        ([0, 0, -1], [0, 0, 0, 1], [4, 3]),  # this 0 stands for the number of tokens
        ([0, 2, -1], [0, 4, -1, 5], [3, 3]),  # these rows are not channels
    ],
)
def test_the_image_is_transposed_and_not_its_rows(rows, image, ranks):
    def build(g, x):
        mixed = g.Softmax(g.swap_axes(g.Reshape(x, rows), 1, 2), axis=-1)
        return add_conv(g, g.Reshape(g.swap_axes(mixed, 1, 2), image), 3)

    def apply(graph):
        apply_rules(graph, tokens.transpose_before_flattening, tokens.transpose_after_unflattening)
        assert [node.output.rank for node in graph.nodes if node.op == "Transpose"] == ranks

    apply_and_verify(apply, build, (2, 4, 3, 5), unknown=(0, 2))

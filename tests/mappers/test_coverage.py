"""Every operator that Paddle has is mapped, or has a reason why not."""

from paddlemap import mappers
from paddlemap.core.paddle_ir import signatures
from paddlemap.core.readers.paddle.legacy_upgrades import get_current_name

# The readers turn these into inputs, outputs, control flow or other operators.
HANDLED_BY_READERS = {
    "data",
    "feed",
    "fetch",
    "conditional_block",
    "conditional_block_infer",
    "pylayer",
    "recurrent",
    "while",
}
HANDLED_BY_READERS |= {"tril_triu"}


def test_each_operator_has_a_mapper_or_a_reason():
    registry = mappers.create_registry()
    paddle_ops = {name.removesuffix("_") for name in signatures.CURRENT_OPS.rows | signatures.NEWER_OPS.rows} | {
        *map(get_current_name, signatures.LEGACY_OPS.rows)
    }
    assert paddle_ops - HANDLED_BY_READERS - {*registry, *registry.unmapped} == set()
    assert {*registry} & {*registry.unmapped} == set()

"""A target for an accelerator that has no Sigmoid and no TopK, and an optimization for every export."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

from paddlemap import Node, Rewriter, Target, TargetConstraint, Value, register_pass, register_target, rewrite_rule


@rewrite_rule("Sigmoid")
def replace_sigmoid_with_tanh(rewriter: Rewriter, node: Node) -> Value:
    """Sigmoid(x)  =>  Tanh(x / 2) / 2 + 1 / 2"""
    return rewriter.g.Tanh(node.get_input(0) * 0.5) * 0.5 + 0.5


@register_pass
@rewrite_rule("Relu")
def remove_repeated_relu(rewriter: Rewriter, node: Node) -> Value | None:
    """Relu(Relu(x))  =>  Relu(x)"""
    return node.get_input(0) if node.get_input(0).get_producer("Relu") else None


def load_on_acme(path: Path, example_inputs: dict[str, Any]) -> Callable[[dict[str, Any]], list[Any]]:
    """Acme's compiler and simulator, for which ONNX's reference implementation stands in."""
    import onnx
    from onnx.reference import ReferenceEvaluator

    model = onnx.load(path)
    if missing := {node.op_type for node in model.graph.node} & {"Sigmoid", "Softplus", "TopK"}:
        raise RuntimeError(f"no kernel for {', '.join(sorted(missing))}")
    simulator = ReferenceEvaluator(model)
    return lambda inputs: simulator.run(None, inputs)


register_target(
    Target(
        "acme",
        opsets=range(11, 18),
        runtime=load_on_acme,
        legalizations=[replace_sigmoid_with_tanh],
        constraints=[TargetConstraint("rejected", "Sigmoid TopK", "the Acme compiler has no kernel for it")],
    )
)

"""Apply rewrite rules to a graph in one topological traversal."""

from __future__ import annotations

import time
from collections import defaultdict
from collections.abc import Callable, Sequence

from paddlemap.core.builder.builder import get_builder
from paddlemap.core.errors import NeedsOpset
from paddlemap.core.onnx_ir.graph import Graph, Node, Value
from paddlemap.core.passes.infrastructure.base import Pass
from paddlemap.core.passes.infrastructure.rounding import find_rounding_sensitive_values

type RuleFunction = "Callable[[Rewriter, Node], Value | Sequence[Value] | dict[Value, Value] | None]"


class Rule(Pass):
    """A pass that matches single nodes. See `rewrite_rule`."""

    def __init__(
        self, ops: tuple[str, ...], function: RuleFunction, reassociates: bool = False, tunable: bool = False
    ) -> None:
        super().__init__(function)
        self.ops, self.reassociates, self.tunable = ops, reassociates, tunable

    def __call__(self, graph: Graph) -> bool:
        return bool(apply_rules(graph, self))


def rewrite_rule(*ops: str, reassociates: bool = False, tunable: bool = False) -> Callable[[RuleFunction], Rule]:
    """Make a pass of `function(rewriter, node)`, which is called for each node of these operators, in graph order.

    It emits nodes with `rewriter.g` and returns the values that replace the node's outputs, or None to keep the node.
    To replace later values too, it returns a dict from old values to new ones. A rule that `reassociates`
    floating-point arithmetic is skipped where the rounding can decide the result of a discontinuous operator.
    `--tune` times a `tunable` rule layer by layer, and leaves it out where it loses.
    """
    return lambda function: Rule(ops, function, reassociates, tunable)


def apply_rules(
    graph: Graph,
    *rules: Rule,
    seconds_by_rule: dict[Rule, float] | None = None,
    should_apply: Callable[[Rule, Node], bool] | None = None,
) -> set[Rule]:
    """Apply the rules in one traversal, and return those that matched. New nodes are not matched themselves.

    `should_apply` can veto a match.
    """
    rules_by_op: dict[str, list[Rule]] = defaultdict(list)
    for candidate in rules:
        for op in candidate.ops:
            rules_by_op[op].append(candidate)
    if not any(node.op in rules_by_op for node in graph.walk()):
        return set()
    rewriter = Rewriter(graph, should_apply)
    if any(candidate.reassociates for candidate in rules):
        rewriter.rounding_sensitive = find_rounding_sensitive_values(graph)
    rewriter._traverse_graph(graph, rules_by_op)
    if rewriter.applied_rules:
        graph.prune()
    if seconds_by_rule is not None:
        seconds_by_rule.update(rewriter.seconds_by_rule)
    return rewriter.applied_rules


class Rewriter:
    """What a rule works with: the builder `g`, and the consumers of each value."""

    def __init__(self, graph: Graph, should_apply: Callable[[Rule, Node], bool] | None = None) -> None:
        self._should_apply = should_apply
        self.g = get_builder(graph)
        self.applied_rules: set[Rule] = set()
        self.seconds_by_rule: dict[Rule, float] = defaultdict(float)
        self.unvisited_nodes: set[Node] = set()  # the current node and its successors in this graph
        self.is_in_subgraph = False  # whether that graph is a subgraph
        self.rounding_sensitive: set[Value] = set()
        self._main_graph = graph
        self._consumers: dict[Value | None, dict[Node | Graph, None]] = defaultdict(dict)
        self._add_graph(graph)
        self.g.clear_cache()
        for value in graph.inputs:
            self.g.register_dims(value)

    def get_consumers(self, value: Value) -> list[Node | Graph]:
        """Return the nodes that consume `value`, and the graphs whose output it is."""
        return list(self._consumers[value])

    def count_consumers(self, value: Value) -> int:
        """Return the number of consumers of `value`."""
        return len(self._consumers[value])

    def is_single_use(self, value: Value) -> bool:
        """Return True if `value` has exactly one consumer."""
        return len(self._consumers[value]) == 1

    def get_single_use_producer(self, value: Value, *ops: str) -> Node | None:
        """Return the producer of a single-use value, if it is one of `ops`."""
        return value.get_producer(*ops) if len(self._consumers[value]) == 1 else None

    def get_only_consumer(self, value: Value) -> Node | None:
        """Return the only consumer of `value`, if it is a standard node."""
        consumers = self._consumers[value]
        consumer = next(iter(consumers)) if len(consumers) == 1 else None
        return consumer if isinstance(consumer, Node) and not consumer.domain else None

    def _traverse_graph(self, graph: Graph, rules_by_op: dict[str, list[Rule]]) -> None:
        nodes, unvisited_nodes = list[Node](), set(graph.nodes)
        for node in graph.nodes:
            for subgraph in node.subgraphs:
                self._traverse_graph(subgraph, rules_by_op)
            self.unvisited_nodes, self.is_in_subgraph = unvisited_nodes, graph is not self._main_graph
            is_candidate = (
                node.op in rules_by_op and not node.domain and any(self._consumers[value] for value in node.outputs)
            )
            replacement = self._apply_first_match(node, rules_by_op[node.op]) if is_candidate else None
            nodes += [node] if replacement is None else replacement
            unvisited_nodes.remove(node)
        graph.nodes = nodes

    def _apply_first_match(self, node: Node, rules: list[Rule]) -> list[Node] | None:
        for candidate in rules:
            if candidate.reassociates and node.output in self.rounding_sensitive:
                continue
            self.g.layer = node.layer
            start_time = time.perf_counter()
            with self.g.enter_subgraph() as emitted_nodes:
                try:
                    result = candidate.function(self, node)
                except NeedsOpset:
                    continue  # a faster form is never a reason to raise the opset
                except Exception as error:
                    candidate.reraise(error)
                finally:
                    self.seconds_by_rule[candidate] += time.perf_counter() - start_time
            if result is not None and (self._should_apply is None or self._should_apply(candidate, node)):
                self.applied_rules.add(candidate)
                if not isinstance(result, dict):
                    result = dict(zip(node.outputs, [result] if isinstance(result, Value) else result))
                replacement_graph = Graph(self.g, [], emitted_nodes, list(result.values()))
                replacement_graph.prune()
                for new in replacement_graph.nodes:
                    self._add_node(new)
                for old, value in result.items():
                    self.replace_uses(old, value, is_new=value.node in replacement_graph.nodes)
                return replacement_graph.nodes
        return None

    def replace_uses(self, old: Value, new: Value, is_new: bool = True) -> None:
        """Replace every use of `old` with `new`, which must be computed before all of them."""
        if is_new:
            new.name, new.shape = old.name, new.shape if old.shape is None else old.shape
        if old in self.rounding_sensitive:
            self.rounding_sensitive.add(new)
        for consumer in self._consumers.pop(old, ()):
            ports = consumer.inputs if isinstance(consumer, Node) else consumer.outputs
            ports[:] = [new if value is old else value for value in ports]  # type: ignore[misc]
            self._consumers[new][consumer] = None
        worklist = [old.node]
        while worklist:
            node = worklist.pop()
            if node is not None and not any(self._consumers[value] for value in node.outputs):
                for value in node.operands:
                    if self._consumers[value].pop(node, True) is None:
                        worklist.append(value.node)

    def _add_graph(self, graph: Graph) -> None:
        for node in graph.nodes:
            self._add_node(node)
        for value in graph.outputs:
            self._consumers[value][graph] = None

    def _add_node(self, node: Node) -> None:
        for value in node.inputs:
            self._consumers[value][node] = None
        for subgraph in node.subgraphs:
            self._add_graph(subgraph)

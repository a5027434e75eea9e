"""Find the first node of a file at which a runtime fails or diverges."""

from __future__ import annotations

import bisect
import time
from collections.abc import Iterator, Sequence
from pathlib import Path

import onnx
from onnx import ModelProto, NodeProto

from paddlemap.core.errors import PaddlemapError
from paddlemap.core.onnx_format.graph_protos import walk_nodes
from paddlemap.runtime_check.comparison import Reference
from paddlemap.runtime_check.runners import Runner

_TIMEOUT_SECONDS = 120


def find_diverging_node(runner: Runner, path: Path, reference: Reference) -> str | None:
    """Bisect the prefixes of the graph, each against ONNX Runtime. `reference` gives the inputs and the tolerance."""
    model, deadline = onnx.load(path, load_external_data=False), time.monotonic() + _TIMEOUT_SECONDS
    inferred_graph = onnx.shape_inference.infer_shapes(model).graph
    infos = {info.name: info for info in (*inferred_graph.value_info, *model.graph.value_info, *model.graph.output)}
    nodes, prefix_path = model.graph.node, path.with_name(f"{path.name}.prefix.onnx")

    def fails_with_first(node_count: int) -> bool:
        if time.monotonic() > deadline:
            raise PaddlemapError("timeout")
        prefix = _extract_prefix(model, node_count, infos)
        prefix_path.write_bytes(prefix.SerializeToString())
        input_names = {info.name for info in prefix.graph.input}
        feeds = [{name: case.feed[name] for name in case.feed if name in input_names} for case in reference.cases]
        expected = reference.runner.run_file(prefix_path, feeds)
        cases = [case._replace(feed=feed, expected=x) for case, feed, x in zip(reference.cases, feeds, expected)]
        prefix_reference = Reference(reference.runner, prefix_path, cases, reference.tolerance)
        return prefix_reference.find_failure(runner, prefix_path) is not None

    try:
        node_count = bisect.bisect_left(range(len(nodes)), True, lo=1, key=fails_with_first)
    except PaddlemapError:
        return None
    return f"{nodes[node_count - 1].name} ({nodes[node_count - 1].op_type})" if nodes else None


def list_operands(nodes: Sequence[NodeProto]) -> Iterator[str]:
    for node in nodes:
        yield from node.input
        for attribute in node.attribute:
            yield from (name for nested_node in walk_nodes(attribute.g) for name in nested_node.input)


def _extract_prefix(model: ModelProto, node_count: int, infos: dict[str, onnx.ValueInfoProto]) -> ModelProto:
    """Return the first nodes. Their tensors that the others, or the caller, would read become outputs."""
    graph, nodes = model.graph, model.graph.node[:node_count]
    live_names = {*list_operands(graph.node[node_count:]), *(info.name for info in graph.output)}
    outputs = [infos[name] for node in nodes for name in node.output if name in live_names and name in infos]
    used_names = set(list_operands(nodes))
    prefix = onnx.helper.make_graph(
        nodes,
        graph.name,
        [info for info in graph.input if info.name in used_names],
        [info for info in outputs if info.type.HasField("tensor_type")],
        [tensor for tensor in graph.initializer if tensor.name in used_names],
    )
    return ModelProto(ir_version=model.ir_version, opset_import=model.opset_import, graph=prefix)

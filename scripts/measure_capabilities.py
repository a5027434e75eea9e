"""Measure which node signatures a toolchain computes correctly, and write the table that its target reads.

    python scripts/measure_capabilities.py opencv ../shared/conformance/ops --program-count 1000

Each case is exported for the target with fixed shapes, ignoring the current table. If the toolchain reproduces Paddle's
outputs, every signature in the file works. Otherwise each node runs alone, on the tensors that ONNX Runtime computes;
for ncnn, the signatures that work in no other case count as failing.
Random programs then add the signatures that work and that the table would reject.
Exits with 1 if a case fails although each of its nodes works: the target then needs a legalization or a constraint.
"""

from __future__ import annotations

import argparse
import json
import sys
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from fuzz_runtimes import STATIC_TARGETS, check_program
from onnx import helper
from random_programs import create_program
from toolchains import INVALID, OK, TOOLCHAINS, Harness, Result, select_fixed_shape_runs

from paddlemap import PaddlemapError
from paddlemap.api.options import ExportOptions, OptimizeOptions
from paddlemap.api.workflow import write_compilation
from paddlemap.compiler.onnx_source import OnnxSource
from paddlemap.compiler.paddle_source import PaddleSource
from paddlemap.compiler.plan import create_plan
from paddlemap.core.onnx_ir.graph import Node
from paddlemap.core.readers.paddle.locate import locate_model
from paddlemap.core.targets import capabilities
from paddlemap.core.targets.capabilities import CapabilityTable, MeasuredCondition, get_signature


def write_without_table(source: PaddleSource | OnnxSource, path: Path, **keywords: Any) -> dict[str, Node]:
    """Compile without the constraints that read the table, and return the nodes by their names in the file."""
    plan = create_plan((OptimizeOptions if isinstance(source, OnnxSource) else ExportOptions)(check=False, **keywords))
    constraints = [entry for entry in plan.target.constraints if not isinstance(entry.applies, MeasuredCondition)]
    compilation = source.compile(plan._replace(target=plan.target._replace(constraints=constraints)))
    write_compilation(compilation, path)
    return {name: node for node, name in compilation.proto_builder.node_names.items()}


def compute_tensors(model: onnx.ModelProto, inputs: dict[str, Any]) -> dict[str, Any]:
    """Return every non-constant tensor of the main graph by name."""
    import onnxruntime

    names = [name for node in model.graph.node for name in node.output if name]
    debug_model = onnx.ModelProto()
    debug_model.CopyFrom(model)
    del debug_model.graph.output[:]
    debug_model.graph.output.extend(onnx.ValueInfoProto(name=name) for name in names)
    options = onnxruntime.SessionOptions()
    options.log_severity_level, options.intra_op_num_threads = 4, 1
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    session = onnxruntime.InferenceSession(debug_model.SerializeToString(), options)
    feed = {port.name: inputs[port.name] for port in session.get_inputs()}
    return feed | dict(zip(names, session.run(names, feed)))


def list_consumed_names(node: onnx.NodeProto) -> Iterator[str]:
    yield from node.input
    for attribute in node.attribute:
        for nested_node in attribute.g.node:
            yield from list_consumed_names(nested_node)


def probe_nodes(harness: Harness, path: Path, run: Any, meta: dict[str, Any]) -> Iterator[tuple[str, Result]]:
    """Run each node of the main graph alone, and yield its name and result."""
    model = onnx.load(path)
    tensors, constants = compute_tensors(model, run.inputs), {entry.name: entry for entry in model.graph.initializer}
    probe_meta = {"compare": "shape"} if meta.get("compare") == "shape" else {}

    def make_port(name: str) -> onnx.ValueInfoProto:
        array = tensors[name]
        return helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(array.dtype), array.shape)

    for index, node in enumerate(model.graph.node):
        names, output_names = list(dict.fromkeys(list_consumed_names(node))), list(filter(None, node.output))
        inputs = {name: tensors[name] for name in names if name in tensors}
        outputs = [tensors[name] for name in output_names]
        if not all(isinstance(array, np.ndarray) for array in (*inputs.values(), *outputs)):
            yield node.name, Result(INVALID, "sequence")
            continue
        if any(array.size == 0 and name not in run.inputs for name, array in inputs.items()):
            continue  # the signature has a dynamic dimension there, and the probe would have a static 0
        initializers = [constants[name] for name in names if name in constants]
        ports = [list(map(make_port, group)) for group in (inputs, output_names)]
        graph = helper.make_graph([node], "probe", *ports, initializers)
        probe_path = path.with_name(f"probe{index}.onnx")
        onnx.save(helper.make_model(graph, opset_imports=model.opset_import, ir_version=model.ir_version), probe_path)
        yield node.name, harness.compare_outputs([probe_path], [harness.cases.Run(inputs, outputs)], probe_meta)


def measure_case(harness: Harness, case: Any, program_path: Path) -> tuple[Result, list[tuple[Node, Result]]]:
    """Return the result of the whole case, and those that it establishes for single nodes."""
    (shapes, runs), path = select_fixed_shape_runs(case), program_path.with_name("out.onnx")
    with locate_model(program_path, None) as files:
        nodes = write_without_table(PaddleSource(files), path, target=harness.runtime, input_shape=shapes)
    result = harness.compare_outputs([path], runs, case.meta)
    if result.verdict == OK:
        return result, [(node, result) for node in nodes.values()]
    if harness.runtime == "ncnn":  # pnnx converts a node differently when it is alone
        return result, [(node, result) for node in nodes.values()]
    probes = (probe for run in runs for probe in probe_nodes(harness, path, run, case.meta))
    return result, [(nodes[name], probe_result) for name, probe_result in probes if probe_result.verdict != OK]


def measure_programs(harness: Harness, program_count: int) -> Iterator[Node]:
    """Yield each node that the written table does not accept, from the random programs that run correctly."""
    table, unaccepted_nodes = CapabilityTable(harness.runtime), list[Node]()

    def optimize_model(source_path: Path, path: Path, target: str) -> None:
        nodes = write_without_table(OnnxSource(source_path), path, target=target).values()
        is_allowlist = target == "ncnn"
        for node in nodes:
            status = table.get_status(node)
            if status != capabilities.WORKS and (status or is_allowlist or not table.has_operator(node.op)):
                unaccepted_nodes.append(node)
        if not unaccepted_nodes:
            raise PaddlemapError("the table already accepts this program")

    for seed in range(program_count):
        unaccepted_nodes.clear()
        program = create_program(seed, harness.runtime not in STATIC_TARGETS)
        if check_program(program, harness.runtime, optimize_model, harness.load_model).verdict == OK:
            yield from unaccepted_nodes


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("target", choices=[name for name in TOOLCHAINS if name != "onnxruntime"])
    parser.add_argument("suites", nargs="+", type=Path, help="directories of cases, beside cases.py")
    parser.add_argument("-k", default="", help="only cases that match this regular expression")
    parser.add_argument("--program-count", type=int, default=0, help="the number of random programs")
    parser.add_argument("--extend", action="store_true", help="keep the entries of the current table")
    parser.add_argument("--dry-run", action="store_true", help="print the failures and write no table")
    parser.add_argument("--cache", type=Path, help="a directory that keeps the results of unchanged files")
    args = parser.parse_args()
    harness = Harness(args.suites, args.target, args.cache)
    table_path = CapabilityTable(args.target).path
    table = json.loads(table_path.read_text()) if args.extend else {"suites": [], "cases": args.k or "all"}
    statuses: dict[str, dict[str, str]] = defaultdict(dict, table.get("operators", {}))
    failures = []
    for case, program_path in harness.unpack_cases(args.k):
        try:
            result, node_results = measure_case(harness, case, program_path)
        except PaddlemapError:
            continue
        if result.verdict == OK:
            for node, _ in node_results:
                statuses[node.op][get_signature(node)] = capabilities.WORKS
        else:
            failures.append((case.name, result, {(n.op, get_signature(n), r.verdict) for n, r in node_results}))
    unexplained_count = 0
    for name, result, signatures in failures:
        if harness.runtime == "ncnn":
            signatures = {entry for entry in signatures if statuses[entry[0]].get(entry[1]) != capabilities.WORKS}
        unexplained_count += not signatures
        print(f"{result.verdict} {name}{'' if signatures else ' (unexplained)'}: {result.reason[-150:]}")
        for op, signature, verdict in sorted(signatures):
            statuses[op][signature] = capabilities.FAILS if verdict == INVALID else capabilities.WRONG
            print(f"    {verdict} {op} {signature}")
    if not args.dry_run:
        suite_names = list(dict.fromkeys([*table["suites"], *(suite.name for suite in args.suites)]))
        table |= {"toolchain": harness.version, "suites": suite_names, "operators": statuses}
        table_path.write_text(json.dumps(table, indent=1, sort_keys=True) + "\n")
        for node in measure_programs(harness, args.program_count):
            statuses[node.op].setdefault(get_signature(node), capabilities.WORKS)
        table["random_programs"] = max(table.get("random_programs", 0), args.program_count)
        table_path.write_text(json.dumps(table, indent=1, sort_keys=True) + "\n")
    print(f"{unexplained_count} cases fail although each of their nodes works")
    return int(unexplained_count > 0)


if __name__ == "__main__":
    sys.exit(main())

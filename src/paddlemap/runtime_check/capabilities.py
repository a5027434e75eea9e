"""Measure which node signatures a target's toolchain computes correctly."""

from __future__ import annotations

import warnings
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import suppress
from pathlib import Path

import numpy as np
import onnx
from onnx import ModelProto, helper, numpy_helper

from paddlemap.compiler.bisection import write_temporary_model
from paddlemap.compiler.compilation import Compilation, Source
from paddlemap.compiler.onnx_source import OnnxSource
from paddlemap.compiler.plan import Plan
from paddlemap.core.errors import PaddlemapError
from paddlemap.core.files.temporary import create_temporary_directory
from paddlemap.core.targets.capabilities import FAILS, WORKS, WRONG, get_signature
from paddlemap.options.groups import SampleOptions
from paddlemap.runtime_check.comparison import Reference
from paddlemap.runtime_check.feeds import Case, create_cases
from paddlemap.runtime_check.localization import list_operands
from paddlemap.runtime_check.runners import NotCheckedError, Runner
from paddlemap.runtimes.models import Feed, read_signature
from paddlemap.verification.comparison import Tolerance
from paddlemap.verification.verifier import TOLERANCE

_SEVERITIES = (WORKS, FAILS, WRONG)
_TOLERANCE = Tolerance(TOLERANCE, is_16_bit=False)
_DTYPES = ("bool", "float32", "int8", "int32", "int64", "uint8")


class CapabilityMeter:
    """`statuses` has the worst result of each signature, by operator."""

    def __init__(self, plan: Plan, runner: Runner, reference_runner: Runner) -> None:
        self.plan, self.runner, self.reference_runner = plan, runner, reference_runner
        self.statuses: dict[str, dict[str, str]] = defaultdict(dict)
        self.unexplained_failures: list[str] = []  # of models in which each node works alone

    def measure_model(self, source: Source, options: SampleOptions) -> None:
        """Measure on the samples of `options`, or on generated inputs."""
        compilation = source.compile(self.plan)
        with write_temporary_model(compilation.proto_builder) as path:
            try:
                cases = create_cases(self.reference_runner, compilation.graph, path, options, is_detector=False)
            except NotCheckedError as error:
                raise PaddlemapError(str(error)) from None
            self._measure_file(compilation, path, cases)

    def measure_standard_cases(self, progress: Callable[[str], object]) -> None:
        """Measure ONNX's own test of each operator. Those that the target's opsets cannot express are left out."""
        progress("generating ONNX's test cases")
        cases = list(generate_standard_cases())
        with create_temporary_directory() as directory:
            for index, (model, feed) in enumerate(cases):
                progress(f"measuring case {index + 1} of {len(cases)}")
                onnx.save(model, directory / "case.onnx")
                with suppress(PaddlemapError):
                    compilation = OnnxSource(directory / "case.onnx").compile(self.plan)
                    with write_temporary_model(compilation.proto_builder) as path:
                        self._measure_file(compilation, path, [self._create_case(path, feed, model.graph.name)])

    def _create_case(self, path: Path, tensors: Feed, description: str) -> Case:
        feed = {tensor.name: tensors[tensor.name] for tensor in read_signature(path)[0]}
        return Case(feed, self.reference_runner.run_file(path, [feed])[0], description)

    def _get_status(self, path: Path, cases: list[Case]) -> str:
        reference = Reference(self.reference_runner, path, cases, _TOLERANCE)
        try:
            all_outputs = self.runner.run_file(path, [case.feed for case in cases])
        except PaddlemapError:
            return FAILS
        is_wrong = self.runner.computes and any(map(reference.find_mismatch, range(len(cases)), all_outputs))
        return WRONG if is_wrong else WORKS

    def _measure_file(self, compilation: Compilation, path: Path, cases: list[Case]) -> None:
        """If the whole file fails, run each node of the main graph alone."""
        nodes = {name: node for node, name in compilation.proto_builder.node_names.items() if not node.domain}
        if (status := self._get_status(path, cases)) == WORKS or len(nodes) == 1:
            statuses = dict.fromkeys(nodes, status)
        else:
            statuses = dict(self._probe_nodes(path, cases[0].feed))
            if set(statuses.values()) <= {WORKS}:
                self.unexplained_failures.append(cases[0].description)
        for name in statuses.keys() & nodes.keys():
            known_statuses, signature = self.statuses[nodes[name].op], get_signature(nodes[name])
            known_statuses[signature] = max(known_statuses.get(signature, WORKS), statuses[name], key=_SEVERITIES.index)

    def _probe_nodes(self, path: Path, feed: Feed) -> Iterator[tuple[str, str]]:
        model, probe_path = onnx.load(path, load_external_data=False), path.with_name("probe.onnx")
        graph, names = model.graph, [name for node in model.graph.node for name in node.output if name]
        del graph.output[:]
        graph.output.extend(map(helper.make_empty_tensor_value_info, names))
        onnx.save(model, probe_path)
        tensors = feed | dict(zip(names, self.reference_runner.run_file(probe_path, [feed])[0]))
        constants = {tensor.name: tensor for tensor in graph.initializer}

        def describe_tensor(name: str) -> onnx.ValueInfoProto:
            dtype = helper.np_dtype_to_tensor_dtype(tensors[name].dtype)
            return helper.make_tensor_value_info(name, dtype, tensors[name].shape)

        for node in graph.node:
            operands, outputs = list(dict.fromkeys(list_operands([node]))), list(filter(None, node.output))
            inputs = [name for name in operands if name in tensors]
            # An empty tensor would give the probe a static 0 where the signature has a dynamic dimension.
            if all(isinstance(tensors[name], np.ndarray) and tensors[name].size for name in (*inputs, *outputs)):
                ports = [[*map(describe_tensor, group)] for group in (inputs, outputs)]
                weights = [constants[name] for name in operands if name in constants]
                probe = helper.make_graph([node], "probe", ports[0], ports[1], weights)
                onnx.save(
                    ModelProto(ir_version=model.ir_version, opset_import=model.opset_import, graph=probe), probe_path
                )
                case = Case({name: tensors[name] for name in inputs}, [tensors[name] for name in outputs], node.name)
                yield node.name, self._get_status(probe_path, [case])


def generate_standard_cases() -> Iterator[tuple[ModelProto, Feed]]:
    """Yield each of ONNX's node tests on common dtypes, and again with constants for all inputs but the first."""
    from onnx.backend.test.case.node import collect_testcases

    with warnings.catch_warnings(action="ignore"):
        test_cases = collect_testcases()
    for case in test_cases:
        if "_expanded" in case.name or case.model is None or not case.data_sets:
            continue
        graph, (inputs, outputs) = case.model.graph, case.data_sets[0]
        if not all(isinstance(x, (np.ndarray, np.generic)) and x.dtype.name in _DTYPES for x in (*inputs, *outputs)):
            continue
        feed = {info.name: np.asarray(array) for info, array in zip(graph.input, inputs)}
        yield case.model, feed
        if len(feed) > 1:
            model = ModelProto.FromString(case.model.SerializeToString())
            model.graph.initializer.extend(numpy_helper.from_array(feed[name], name) for name in list(feed)[1:])
            del model.graph.input[1:]
            yield model, feed

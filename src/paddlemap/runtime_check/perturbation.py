"""Add noise of the size of rounding errors to a model, to measure which differences rounding alone can cause.

The noise is applied twice, with opposite signs, so a near-tie is resolved the other way in one of the two runs.
"""

from __future__ import annotations

from collections.abc import Iterator
from pathlib import Path

import onnx
from onnx import GraphProto, NodeProto, TensorProto, helper

from paddlemap.verification.float16_rounding import find_tensors_of_type

# The error of a sum follows the size of its terms, which may cancel, and not the size of the result.
_SUMMING_OPS = frozenset(
    "Attention Conv ConvTranspose DFT DeformConv Einsum GRU Gemm GridSample GroupNormalization InstanceNormalization "
    "LSTM LayerNormalization MatMul RNN RoiAlign STFT".split()
)
_ROUNDING_OPS = frozenset(
    "Acos Acosh Asin Asinh Atan Atanh AveragePool BatchNormalization Celu Cos Cosh CumSum Div Elu Erf Exp Gelu "
    "GlobalAveragePool HardSigmoid HardSwish Log LogSoftmax LpNormalization Mish Pow Reciprocal ReduceL1 ReduceL2 "
    "ReduceLogSumExp ReduceMean ReduceProd ReduceSum ReduceSumSquare Selu Sigmoid Sin Sinh Softmax Softplus Sqrt Tan "
    "Tanh".split()
)
_ORDERING_OPS = ("ArgMax", "ArgMin", "TopK")
_SEED_STRIDE = 1 << 20  # each node has a seed of its own
_TIE_BREAKER = 1e-20  # separates the zeros of a Relu


def write_perturbed_model(path: Path, relative_noise: float, seed: int, is_negated: bool) -> Path:
    """Write the model beside `path`, where its external data is."""
    model = onnx.load(path, load_external_data=False)
    float_names = find_tensors_of_type(model, TensorProto.FLOAT)
    perturber = _Perturber(float_names, {value.name for value in model.graph.input}, relative_noise, is_negated)
    perturber.seed = seed * _SEED_STRIDE
    perturber.perturb_graph(model.graph)
    perturbed_path = path.with_name(f"{path.name}.perturbed.onnx")
    perturbed_path.write_bytes(model.SerializeToString())
    return perturbed_path


class _Perturber:
    def __init__(self, float_names: set[str], input_names: set[str], relative_noise: float, is_negated: bool) -> None:
        self.float_names, self.relative_noise, self.is_negated = float_names, relative_noise, is_negated
        self.data_names = input_names  # computed from the inputs' values; arithmetic on shapes gets no noise
        self.noisy_names: set[str] = set()
        self.seed = 0

    def perturb_graph(self, graph: GraphProto) -> None:
        nodes = [new_node for node in graph.node for new_node in self._perturb_node(node)]
        graph.ClearField("node")
        graph.node.extend(nodes)

    def _perturb_node(self, node: NodeProto) -> Iterator[NodeProto]:
        subgraphs = [attribute.g for attribute in node.attribute if attribute.HasField("g")]
        for subgraph in subgraphs:
            self.data_names.update(value.name for value in subgraph.input)
            self.perturb_graph(subgraph)
        if node.op_type in ("Shape", "Size") or not (subgraphs or self.data_names.intersection(node.input)):
            yield node
            return
        self.data_names.update(node.output)
        is_noisy = node.op_type in _SUMMING_OPS | _ROUNDING_OPS
        if is_noisy or subgraphs or self.noisy_names.intersection(node.input):
            self.noisy_names.update(node.output)
        if node.op_type in _ORDERING_OPS and node.input[0] in self.noisy_names & self.float_names:
            name = f"{node.output[0]}/ranked"
            yield from self._scale_randomly(node.input[0], f"{name}/scaled")
            yield self._create_noise(node.input[0], f"{name}/offset", 0, _TIE_BREAKER)
            yield self._add_noise(f"{name}/scaled", f"{name}/offset", name)
            node.input[0] = name
        if not is_noisy or (name := node.output[0]) not in self.float_names:
            yield node
            return
        node.output[0] = exact_name = f"{name}/exact"
        yield node
        if node.op_type in _ROUNDING_OPS:
            yield from self._scale_randomly(exact_name, name)
            return
        yield helper.make_node("Abs", [exact_name], [f"{name}/magnitude"])
        yield helper.make_node("ReduceMean", [f"{name}/magnitude"], [f"{name}/mean"], keepdims=0)
        yield self._create_noise(exact_name, f"{name}/noise", 0, self.relative_noise)
        yield helper.make_node("Mul", [f"{name}/noise", f"{name}/mean"], [f"{name}/offset"])
        yield self._add_noise(exact_name, f"{name}/offset", name)

    def _scale_randomly(self, source: str, result: str) -> Iterator[NodeProto]:
        yield self._create_noise(source, f"{result}/factor", 1, self.relative_noise)
        yield helper.make_node("Div" if self.is_negated else "Mul", [source, f"{result}/factor"], [result])

    def _add_noise(self, source: str, noise: str, result: str) -> NodeProto:
        return helper.make_node("Sub" if self.is_negated else "Add", [source, noise], [result])

    def _create_noise(self, template: str, result: str, center: float, radius: float) -> NodeProto:
        self.seed += 1
        low, high = float(center - radius), float(center + radius)
        return helper.make_node("RandomUniformLike", [template], [result], seed=float(self.seed), low=low, high=high)

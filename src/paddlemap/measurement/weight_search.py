"""`quantize --weight-bits`: round the weights of matmuls, and find the fewest bits that each layer can have."""

from __future__ import annotations

from collections.abc import Collection, Iterator, Mapping, Sequence
from pathlib import Path

import numpy as np

from paddlemap.compiler.compilation import Source
from paddlemap.compiler.plan import Plan
from paddlemap.core.errors import InvalidOptionError, PaddlemapError
from paddlemap.core.lowering.driver import Opsets
from paddlemap.core.onnx_ir.graph import Graph, Node
from paddlemap.core.passes.infrastructure.choices import create_tensor_keys
from paddlemap.core.passes.precision.block_weights import (
    BlockWeight,
    get_matrix_shape,
    has_block_quantizable_weight,
    load_matrix,
    round_matrix,
)
from paddlemap.core.passes.precision.weight_quantization import BLOCKED_DEQUANTIZE_OPSET, WeightQuantizationChoices
from paddlemap.core.tensors.dtypes import Array
from paddlemap.core.tensors.weights import FileTensor
from paddlemap.measurement.accuracy_guard import AccuracyGuard
from paddlemap.measurement.generated_samples import generate_token_samples
from paddlemap.measurement.input_moments import measure_input_moments
from paddlemap.measurement.int8_search import check_quantization_support
from paddlemap.measurement.reports import WeightQuantizationReport
from paddlemap.measurement.samples import Samples
from paddlemap.measurement.sensitivity import select_layers
from paddlemap.measurement.variants import Variants
from paddlemap.options.groups import MeasurementOptions
from paddlemap.runtimes.models import Model, read_signature
from paddlemap.verification.decoder_inputs import find_decoder_signature

_MAX_HESSIAN_ELEMENTS = 1 << 25  # that are measured in one run over the samples


def add_weight_quantization(plan: Plan) -> Plan:
    """Raise InvalidOptionError if the target or the opset cannot hold block-wise weights."""
    target, opset = plan.target, plan.options.opset
    check_quantization_support(target)
    plan = plan._replace(weight_quantization=WeightQuantizationChoices(target.name == "onnxruntime"))
    if target.name == "onnxruntime" or (opset or 0) >= BLOCKED_DEQUANTIZE_OPSET:
        return plan
    if opset is not None or BLOCKED_DEQUANTIZE_OPSET not in target.opsets:
        raise InvalidOptionError(
            f"--weight-bits needs opset {BLOCKED_DEQUANTIZE_OPSET} or --target onnxruntime, and the target "
            f"{target.name} has opset {opset or target.opsets[-1]} here."
        )
    opsets = Opsets(BLOCKED_DEQUANTIZE_OPSET, max(plan.opsets[1], BLOCKED_DEQUANTIZE_OPSET))
    return plan._replace(opsets=opsets).replace_options(min_opset=BLOCKED_DEQUANTIZE_OPSET)


def select_weight_bits(
    plan: Plan, source: Source, options: MeasurementOptions, bits: int, directory: Path
) -> tuple[Plan, WeightQuantizationReport]:
    """Return the plan with its rounded weights, which are files in `directory`, if its model passes the final test."""
    assert plan.weight_quantization is not None
    choices, variants = plan.weight_quantization, Variants(plan, source, options, directory)
    graph = variants.compile_variant(plan, until="quantize_weights").graph
    has_samples = bool(options.images or options.data)
    samples = variants.load_samples() if has_samples else None
    has_generated_samples = not has_samples and options.min_agreement != 0
    if has_generated_samples and not (samples := generate_token_samples(graph, variants.float_path)):
        raise PaddlemapError(
            "The accuracy depends on the scale of the model's inputs, so it cannot be checked on generated ones. "
            "Give typical inputs with --data or --images, or skip the check with --min-agreement 0."
        )
    guard = None
    if samples:
        options.progress("running the float32 model")
        float_model = _omit_caches(variants.load_file(variants.float_path), variants.float_path)
        guard = AccuracyGuard(samples, float_model, directory, options.min_agreement)
    store = _WeightStore(variants, graph, guard.calibration if guard and has_samples else None)
    sizes = store.round_weights(sorted({bits, 8 if guard and guard.min_agreement else bits}))

    def derive_plan(layer_bits: Mapping[int, int]) -> Plan:
        return plan._replace(weight_quantization=choices._replace(weights=store.get_weights(layer_bits)))

    def load_variant(layer_bits: Mapping[int, int]) -> Model:
        return _omit_caches(variants.load_variant(derive_plan(layer_bits)), variants.float_path)

    layer_bits = dict.fromkeys(sizes, bits)
    if guard and guard.min_agreement:

        def lower_bits(current: Mapping[int, int], candidates: Collection[int], new_bits: int) -> dict[int, int]:
            indices = select_layers(
                {index: sizes[index] for index in sorted(candidates)},
                lambda indices: load_variant({**current, **dict.fromkeys(indices, new_bits)}),
                guard.is_accurate,
                guard.selection_reference,
                options.progress,
            )
            return {**current, **dict.fromkeys(indices, new_bits)}

        if not (layer_bits := lower_bits({}, sizes, 8)):
            raise PaddlemapError(
                f"No weight can be quantized with an agreement of {guard.min_agreement:g}. Lower --min-agreement."
            )
        layer_bits = lower_bits(layer_bits, layer_bits, bits) if bits < 8 else layer_bits
    options.progress("running the final test")
    counts = list(layer_bits.values())
    return derive_plan(layer_bits), WeightQuantizationReport(
        int4_layer_count=counts.count(4),
        int8_layer_count=counts.count(8),
        float_layer_count=len(store.layers) - len(counts),
        accuracy=guard.run_final_test(load_variant(layer_bits)) if guard else None,
        has_generated_samples=has_generated_samples,
    )


def _omit_caches(run_model: Model, path: Path) -> Model:
    """A decoder's accuracy is that of its other outputs, which every earlier position's cache already affects."""
    inputs, outputs = read_signature(path)
    if not (signature := find_decoder_signature(inputs)):
        return run_model
    cache_ranks = {len(inputs[index].shape) for index in signature.cache_axes}
    indices = [index for index, output in enumerate(outputs) if len(output.shape) not in cache_ranks]
    if not indices or len(outputs) - len(indices) != len(signature.cache_axes):
        return run_model
    return lambda feed: [array for index, array in enumerate(run_model(feed)) if index in indices]


class _WeightStore:
    """Rounds one weight at a time, and keeps the results in files. A layer is identified by its index in `layers`."""

    def __init__(self, variants: Variants, graph: Graph, samples: Samples | None) -> None:
        self._variants, self._graph, self._samples = variants, graph, samples
        self._keys = create_tensor_keys(graph)
        self.layers = list(filter(has_block_quantizable_weight, graph.walk()))
        self._weights: dict[tuple[int, int], BlockWeight] = {}

    def get_weights(self, layer_bits: Mapping[int, int]) -> dict[str, BlockWeight]:
        return {self._keys[self.layers[index].output]: self._weights[index, bits] for index, bits in layer_bits.items()}

    def round_weights(self, bit_widths: Sequence[int]) -> dict[int, int]:
        """Return the number of elements of each weight that can be quantized. Raise if there is none."""
        sizes = {}
        for index, (node, hessians) in enumerate(self._iterate_hessians()):
            self._variants.options.progress(f"rounding weights, {index + 1} of {len(self.layers)}")
            if np.isfinite(matrix := load_matrix(node)).all():
                sizes[index] = matrix.size
                for bits in bit_widths:
                    integers, scales = round_matrix(matrix, bits, hessians)
                    self._weights[index, bits] = BlockWeight(
                        bits,
                        self._save_array(integers, f"integers-{index}-{bits}"),
                        self._save_array(scales, f"scales-{index}-{bits}"),
                    )
        if not sizes:
            raise PaddlemapError(
                "--weight-bits needs a MatMul with a finite float32 weight of at least 32 inputs and 8 outputs, and "
                "the model has none. Leave it out to quantize convolutions."
            )
        return sizes

    def _save_array(self, array: Array, name: str) -> FileTensor:
        array.tofile(path := self._variants.directory / f"{name}.bin")
        return FileTensor(array.dtype, array.shape, path, 0)

    def _iterate_hessians(self) -> Iterator[tuple[Node, list[Array]]]:
        """Yield each layer in order. One in a subgraph has no Hessians, since no probe reaches its input."""
        main_nodes = set(self._graph.nodes)
        for batch in self._split_layers():
            probed = [node for node in batch if node in main_nodes and self._samples]
            feeds = self._samples.iterate_feeds() if self._samples else ()
            accumulators = measure_input_moments(self._graph, probed, self._variants.load_graph, feeds)
            for node in batch:
                moments = accumulators.pop(node).compute_moments() if node in accumulators else None
                yield node, [hessian[0] for hessian in moments.hessians] if moments else []

    def _split_layers(self) -> Iterator[list[Node]]:
        batch, element_count = list[Node](), 0
        for node in self.layers:
            batch.append(node)
            if (element_count := element_count + get_matrix_shape(node)[1] ** 2) >= _MAX_HESSIAN_ELEMENTS:
                yield batch
                batch, element_count = [], 0
        yield batch

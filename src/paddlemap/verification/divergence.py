"""Compare both models on one set of inputs, and find the first operator that diverges.

Rounding can resolve a near-tie in a TopK or an NMS either way, and random operators never agree. So when the outputs
differ, the models run again with some tensors *overridden*: each is still computed and compared, but its consumers get
Paddle's value. That removes a near-tie, but not the error of an incorrect operator. Scalar arithmetic before a step
function has one correct result, so its operands are overridden and its result is not.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from paddlemap.core.errors import PaddlemapError
from paddlemap.core.paddle_ir.nms_results import find_padded_vars
from paddlemap.core.paddle_ir.program import Op, Var, flatten_ports
from paddlemap.core.tensors import dtypes
from paddlemap.core.tensors.dtypes import Array
from paddlemap.verification import operators
from paddlemap.verification.comparison import NEAR_ZERO, NON_FINITE, Difference, RowOrder, Tolerance
from paddlemap.verification.inputs import InvalidInputError
from paddlemap.verification.onnx_runner import OnnxRunner
from paddlemap.verification.paddle_runner import PaddleRunner
from paddlemap.verification.segments import run_in_segments
from paddlemap.verification.tensor_mapping import TensorMapping

_DEBUG_OUTPUTS_PER_RUN = 400  # a run holds all of them in memory
NO_DIVERGENCE_NOTE = "No operator diverges: each agrees when it is given Paddle's inputs."
_RANDOM_NOTE = "random, so only its shape was compared"


class Divergence(NamedTuple):
    """The first operator whose result differs from Paddle's."""

    op: str
    layer: str
    location: str
    difference: Difference
    merged: list[str]  # preceding operators whose results are not in the ONNX file, so they may cause the error

    def __str__(self) -> str:
        lines = [f"The first operator that diverges is {self.op} ({self.location}).", f"  {self.difference}"]
        if self.merged:
            lines.append("  An operator fused into it may be the cause; export with --no-optimize to isolate it:")
            lines += [f"    {op}" for op in self.merged[-5:]]
        return "\n".join(lines)


class VerificationResult(NamedTuple):
    outputs: list[Difference]
    divergence: Divergence | None
    notes: list[str]


class DivergenceSearch:
    def __init__(
        self,
        paddle: PaddleRunner,
        onnx: OnnxRunner,
        mapping: TensorMapping,
        feed: Mapping[Var, Array],
        tolerance: Tolerance,
    ) -> None:
        self.paddle, self.onnx, self.mapping, self.feed, self.tolerance = paddle, onnx, mapping, feed, tolerance
        self.results = [var for _, var in mapping.outputs]
        self.ops = operators.find_upstream_ops(paddle.program, self.results, feed)
        self.producers = {var: op for op in self.ops for var in flatten_ports(op.results)}
        self.ranked_vars = operators.find_downstream_vars(
            self.ops, lambda op: op.name in {"topk", *operators.DETECTION}
        )
        self.detection_vars = operators.find_downstream_vars(self.ops, lambda op: op.name in operators.DETECTION)
        self.padded_vars = find_padded_vars(paddle.program) if onnx.provenance.has_static_nms else set()
        self.saturated_vars = operators.find_saturated_vars(self.ops)
        self.paddle_values: dict[Var, Array] = {}  # cached from Paddle's last run, which takes seconds
        self.overrides: list[Var] = []
        self.random_vars = operators.find_downstream_vars(self.ops, operators.is_random)
        self.is_random = bool(self.random_vars)
        self.input_dependent_vars = {
            *feed,
            *operators.find_downstream_vars(self.ops, lambda op: any(v in feed for v in operators.get_operands(op))),
        }
        self.exact_vars: set[Var] = set()  # results of scalar arithmetic that a step function consumes
        self.round_float16 = bool(onnx.float16_tensors)

    def find_divergence(self) -> VerificationResult:
        """A float16 file must agree with float16's rounding, and also as ONNX Runtime's CPU provider computes it."""
        result = self._run_search()
        if not self.round_float16:
            return result
        if result.divergence or not _has_all_passed(result.outputs):
            differences = [*result.outputs, *([result.divergence.difference] if result.divergence else [])]
            if any(NON_FINITE in difference.note for difference in differences):
                result.notes.append("float16 overflows above 65504. If a tensor exceeds that, export without --fp16.")
            return result
        self.round_float16, self.overrides, self.random_vars = (
            False,
            [],
            operators.find_downstream_vars(self.ops, operators.is_random),
        )
        unrounded_result = self._run_search()
        return (
            unrounded_result if unrounded_result.divergence or not _has_all_passed(unrounded_result.outputs) else result
        )

    def _run_search(self) -> VerificationResult:
        outputs, _ = self._compare_models([], [])
        if not self.mapping.intermediates:
            return self._judge_outputs_only(outputs)
        if _has_all_passed(outputs) and not (self.is_random or self._has_uninformative_output(outputs)):
            return VerificationResult(outputs, None, [])
        self._select_overrides()
        if _has_all_passed(outputs) and not self.is_random:
            result = self._find_first_divergence(outputs, isolated=True)
            return result or VerificationResult(
                outputs,
                None,
                ["An output is empty, near zero or saturated, so intermediate tensors were compared too."],
            )
        if note := self._explain_runtime_quantization():
            return VerificationResult(outputs, None, [note])
        if self.overrides:
            overridden_outputs, override_differences = self._compare_models(self.overrides, self.overrides)
            if _has_all_passed([*overridden_outputs, *override_differences.values()]):
                return VerificationResult(overridden_outputs, None, [self._explain_near_tie()])
        return (
            self._find_first_divergence(outputs, isolated=True)
            or self._report_accumulated_error(outputs)
            or self._find_diverging_producer(outputs)
        )

    def _has_uninformative_output(self, outputs: list[Difference]) -> bool:
        """Return True if unrelated weights could give an output too: zeros, or a softmax that is all but one-hot."""
        for output, var in zip(outputs, self.results):
            op, array = self._get_producer(var), self.paddle_values[var]
            if output.note == NEAR_ZERO:
                return True
            if op and op.name == "softmax" and np.minimum(array, 1 - array).max() < self.tolerance.relative:
                return True
        return False

    def _explain_runtime_quantization(self) -> str | None:
        """A debug output stops ONNX Runtime from quantizing a weight, so that error would pass for a near-tie."""
        if not (weight_names := self.onnx.find_quantizable_weights()):
            return None
        output_names = [name for name, _ in self.mapping.outputs]
        default_values, float_values = (
            self.onnx.run(self._create_onnx_feed(), output_names, {}, self.round_float16, disabled_optimizers)
            for disabled_optimizers in ([], ["WeightBiasQuantization"])
        )
        if all(self.tolerance.compare(name, default_values[name], float_values[name]).passed for name in output_names):
            return None
        return (
            f"ONNX Runtime's optimizer quantizes the float32 weight {weight_names[0]}, so this is no near-tie. "
            "Export the model again, with the pass prevent_runtime_weight_quantization."
        )

    def _create_onnx_feed(self) -> dict[str, Array]:
        if self.mapping.image is not None:
            return {self.onnx.inputs[0].name: self.mapping.image}
        return {
            model_input.name: self.feed[model_input.var].astype(tensor.dtype)
            for model_input, tensor in zip(self.mapping.inputs, self.onnx.inputs)
        }

    def _judge_outputs_only(self, outputs: list[Difference]) -> VerificationResult:
        """Compare only the outputs of another converter's file, whose intermediate tensors are unknown."""
        message_prefix = "Another converter made this file, so only its outputs"
        if not _has_all_passed(outputs):
            tie_notes = ["The model ranks or rounds, so a near-tie may be the cause."] * any(
                map(operators.is_discontinuous, self.ops)
            )
            return VerificationResult(
                outputs,
                None,
                [f"{message_prefix} were compared.", *tie_notes, *operators.list_ignored_attributes(self.ops)],
            )
        if all(output.note == _RANDOM_NOTE for output in outputs):
            raise PaddlemapError(
                f"{message_prefix} can be compared, and they are random. Verify an export by paddlemap."
            )
        if all(output.note in (NEAR_ZERO, _RANDOM_NOTE) for output in outputs):
            raise InvalidInputError(
                f"{message_prefix} can be compared, and they are empty or near zero, which proves nothing."
            )
        return VerificationResult(outputs, None, [])

    def _report_accumulated_error(self, outputs: list[Difference]) -> VerificationResult | None:
        """Report accumulated rounding error, for a model in which every operator agrees in isolation."""
        result = self._find_first_divergence(outputs, isolated=False)
        if not (result and (divergence := result.divergence)):
            return None
        step_ops = [
            op for op in self.ops if op.format_location() == divergence.location and operators.has_step_function(op)
        ]
        if any(not self.exact_vars.isdisjoint(operators.get_operands(op)) for op in step_ops):
            note = (
                f"The scalar arithmetic in front of {divergence.op} rounds differently from Paddle's on equal inputs, "
                "so this is no near-tie. It was reordered, or a mapper computes it in another way."
            )
            return result._replace(notes=[note])
        remedy = "export without --fp16" if self.tolerance.is_16_bit else "try inputs that are more like real ones"
        notes = [
            f"{NO_DIVERGENCE_NOTE} Rounding error accumulates, "
            f"and first exceeds the tolerance at {divergence.op} ({divergence.location}).",
            f"If the errors above are acceptable, pass a higher --tolerance. If not, {remedy}.",
        ]
        return VerificationResult(outputs, None, notes)

    def _select_overrides(self) -> None:
        overrides: list[Var] = []
        for op in self.ops:
            if operators.is_discontinuous(op):
                source_vars = self._find_source_tensors(flatten_ports(op.results))
                if operators.has_step_function(op) and not self.tolerance.is_16_bit:
                    source_vars = self._skip_exact_arithmetic(source_vars)
                overrides += [var for var in source_vars if var.dtype is not None and dtypes.is_float(var.dtype)]
            if operators.is_random(op) or op.name in operators.ORDERING:
                overrides += flatten_ports(op.results)
        self.overrides = [
            var for var in dict.fromkeys(overrides) if var in self.mapping.intermediates and var not in self.exact_vars
        ]
        self.random_vars = operators.find_downstream_vars(self.ops, operators.is_random, set(self.overrides))

    def _skip_exact_arithmetic(self, tensors: Sequence[Var]) -> list[Var]:
        """Return the tensors from which only exact operators compute `tensors`. Add those between to `exact_vars`."""
        pending, sources = list(tensors), []
        while pending:
            if (var := pending.pop()) in self.exact_vars:
                continue
            ops = [
                op
                for op in self._find_producers([var])
                if not self.input_dependent_vars.isdisjoint(flatten_ports(op.results))
            ]
            if ops and all(map(operators.is_exact, ops)):
                self.exact_vars.add(var)
                pending += self._find_source_tensors([var])
            else:
                sources.append(var)
        return sources

    def _explain_near_tie(self) -> str:
        if op_names := sorted({op.name for op in self.ops if operators.is_random(op)}):
            return f"Random numbers ({', '.join(op_names)}) were checked by shape, and the rest with Paddle's samples."
        discontinuous_op_names = ", ".join(sorted({op.name for op in self.ops if operators.is_discontinuous(op)}))
        return (
            f"Rounding was magnified, as at a near-tie, by one of: {discontinuous_op_names}. "
            "The inputs of those operators agree, and the errors above are those with Paddle's values for them."
        )

    def _find_producers(self, results: Sequence[Var]) -> list[Op]:
        """Return the operators that compute `results` from the nearest tensors that both models have."""
        return operators.find_upstream_ops(self.paddle.program, results, {*self.mapping.intermediates, *self.feed})

    def _find_source_tensors(self, results: Sequence[Var]) -> list[Var]:
        return [
            var
            for op in self._find_producers(results)
            for var in operators.get_operands(op)
            if var in self.mapping.intermediates
        ]

    def _find_first_divergence(self, outputs: list[Difference], isolated: bool) -> VerificationResult | None:
        """With `isolated`, every operator gets Paddle's inputs, so that earlier rounding error is not counted."""
        intermediate_vars = list(self.mapping.intermediates)
        for start in range(0, len(intermediate_vars), _DEBUG_OUTPUTS_PER_RUN):
            debug_outputs = intermediate_vars[start : start + _DEBUG_OUTPUTS_PER_RUN]
            _, differences = self._compare_models(
                debug_outputs, [*self.overrides, *(self._find_source_tensors(debug_outputs) if isolated else ())]
            )
            for var, difference in differences.items():
                if not difference.passed:
                    *merged, op = self._find_producers([var])
                    while merged and operators.is_copy(op):
                        op = merged.pop()
                    merged_descriptions = [
                        f"{merged_op.name} ({merged_op.format_location()})"
                        for merged_op in merged
                        if self._is_input_dependent(merged_op)
                    ]
                    notes = operators.list_ignored_attributes([*merged, op])
                    return VerificationResult(
                        outputs,
                        Divergence(op.name, op.layer, op.format_location(), difference, merged_descriptions),
                        notes,
                    )
        return None

    def _is_input_dependent(self, op: Op) -> bool:
        """Return True if `op` depends on a graph input."""
        return not self.input_dependent_vars.isdisjoint(flatten_ports(op.results))

    def _find_diverging_producer(self, outputs: list[Difference]) -> VerificationResult:
        """Report the producer of the first mismatched output, given that all intermediate tensors agree."""
        for difference, var in zip(outputs, self.results):
            ops = operators.find_upstream_ops(self.paddle.program, [var], {*self.feed})
            if not difference.passed and (saved_ops := [op for op in ops if op.file_index >= 0 or op.blocks]):
                op = saved_ops[-1]
                return VerificationResult(
                    outputs, Divergence(op.name, op.layer, op.format_location(), difference, []), []
                )
        return VerificationResult(outputs, None, [])

    def _compare_models(
        self, debug_outputs: Sequence[Var], overridden_vars: Sequence[Var]
    ) -> tuple[list[Difference], dict[Var, Difference]]:
        onnx_names = self.mapping.intermediates
        if not self.paddle_values.keys() >= set(required_vars := [*self.results, *overridden_vars, *debug_outputs]):
            self.paddle_values.clear()  # two runs may not fit in memory
            self.paddle_values = run_in_segments(self.paddle, self.feed, required_vars)
        paddle_values = self.paddle_values
        float_outputs = [
            paddle_values[var]
            for var in self.results
            if paddle_values[var].size and dtypes.is_float(paddle_values[var].dtype)
        ]
        if float_outputs and all(np.isnan(array).all() for array in float_outputs):
            raise InvalidInputError("Paddle's outputs are all NaN, so there is nothing to compare.")
        # A tensor whose shape differs from Paddle's cannot be overridden; its own comparison then fails.
        overrides = {
            onnx_names[var]: paddle_values[var]
            for var in overridden_vars
            if self.onnx.is_shape_compatible(onnx_names[var], paddle_values[var])
        }
        onnx_values = self.onnx.run(
            self._create_onnx_feed(),
            [*(name for name, _ in self.mapping.outputs), *(onnx_names[var] for var in debug_outputs)],
            overrides,
            self.round_float16,
        )
        outputs = [
            self._compare_output(name, var, onnx_values[name], paddle_values) for name, var in self.mapping.outputs
        ]
        return outputs, {
            var: self._compare_tensor(onnx_names[var], var, onnx_values[onnx_names[var]], paddle_values)
            for var in debug_outputs
        }

    def _compare_output(self, name: str, var: Var, actual: object, paddle_values: Mapping[Var, Array]) -> Difference:
        if not isinstance(actual, np.ndarray):
            return Difference(name, False, note="it is a sequence, which Paddle's predictor cannot return")
        expected = paddle_values[var]
        is_index = expected.dtype == dtypes.INT64 and actual.dtype == self.onnx.provenance.index_dtype
        is_graph_output = any(output.name == name for output in self.onnx.outputs)
        if actual.dtype != expected.dtype and is_graph_output and not is_index:
            return Difference(name, False, note=f"the dtype is {actual.dtype}, not {expected.dtype}")
        return self._compare_tensor(name, var, actual, paddle_values)

    def _compare_tensor(self, name: str, var: Var, actual: Array, paddle_values: Mapping[Var, Array]) -> Difference:
        expected = paddle_values[var]
        if var in self.padded_vars and actual.ndim == 2:
            padding_row = -np.eye(1, actual.shape[1])  # an R-CNN also gives the label -1 to boxes without area
            actual = actual[(actual != padding_row).any(1)]
            if expected.shape == (1, 1) and expected.item() == -1:  # the first multiclass_nms gives this for no boxes
                expected = np.empty((0, actual.shape[1]), expected.dtype)
        is_legacy = self.paddle.program.format == "legacy"  # legacy programs store a scalar with shape [1]
        if is_legacy and actual.size == expected.size == 1 and abs(actual.ndim - expected.ndim) == 1:
            actual = actual.reshape(expected.shape)
        if (
            var in self.random_vars
            and actual.shape == expected.shape
            and (np.isfinite(actual).all() or not np.isfinite(expected).all())
        ):
            return Difference(name, True, note=_RANDOM_NOTE)
        row_order: RowOrder = "ranked" if var in self.ranked_vars else "fixed"
        if var in self.detection_vars and not self.mapping.intermediates:  # other converters use another sort order
            row_order = "any"
        op = self._get_producer(var)
        if op and op.name == "topk" and not op.attrs.get("sorted", True) and actual.shape == expected.shape != ():
            actual, expected = (np.sort(array, op.attrs.get("axis", -1)) for array in (actual, expected))
        difference = self.tolerance.compare(name, actual, expected, row_order, var in self.saturated_vars)
        if not difference.passed and self._is_reordered_tie(op, actual, expected, paddle_values):
            return Difference(name, True, note="equal values in another order")
        return difference

    def _get_producer(self, var: Var) -> Op | None:
        op = self.producers.get(var)
        while op and operators.is_copy(op):
            op = self.producers.get(flatten_ports(op.inputs.values())[0])
        return op

    def _is_reordered_tie(
        self, op: Op | None, actual: Array, expected: Array, paddle_values: Mapping[Var, Array]
    ) -> bool:
        """Return True if both index tensors select equal values. Paddle's topk and argsort order ties arbitrarily."""
        if op is None or op.name not in ("topk", "argsort") or op.attrs.get("stable") or expected.dtype != dtypes.INT64:
            return False
        (source,), axis = flatten_ports([op.inputs["x"]]), op.attrs.get("axis", -1)
        if (
            source not in paddle_values
            or actual.shape != expected.shape
            or not np.isin(actual, range(paddle_values[source].shape[axis])).all()
        ):
            return False
        values = paddle_values[source].astype(np.float16) if self.tolerance.is_16_bit else paddle_values[source]
        onnx_selection, paddle_selection = (
            np.take_along_axis(values, array.astype(np.int64), axis) for array in (actual, expected)
        )
        return bool(np.diff(np.sort(actual, axis), axis=axis).all()) and np.array_equal(
            onnx_selection, paddle_selection
        )


def _has_all_passed(differences: Sequence[Difference]) -> bool:
    return all(difference.passed for difference in differences)

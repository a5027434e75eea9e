"""`verify`: run a Paddle model and an ONNX file on the same inputs, and find the first divergence."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

from paddlemap.core.editing import ShapeSpec
from paddlemap.core.errors import PaddlemapError
from paddlemap.core.files.paths import PathLike
from paddlemap.core.onnx_format.graph_protos import Tensor
from paddlemap.core.paddle_ir.lod import parse_lod_name
from paddlemap.core.paddle_ir.program import Var
from paddlemap.core.readers.paddle.locate import ModelFiles
from paddlemap.core.readers.paddle.reader import read_program
from paddlemap.core.tensors.dtypes import Array
from paddlemap.runtimes.onnx_runtime import import_onnxruntime
from paddlemap.verification.comparison import Difference, Tolerance
from paddlemap.verification.decoder_inputs import DecoderSignature
from paddlemap.verification.divergence import NO_DIVERGENCE_NOTE, Divergence, DivergenceSearch
from paddlemap.verification.environment import call_in_verifier, is_importable, select_paddle_python
from paddlemap.verification.image_summary import ImageVerification
from paddlemap.verification.inputs import (
    INPUT_PROFILES,
    InvalidInputError,
    find_decoder,
    generate_inputs,
    is_shape_compatible,
    load_inputs,
)
from paddlemap.verification.lod import remove_lod_boundary
from paddlemap.verification.onnx_runner import OnnxRunner
from paddlemap.verification.paddle_process import PaddleProcess
from paddlemap.verification.paddle_runner import PaddleRunner
from paddlemap.verification.tensor_mapping import TensorMapping, get_declared_inputs, map_tensors

type DataSet = PathLike | Mapping[str, Any]
TOLERANCE, FLOAT16_TOLERANCE = 1e-3, 3e-2
_DECODING_STEP_COUNT = 3


class Verification(NamedTuple):
    """The result of `verify`. It is truthy if the verification passed."""

    passed: bool
    paddle_version: str
    onnxruntime_version: str
    tolerance: float
    inputs: list[Tensor]
    outputs: list[Difference]
    divergence: Divergence | None
    notes: list[str]
    faulty_pass: str | None = None
    images: ImageVerification | None = None
    runtime: str = ""  # with its version, if another than ONNX Runtime ran the file last

    def __bool__(self) -> bool:
        return self.passed

    def __str__(self) -> str:
        divergence = [str(self.divergence)] if self.divergence else []
        images = [str(self.images), *self.images.list_problems()] if self.images else []
        outputs = [f"  {output}" for output in self.outputs]
        return "\n".join([self.status_message, *images, *outputs, *divergence, *self.notes])

    @property
    def is_accumulated_error(self) -> bool:
        """True if the outputs exceed the tolerance although every operator agrees in isolation."""
        return any(note.startswith(NO_DIVERGENCE_NOTE) for note in self.notes)

    @property
    def status_message(self) -> str:
        runtime = self.images.runtime if self.images else f"ONNX Runtime {self.onnxruntime_version}"
        runtime = self.runtime or runtime
        criterion = f"tolerance {self.tolerance:g}"
        if self.images and self.images.total_count:
            criterion = f"{self.images.metric}: {self.images.agreement:.2%}"
        return (
            f"{runtime} {'agrees with' if self.passed else 'differs from'} Paddle {self.paddle_version} ({criterion})."
        )


def _verify_in_new_process(python: PathLike | None, *arguments: Any) -> Verification:
    with PaddleProcess(python) as process:
        return verify_file(process, *arguments)


def verify_file(
    process: PaddleProcess,
    files: ModelFiles,
    path: Path,
    data_sets: Sequence[DataSet],
    input_shape: Mapping[str, ShapeSpec] | None,
    tolerance: float | None,
    image: Array | None = None,
) -> Verification:
    """A file with embedded preprocessing gets `image`, from which the only data set was computed."""
    if not is_importable("onnxruntime"):
        python = select_paddle_python(process.python)
        # An open .npz file cannot be pickled.
        data_sets = [dict(data) if isinstance(data, Mapping) else data for data in data_sets]
        return call_in_verifier(
            _verify_in_new_process, python, files, path, data_sets, dict(input_shape or {}), tolerance, image
        )
    import_onnxruntime()
    paddle, onnx = PaddleRunner(files, read_program(files), process), OnnxRunner(path)
    names = [onnx.provenance.renamed.get(tensor.name, tensor.name) for tensor in (*onnx.inputs, *onnx.outputs)]
    if not any(parse_lod_name(name)[0] for name in names):
        paddle.program = remove_lod_boundary(paddle.program)
    mapping = map_tensors(paddle.program, onnx, input_shape or {}, image)
    if not data_sets and (decoder := find_decoder(mapping.inputs)):
        return _verify_decoding(paddle, onnx, mapping, decoder, tolerance)
    if len(data_sets) <= 1:
        return _verify_data_set(paddle, onnx, mapping, data_sets[0] if data_sets else None, tolerance)
    results = []
    for index, data_set in enumerate(data_sets):
        label = f"data[{index}]" if isinstance(data_set, Mapping) else str(data_set)
        try:
            result = _verify_data_set(paddle, onnx, mapping, data_set, tolerance)
        except PaddlemapError as error:
            raise PaddlemapError(f"With {label}: {error}") from None
        if not result.passed:
            return result._replace(notes=[*result.notes, f"The mismatch is on {label}."])
        note = f"All {len(data_sets)} data sets pass. The errors above are those of {label}, which has the largest."
        results.append(result._replace(notes=[*result.notes, note]))
    return max(results, key=_get_largest_error)


def _get_largest_error(result: Verification) -> float:
    return max(output.relative_error or 0 for output in result.outputs)


def _verify_decoding(
    paddle: PaddleRunner, onnx: OnnxRunner, mapping: TensorMapping, decoder: DecoderSignature, tolerance: float | None
) -> Verification:
    """Compare a prefill, and then single tokens with the caches that Paddle returned."""
    inputs, output_vars, results = mapping.inputs, [var for _, var in mapping.outputs], list[Verification]()
    profile, presents = INPUT_PROFILES[0]._replace(past_length=0), list[Array]()
    for step in range(1 + _DECODING_STEP_COUNT):
        arrays = list(generate_inputs(paddle.program, inputs, profile).values())
        for index, present in zip(decoder.cache_axes, presents):
            arrays[index] = present
        try:
            outputs = paddle.run({item.var: array for item, array in zip(inputs, arrays)}, output_vars)
        except InvalidInputError:
            if step:
                raise
            return _verify_data_set(paddle, onnx, mapping, None, tolerance)  # the model takes no empty cache
        result = _verify_data_set(paddle, onnx, mapping, {item.name: x for item, x in zip(inputs, arrays)}, tolerance)
        if not result.passed:
            stage = f"decoding step {step}" if step else "the prefill"
            return result._replace(notes=[*result.notes, f"The mismatch is in {stage}."])
        results.append(result)
        if not (presents := decoder.find_presents(arrays, [outputs[var] for var in output_vars]) or []):
            return _verify_data_set(paddle, onnx, mapping, None, tolerance)  # with generated caches instead
        past_length = presents[0].shape[next(iter(decoder.cache_axes.values()))]
        profile = profile._replace(length=1, seed=step + 1, past_length=past_length)
    result = max(results, key=_get_largest_error)
    note = f"A prefill and {_DECODING_STEP_COUNT} decoding steps pass. The errors above are the largest of them."
    return result._replace(notes=[*result.notes, note])


def _verify_data_set(
    paddle: PaddleRunner,
    onnx: OnnxRunner,
    mapping: TensorMapping,
    data: DataSet | None,
    relative_tolerance: float | None,
) -> Verification:
    runtime_version, is_16_bit = import_onnxruntime().__version__, onnx.is_16_bit
    tolerance = Tolerance(relative_tolerance or (FLOAT16_TOLERANCE if is_16_bit else TOLERANCE), is_16_bit)
    for feed in (
        _generate_feeds(paddle, mapping, bool(onnx.intermediate_names))
        if data is None
        else [load_inputs(data, mapping.inputs)]
    ):
        try:
            outputs, divergence, notes = DivergenceSearch(paddle, onnx, mapping, feed, tolerance).find_divergence()
        except InvalidInputError as error:
            shapes = ", ".join(f"{var.name} {list(array.shape)}" for var, array in feed.items())
            error_message = (
                f"{error}\nThe inputs were {shapes}. Give ones that suit the model, with --data or --input-shape."
            )
            continue
        inputs = [
            Tensor(model_input.name, str(model_input.dtype), [*feed[model_input.var].shape])
            for model_input in mapping.inputs
        ]
        passed = divergence is None and all(output.passed for output in outputs)
        results, model_outputs = [var for _, var in mapping.outputs], paddle.program.body.results
        if results != model_outputs and not (onnx.task_config and onnx.task_config.embeds_postprocessing):
            names = ", ".join(paddle.program.output_names)
            notes.append(f"The file's outputs are changed or reordered: the Paddle model's outputs are {names}.")
            # Callers read outputs by index. Only in paddlemap's exports can --outputs have changed the order.
            passed &= bool(onnx.intermediate_names) or Counter(results) != Counter(model_outputs)
        return Verification(
            passed, paddle.version, runtime_version, tolerance.relative, inputs, outputs, divergence, notes
        )
    raise PaddlemapError(error_message)


def _generate_feeds(
    paddle: PaddleRunner, mapping: TensorMapping, is_paddlemap_export: bool
) -> Iterator[dict[Var, Array]]:
    """Yield candidate inputs. A subgraph first gets the values that the whole model computes for its inputs."""
    program, fed_vars = paddle.program, [model_input.var for model_input in mapping.inputs]
    # Other converters' detectors support only batch size 1.
    profiles = INPUT_PROFILES if is_paddlemap_export else [profile._replace(batch=1) for profile in INPUT_PROFILES]
    if not {*fed_vars} <= {*program.body.args}:
        values = {}
        with suppress(PaddlemapError):  # Paddle may lack an operator outside the subgraph
            values = paddle.run(generate_inputs(program, get_declared_inputs(program), profiles[0]), fed_vars)
        if values and all(
            is_shape_compatible(values[model_input.var].shape, model_input.shape) for model_input in mapping.inputs
        ):
            yield {var: values[var] for var in fed_vars}
    for profile in profiles:
        yield generate_inputs(program, mapping.inputs, profile)

"""The inputs that a file is checked on."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from paddlemap.core.errors import PaddlemapError
from paddlemap.core.onnx_format.graph_protos import Tensor, get_metadata
from paddlemap.core.onnx_format.provenance import Provenance
from paddlemap.core.onnx_ir.graph import Graph, Value
from paddlemap.core.paddle_ir.lod import parse_lod_name
from paddlemap.core.paddle_ir.program import Var
from paddlemap.core.readers.onnx.model_file import OnnxFile
from paddlemap.core.tensors import dtypes
from paddlemap.core.tensors.dtypes import Array
from paddlemap.measurement.samples import load_samples
from paddlemap.options.groups import SampleOptions
from paddlemap.runtime_check.runners import NotCheckedError, Runner
from paddlemap.runtimes.models import Feed, read_signature
from paddlemap.verification.inputs import IMAGE_METADATA_NAMES, Input, InputProfile, generate_feed

_MAX_SAMPLE_COUNT = 16
_GENERATED_COUNT = 2
# The first two differ in every dimension. The others are for models that accept fewer inputs than they declare.
_PROFILES = (
    InputProfile(batch=2, height=160, width=192, length=24, min_value=-1),
    InputProfile(batch=1, height=128, width=96, length=16, min_value=-1, seed=1),
    InputProfile(batch=2, height=320, width=320, length=128, min_value=0, seed=2),
    InputProfile(batch=1, height=224, width=224, length=64, min_value=0, seed=3),
    InputProfile(batch=1, height=640, width=640, length=1, min_value=0, seed=4),
)
_BLANK_VALUES = (0, -1, 1, 255)
_ID_PRESERVING_OPS = (
    "Cast",
    "Concat",
    "Expand",
    "Flatten",
    "Reshape",
    "Slice",
    "Squeeze",
    "Transpose",
    "Unsqueeze",
    "Where",
)


class Case(NamedTuple):
    feed: Feed
    expected: list[Array]
    description: str


def create_cases(runner: Runner, graph: Graph, path: Path, options: SampleOptions, is_detector: bool) -> list[Case]:
    """Return inputs, the largest first, with the outputs of the reference. `path` is the file of `graph`."""
    samples = load_samples(path, options, max_batch_size=_MAX_SAMPLE_COUNT)
    try:
        runner.load_file(path, {})
    except PaddlemapError as error:
        raise NotCheckedError(f"There is no reference to compare with. {error}") from None
    if samples:
        feeds = samples.split_evenly(min(len(samples.loaders), _MAX_SAMPLE_COUNT))[0].iterate_feeds()
        cases = [Case(feed, runner.run_feed(feed), f"the sample {_format_shapes(feed)}") for feed in feeds]
    else:
        cases = _generate_cases(runner, graph, path)
    cases.sort(key=lambda case: -sum(array.size for array in case.feed.values()))
    if is_detector and not any(_has_no_detections(case.expected) for case in cases):
        cases += _find_blank_case(runner, cases[-1].feed)
    return cases


def _format_shapes(feed: Feed) -> str:
    return ", ".join(f"{name} {list(array.shape)}" for name, array in feed.items())


def _generate_cases(runner: Runner, graph: Graph, path: Path) -> list[Case]:
    cases, cases_with_nan, reason = list[Case](), list[Case](), ""
    try:
        for feed in _generate_feeds(graph, path):
            try:
                case = Case(feed, runner.run_feed(feed), f"the generated input {_format_shapes(feed)}")
            except PaddlemapError as error:
                reason = str(error)
                continue
            has_nan = any(np.isnan(array).any() for array in case.expected if is_float_array(array))
            (cases_with_nan if has_nan else cases).append(case)
            if len(cases) == _GENERATED_COUNT:
                break
    except PaddlemapError as error:
        reason = str(error)
    if not (cases or cases_with_nan):
        raise NotCheckedError(f"No generated input suits the model. To run it, give --data. {reason:.300}")
    return cases or cases_with_nan[-_GENERATED_COUNT:]


def is_float_array(array: object) -> bool:
    return isinstance(array, np.ndarray) and array.dtype.kind == "f"


def _generate_feeds(graph: Graph, path: Path) -> Iterator[Feed]:
    tensors, original_names = read_signature(path)[0], Provenance.read(get_metadata(OnnxFile(path).model)).renamed
    inputs = [_describe_input(tensor, original_names.get(tensor.name, tensor.name)) for tensor in tensors]
    values = {value.name: value for value in graph.inputs}
    row_counts = {item.var: _count_embedding_rows(graph, values[item.name]) for item in inputs if item.name in values}
    for profile in _PROFILES:
        arrays = generate_feed(inputs, profile, lambda var: row_counts.get(var, 0))
        yield {item.name: arrays[item.var] for item in inputs}


def _describe_input(tensor: Tensor, original_name: str) -> Input:
    if tensor.dtype not in dtypes.BY_NAME:
        raise PaddlemapError(f"The input {tensor.name} is {tensor.dtype}.")
    var = Var(original_name, dtypes.BY_NAME[tensor.dtype], None)
    var.is_lod = bool(parse_lod_name(original_name)[0])
    return Input(tensor.name, var, dtypes.BY_NAME[tensor.dtype], tensor.shape)


def _count_embedding_rows(graph: Graph, ids: Value) -> int:
    """Return the row count of the smallest table that `ids` indexes, or 0."""
    id_values, row_counts = {ids}, []
    for node in graph.walk():
        if node.op in _ID_PRESERVING_OPS and not id_values.isdisjoint(node.inputs[: 3 if node.op == "Where" else 1]):
            id_values.update(node.outputs)
        elif node.op == "Gather" and node.get_input(1) in id_values and (table := node.get_input(0)).is_constant:
            row_counts.append(table.known_size(node.attrs.get("axis", 0)))
    return min(row_counts, default=0)


def _has_no_detections(outputs: Sequence[Array]) -> bool:
    """Return True for an empty output, or for rows of static NMS that are all padding."""
    arrays = [array for array in outputs if isinstance(array, np.ndarray)]
    return any(not array.size or (array.ndim == 2 and (array[:, 0] == -1).all()) for array in arrays)


def _find_blank_case(runner: Runner, feed: Mapping[str, Array]) -> list[Case]:
    """Return a constant input on which the detector finds nothing, if there is one."""
    names = [
        name
        for name, array in feed.items()
        if (array.dtype.kind == "f" or array.dtype == np.uint8) and name.lower() not in IMAGE_METADATA_NAMES
    ]
    for value in _BLANK_VALUES:
        blank_feed = {**feed, **{name: np.full(feed[name].shape, value).astype(feed[name].dtype) for name in names}}
        try:
            if _has_no_detections(expected := runner.run_feed(blank_feed)):
                return [Case(blank_feed, expected, "an input with no detections")]
        except PaddlemapError:
            break
    return []

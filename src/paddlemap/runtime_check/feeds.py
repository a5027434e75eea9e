"""The inputs that a file is checked on."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from paddlemap.core.errors import PaddlemapError
from paddlemap.core.onnx_ir.graph import Graph
from paddlemap.core.tensors.dtypes import Array
from paddlemap.measurement.generated_samples import generate_feeds
from paddlemap.measurement.samples import load_samples
from paddlemap.options.groups import SampleOptions
from paddlemap.runtime_check.runners import NotCheckedError, Runner
from paddlemap.runtimes.models import Feed
from paddlemap.verification.inputs import IMAGE_METADATA_NAMES, InputProfile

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
        for feed in generate_feeds(graph, path, _PROFILES):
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

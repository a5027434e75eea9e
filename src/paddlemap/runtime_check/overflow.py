"""`--fp16` without samples: look for a tensor that exceeds float16's range and changes an output."""

from __future__ import annotations

from pathlib import Path

import numpy as np
import onnx
from onnx import TensorProto, helper

from paddlemap.core.tensors.dtypes import Array
from paddlemap.runtime_check.comparison import Reference
from paddlemap.runtime_check.feeds import Case, is_float_array
from paddlemap.runtimes.models import Feed
from paddlemap.verification.float16_rounding import find_tensors_of_type
from paddlemap.verification.inputs import IMAGE_METADATA_NAMES

_MAGNITUDES = (1, 10, 100, 1e3, 1e4, 1e5)
_OUTLIER_FACTOR = 100  # an unnormalized feature spreads over orders of magnitude


def find_overflow(path: Path, reference: Reference) -> str | None:
    """Describe the first overflow that makes the file `path` differ from `reference`."""
    runner = reference.runner
    cases = [*reference.cases, *_create_unnormalized_cases(reference)]
    reference = Reference(runner, reference.path, cases, reference.tolerance)
    for index, outputs in enumerate(runner.run_file(path, [case.feed for case in cases], rounds_float16=True)):
        if (mismatch := reference.find_mismatch(index, outputs)) is None:
            continue
        name = _find_infinite_tensor(reference, path, cases[index].feed)
        if name or _count_non_finite(outputs) > _count_non_finite(cases[index].expected):
            location = f"the tensor {name}" if name else "a tensor in a subgraph"
            return f"On {cases[index].description}, {location} exceeds 65504, and {mismatch}."
    return None


def _count_non_finite(outputs: list[Array]) -> int:
    return sum(int(np.count_nonzero(~np.isfinite(array))) for array in outputs if is_float_array(array))


def _create_unnormalized_cases(reference: Reference) -> list[Case]:
    """A model that hardly responds to features of size 1 expects larger ones. Return an input of their size.

    The range of an image is known, and integers are not scaled.
    """
    runner, feed = reference.runner, reference.cases[0].feed
    names = [
        name
        for name, array in feed.items()
        if is_float_array(array) and array.ndim < 4 and "mask" not in name.lower() and name not in IMAGE_METADATA_NAMES
    ]

    def scale_features(factor: float) -> Feed:
        return {**feed, **{name: np.asarray(feed[name] * factor, feed[name].dtype) for name in names}}

    def is_responsive(magnitude: float) -> bool:
        outputs = zip(runner.run_feed(scale_features(magnitude)), baseline)
        return any(not reference.tolerance.compare("", a, b).passed for a, b in outputs if isinstance(a, np.ndarray))

    if not names:
        return []
    (baseline,) = runner.run_file(reference.path, [scale_features(0)])
    if (magnitude := next(filter(is_responsive, _MAGNITUDES), 1)) <= 10:
        return []
    feed = scale_features(magnitude * _OUTLIER_FACTOR)
    description = f"inputs up to {magnitude * _OUTLIER_FACTOR:g} (the model responds only from about {magnitude:g} on)"
    return [Case(feed, runner.run_feed(feed), description)]


def _find_infinite_tensor(reference: Reference, path: Path, feed: Feed) -> str | None:
    """Return the first float16 tensor of the main graph that holds +infinity, or -infinity that no mask put there."""
    model = onnx.load(path, load_external_data=False)
    graph, float16_names = model.graph, find_tensors_of_type(model, TensorProto.FLOAT16)
    names = [name for node in graph.node if node.op_type != "Where" for name in node.output if name in float16_names]
    del graph.output[:]
    for name in names:
        graph.node.append(helper.make_node("Cast", [name], [f"{name}/float32"], to=TensorProto.FLOAT))
        graph.node.append(helper.make_node("Abs", [f"{name}/float32"], [f"{name}/magnitude"]))
        graph.node.append(helper.make_node("ReduceSum", [f"{name}/magnitude"], [f"{name}/sum"], keepdims=0))
        graph.output.append(helper.make_tensor_value_info(f"{name}/sum", TensorProto.FLOAT, []))
    path.with_name("ranges.onnx").write_bytes(model.SerializeToString())
    (sums,) = reference.runner.run_file(path.with_name("ranges.onnx"), [feed], rounds_float16=True) if names else [[]]
    return next((name for name, total in zip(names, sums) if not np.isfinite(total)), None)

"""Run random programs on each target's runtime, and compare the results with ONNX Runtime's.

    python scripts/fuzz_runtimes.py mnn opencv --count 1000 [--seed 0] [--step pool --step pad]

Each program is optimized for the target, and one session runs it three times, with other sizes for each dynamic
dimension. A program that crashes the runtime or gives other values is reduced to the fewest steps that still do, and
printed with its seed. Exits with 1 if there is one; a refusal is not a failure.
"""

from __future__ import annotations

import argparse
import importlib
import os
import sys
import tempfile
from collections import Counter
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
from random_programs import STEP_NAMES, Program, create_inputs, create_program, serialize_program
from toolchains import INVALID, OK, REFUSED, TOOLCHAINS, WRONG, Result, run_in_child_process

import paddlemap
from paddlemap.core.tensors.dtypes import Array
from paddlemap.runtimes.loading import Model, load_model

SKIPPED = "skipped"
STATIC_TARGETS = ("ncnn", "tensorrt-rtx")  # their programs have no dynamic dimension
TOLERANCE = 1e-3  # relative to the largest expected magnitude, or to 1
_INPUT_NOISE = 3e-6  # relative; a run whose result changes with it is ill-conditioned


def describe_difference(actual: Array, expected: Array, tolerance: float = TOLERANCE) -> str:
    if actual.shape != expected.shape and not actual.size == expected.size == 1:
        return f"expected shape {expected.shape}, actual {actual.shape}"
    with np.errstate(invalid="ignore"):  # an infinite result gives NaN, which is a difference
        error = np.abs(actual - expected).max()
    return "" if error <= tolerance * max(np.abs(expected).max(), 1) else f"maximum error {error:.3g}"


def compute_reference_runs(model: bytes, inputs: Sequence[Array]) -> list[tuple[Array, Array]]:
    """Return the input and output of each run that is valid, finite and well-conditioned on ONNX Runtime."""
    options, runs = onnxruntime.SessionOptions(), []
    options.log_severity_level, options.intra_op_num_threads = 4, 1
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    for x in inputs:
        noise = np.random.default_rng(0).choice(np.float32([-_INPUT_NOISE, _INPUT_NOISE]), x.shape)
        try:
            session = onnxruntime.InferenceSession(model, options)
            y, *perturbed_outputs = (session.run(None, {"x": x * (1 + sign * noise)})[0] for sign in (0, 1, -1))
        except Exception:  # ONNX Runtime's exceptions have no common subclass of Exception
            continue
        if y.size and not any(describe_difference(output, y, TOLERANCE / 4) for output in perturbed_outputs):
            runs.append((x, y))
    return runs


def optimize_model(source_path: Path, path: Path, target: str, disabled_passes: Sequence[str] = ()) -> object:
    return paddlemap.optimize(source_path, path, target=target, disable_pass=disabled_passes, check=False)


def check_program(
    program: Program,
    target: str,
    optimize: Callable[[Path, Path, str], object] = optimize_model,
    load: Callable[[Path, dict[str, Array]], Model] | None = None,
) -> Result:
    """`optimize` writes the file for the target. `load` takes it and an example of its inputs, and returns a model."""
    model = serialize_program(program)
    if not (runs := compute_reference_runs(model, create_inputs(program))):
        return Result(SKIPPED)
    with tempfile.TemporaryDirectory() as directory:
        source_path, path = Path(directory, "source.onnx"), Path(directory, "model.onnx")
        source_path.write_bytes(model)
        try:
            optimize(source_path, path, target)
        except paddlemap.PaddlemapError as error:
            return Result(REFUSED, " ".join(str(error).splitlines()[1:2]).strip())
        except Exception as error:
            return Result(INVALID, f"optimize raised {error!r}")

        def compare_runs() -> Result:
            os.chdir(directory)
            run_model = load(path, {"x": runs[0][0]}) if load else load_model(path, target, thread_count=1)
            for x, expected in runs:
                if difference := describe_difference(run_model({"x": x})[0], expected):
                    return Result(WRONG, f"input shape {x.shape}: {difference}")
            return Result(OK)

        return run_in_child_process(compare_runs, timeout_seconds=60)


def reduce_program(program: Program, result: Result, check: Callable[[Program], Result]) -> tuple[Program, Result]:
    """Remove each step, and then the dynamic dimensions, as long as the program still fails."""

    def try_candidate(candidate: Program) -> None:
        nonlocal program, result
        if (candidate_result := check(candidate)).verdict in (WRONG, INVALID):
            program, result = candidate, candidate_result

    for step in reversed(program.steps):
        try_candidate(program._replace(steps=tuple(other for other in program.steps if other != step)))
    try_candidate(program._replace(shapes=program.shapes[:1]))
    return program, result


def format_program(program: Program) -> str:
    """Format the nodes, with the value of each small constant and the shape of every other."""
    graph = onnx.load_from_string(serialize_program(program)).graph
    arrays = {tensor.name: onnx.numpy_helper.to_array(tensor) for tensor in graph.initializer}
    labels = {
        name: str(array.tolist()) if array.dtype.kind != "f" or array.size == 1 else f"float{list(array.shape)}"
        for name, array in arrays.items()
    }
    lines = [f"x: {', '.join(map(str, dict.fromkeys(program.shapes)))}"]
    for node in graph.node:
        attrs = [f"{attribute.name}={onnx.helper.get_attribute_value(attribute)}" for attribute in node.attribute]
        arguments = [*(labels.get(name, name) for name in node.input), *attrs]
        lines.append(f"{', '.join(node.output)} = {node.op_type}({', '.join(arguments)})")
    return "\n".join(f"    {line}" for line in lines)


def fuzz_target(
    target: str, seeds: range, step_names: Sequence[str], disabled_passes: Sequence[str]
) -> Counter[Result]:
    """Print each failing program, and return how often each result occurred."""
    for module in TOOLCHAINS[target].modules:
        importlib.import_module(module)
    results = Counter[Result]()
    check = partial(check_program, target=target, optimize=partial(optimize_model, disabled_passes=disabled_passes))
    for seed in seeds:
        program = create_program(seed, target not in STATIC_TARGETS, step_names)
        result = check(program)
        if result.verdict in (WRONG, INVALID):
            program, result = reduce_program(program, result, check)
            print(f"{result.verdict} {target} seed {seed}: {result.reason[-200:]}", flush=True)
            print(format_program(program), flush=True)
        results[result] += 1
    return results


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("targets", nargs="+", choices=[name for name in TOOLCHAINS if name != "tensorrt-rtx"])
    parser.add_argument("--count", type=int, default=1000, help="the number of programs for each target")
    parser.add_argument("--seed", type=int, default=0, help="the seed of the first program")
    parser.add_argument("--step", action="append", default=[], choices=STEP_NAMES, help="use only these steps")
    parser.add_argument("--disable-pass", action="append", default=[], help="tells whether a pass is still needed")
    parser.add_argument("--list-refusals", action="store_true", help="print how often each cause of a refusal occurs")
    args = parser.parse_args()
    failure_count = 0
    for target in args.targets:
        results = fuzz_target(target, range(args.seed, args.seed + args.count), args.step, args.disable_pass)
        for result, count in results.most_common():
            if args.list_refusals and result.verdict == REFUSED:
                print(f"{count:6} {result.reason}")
        counts = Counter(result.verdict for result in results.elements())
        print(f"{target}:", ", ".join(f"{counts[name]} {name}" for name in (OK, REFUSED, SKIPPED, WRONG, INVALID)))
        failure_count += counts[WRONG] + counts[INVALID]
    return int(failure_count > 0)


if __name__ == "__main__":
    sys.exit(main())

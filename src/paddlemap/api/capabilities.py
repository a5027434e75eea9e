"""`measure-target`: write the capability table of a target's toolchain."""

from __future__ import annotations

import json
from collections.abc import Sequence
from contextlib import ExitStack
from pathlib import Path

from paddlemap.api.options import MeasureTargetOptions
from paddlemap.compiler.plan import create_plan
from paddlemap.compiler.sources import open_source
from paddlemap.core.errors import InvalidOptionError, PaddlemapError
from paddlemap.core.files.paths import PathLike
from paddlemap.core.files.small_files import write_file
from paddlemap.core.targets.capabilities import read_table
from paddlemap.runtime_check.capabilities import CapabilityMeter
from paddlemap.runtime_check.runners import NotCheckedError, create_reference_runner, create_runner


def measure_target(models: Sequence[PathLike], path: Path, options: MeasureTargetOptions) -> CapabilityMeter:
    """Measure `models`, or else ONNX's test cases, and merge the results into the table at `path`."""
    options.check_requirements()
    plan = create_plan(options)
    if not plan.target.runtime:
        raise InvalidOptionError(f"The target {plan.target.name} has no `runtime` to measure. Name one with --target.")
    statuses = read_table(path) if path.exists() else {}
    try:
        with ExitStack() as stack:
            runner = stack.enter_context(create_runner(plan.target, plan.plugins))
            meter = CapabilityMeter(plan, runner, stack.enter_context(create_reference_runner()))
            for model in models:
                options.progress(f"measuring {model}")
                with open_source(model, None) as source:
                    meter.measure_model(source, options)
            if not models:
                meter.measure_standard_cases(options.progress)
    except NotCheckedError as error:
        raise PaddlemapError(str(error)) from None
    for op, measured_statuses in meter.statuses.items():
        statuses[op] = statuses.get(op, {}) | measured_statuses
    write_file(path, json.dumps({"toolchain": runner.name, "operators": statuses}, indent=1, sort_keys=True).encode())
    return meter

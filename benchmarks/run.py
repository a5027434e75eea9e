"""Time paddlemap beside its peers, and check every output against Paddle's. Needs `uv` on PATH.

    python benchmarks/run.py                                   # every section
    python benchmarks/run.py conversion -k resnet50
    python benchmarks/run.py runtime -k trained --engines onnxruntime --threads 1
    python benchmarks/run.py cache                             # only export with the peers, for later runs
    python benchmarks/run.py report --markdown tables.md --svg chart.svg

The exit status is 1 when paddlemap failed or computed something else than Paddle; a missed target is only printed.
"""

from __future__ import annotations

import argparse
import importlib
import json
import os
import platform
import subprocess
import sys
from pathlib import Path

import environments
import report

SECTIONS = ("conversion", "runtime", "pages", "ocr", "scale", "commands")
ENGINES = ("onnxruntime", "openvino")


def parse_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    add_argument = parser.add_argument
    add_argument("sections", nargs="*", help=f"{', '.join(SECTIONS)} (default: all), cache or report")
    add_argument(
        "-k", action="append", default=[], metavar="TEXT", help="only models with this in SUITE/NAME; repeatable"
    )
    add_argument(
        "--envs", type=Path, default=Path.home() / ".cache/paddlemap-benchmarks", help="for environments and caches"
    )
    add_argument("--conformance", type=Path, default=environments.SOURCE.parent / "shared/conformance")
    add_argument("--repeats", type=int, default=3, help="runs of each timed process; the median counts (default: 3)")
    add_argument("--engines", nargs="+", choices=ENGINES, default=ENGINES)
    add_argument("--threads", nargs="+", type=int, default=[1, 2])
    add_argument(
        "--budget", type=float, default=6, help="seconds for a zoo model, over all engines and threads (default: 6)"
    )
    add_argument("--exports", nargs="+", choices=report.EXPORT_TITLES, default=list(report.EXPORT_TITLES))
    add_argument("--tune-timeout", type=float, default=10, help="seconds to tune a zoo model (default: 10)")
    add_argument("--no-install", action="store_true", help="time the paddlemap that the last run installed")
    add_argument("--stand-in", action="store_true", help="time paddle2onnx in paddlemap's place, which shows the noise")
    add_argument("--json", type=Path, help="results; a run replaces the sections it ran (default: ENVS/results.json)")
    add_argument("--markdown", type=Path, help="write the results as tables")
    add_argument("--svg", type=Path, help="write the results as a chart")
    options = parser.parse_args()
    if unknown := set(options.sections) - {*SECTIONS, "cache", "report"}:
        parser.error(f"no such section: {', '.join(sorted(unknown))}")
    options.sections = options.sections or SECTIONS
    options.measured = [name for name in options.sections if name != "report"]
    options.envs, options.conformance = options.envs.resolve(), options.conformance.resolve()
    options.json = options.json or options.envs / "results.json"
    if options.measured and not (options.conformance / "cases.py").exists():
        parser.error(f"{options.conformance} has no cases.py; name the conformance directory with --conformance")
    if not options.measured and not options.json.exists():
        parser.error(f"{options.json} does not exist; run a section first")
    return options


def describe_machine() -> str:
    lines = Path("/proc/cpuinfo").read_text().splitlines()
    cpu = next((line.split(":")[1].strip() for line in lines if line.startswith("model name")), platform.machine())
    return f"{cpu}, {os.cpu_count()} cores, Python {platform.python_version()}"


def run_sections(options: argparse.Namespace) -> bool:
    """Run the selected sections and save their results. Return True if paddlemap never failed."""
    sys.path.insert(0, str(options.conformance.resolve()))
    from bench import Bench

    bench, all_passed = Bench(options), True
    for name in options.measured:
        if name == "cache":
            for case in bench.list_cases():
                print(case.name, bench.get_peer_export(case)[1] or "ok", flush=True)
            continue
        rows = list(importlib.import_module(name).run_benchmark(bench))
        section = {"machine": describe_machine(), "stand_in": options.stand_in, "rows": rows}
        saved_results = json.loads(options.json.read_text()) if options.json.exists() else {}
        options.json.write_text(json.dumps({**saved_results, name: section}, indent=1))
        print(report.render_markdown({name: section}), flush=True)
        all_passed &= not any(row.get("error") for row in rows)
    return all_passed


def main() -> int:
    options = parse_options()
    os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
    paddlemap_environment = options.envs / "paddlemap"
    if options.measured and Path(sys.prefix) != paddlemap_environment:
        environments.install_environments(options.envs, reinstall=not options.no_install)
        return subprocess.run([paddlemap_environment / "bin/python", __file__, *sys.argv[1:]]).returncode
    all_passed = run_sections(options) if options.measured else True
    if "report" in options.sections:
        print(report.render_markdown(json.loads(options.json.read_text())))
    for path, render in ((options.markdown, report.render_markdown), (options.svg, report.render_chart)):
        if path:
            path.write_text(render(json.loads(options.json.read_text())))
    return int(not all_passed)


if __name__ == "__main__":
    sys.exit(main())

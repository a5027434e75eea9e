"""Saved results as Markdown tables and as an SVG chart, beside their targets."""

from __future__ import annotations

import html
import math
import statistics
from collections.abc import Callable, Iterable, Iterator
from typing import Any

Row = dict[str, Any]
ZOO_MEAN, ZOO_WORST = "zoo, geometric mean", "zoo, worst"
EXPORT_TITLES = {
    "default": "default export",
    "target": "--target",
    "tuned": "--target --tune",
    "int8": "quantize, unguarded",
    "guarded_int8": "quantize, 99.5% identical",
    "peer_slim": "paddle2onnx + onnxslim",
    "peer_int8": "paddle2onnx + ORT quantizer",
    "paddle": "Paddle Inference",
}
_DET, _REC = "trained/ppocrv4_det.legacy", "trained/ppocrv4_rec.legacy"
# On ONNX Runtime with one thread. With VNNI, the zoo's int8 target is 2.0.
RUNTIME_TARGETS = {
    "default": {ZOO_WORST: 0.97},
    "target": {ZOO_WORST: 0.97},
    "tuned": {_DET: 2.0, _REC: 1.5, ZOO_MEAN: 1.3, ZOO_WORST: 1.0},
    "int8": {ZOO_MEAN: 1.4},
    "guarded_int8": {_REC: 2.0},
}
PAGES_TARGET = 2.5
TARGETED_SETTING = ("onnxruntime", 1)
MIN_NOISE = 0.03


def render_markdown(results: dict[str, Row]) -> str:
    tables = {
        "conversion": _format_conversion,
        "runtime": _format_runtime,
        "pages": _format_pages,
        "ocr": _format_ocr,
        "scale": _format_scale,
        "commands": _format_commands,
    }
    lines = []
    for name, section in results.items():
        stand_in = " paddle2onnx stands in for paddlemap." if section["stand_in"] else ""
        lines += [f"## {name.capitalize()}", "", f"{section['machine']}.{stand_in}", "", *tables[name](section["rows"])]
    return "\n".join(lines)


def _format_table(header: str, rows: Iterable[list[str]]) -> list[str]:
    table_cells = [header.split("|"), ["---"] * (header.count("|") + 1), *rows]
    return [*("| " + " | ".join(cell.replace("|", "\\|") for cell in row) + " |" for row in table_cells), ""]


def _format_with_target(
    row: Row, value: float, text: str, *, minimum: float | None = None, maximum: float | None = None
) -> str:
    """Format a value with its target, if any. A failed run has no values."""
    if row.get("error"):
        return "failed"
    if minimum:
        return f"{text} (≥ {minimum:g}: {'met' if value >= minimum else 'MISSED'})"
    if maximum:
        return f"{text} (≤ {maximum:g}: {'met' if value <= maximum else 'MISSED'})"
    return text


def _format_measurement(row: Row) -> list[str]:
    seconds = _format_with_target(row, row["seconds"], f"{row['seconds']:.3f}", maximum=row.get("max_seconds"))
    return [seconds, _format_with_target(row, row["mib"], f"{row['mib']:.0f}", maximum=row.get("max_mib"))]


def _format_conversion(rows: list[Row]) -> list[str]:
    def format_cells(row: Row, name: str, peer: Row) -> list[str]:
        ratio = peer["seconds"] / row["seconds"] if row["seconds"] else 0
        errors = [
            f"{converter}: {run['error']}" for converter, run in (("paddlemap", row), (name, peer)) if run["error"]
        ]
        speedup = _format_with_target(row, ratio, f"{ratio:.2f}x", minimum=peer["target"])
        peer_cells = [name, f"{peer['seconds']:.3f}", f"{peer['mib']:.0f}"]
        return [row["model"], *_format_measurement(row), *peer_cells, speedup, "; ".join(errors) or "match"]

    body = (format_cells(row, *peer) for row in rows for peer in row["peers"].items())
    return _format_table("Model|Seconds|Peak MiB|Peer|Its seconds|Its MiB|Speed-up|Outputs", body)


def _format_scale(rows: list[Row]) -> list[str]:
    def format_growth(row: Row) -> str:
        return (
            _format_with_target(row, row["growth"], f"{row['growth']:.1f}x", maximum=row["max"])
            if "growth" in row
            else ""
        )

    body = ([row["model"], *_format_measurement(row), format_growth(row), row["error"] or "match"] for row in rows)
    return _format_table("Model|Seconds|Peak MiB|Growth|Outputs", body)


def _format_commands(rows: list[Row]) -> list[str]:
    body = ([f"`{row['command']}`", row["model"], *_format_measurement(row), row["error"] or "ok"] for row in rows)
    return _format_table("Command|Model|Seconds|Peak MiB|Result", body)


def _compute_speedup(row: Row, export: str) -> float | None:
    peer, export_result = row["exports"]["peer"], row["exports"].get(export, {})
    return float(peer["ms"] / export_result["ms"]) if "ms" in peer and "ms" in export_result else None


def _list_zoo_speedups(rows: list[Row], export: str) -> list[float]:
    return [ratio for row in rows if row["model"].startswith("zoo/") and (ratio := _compute_speedup(row, export))]


def _filter_by_setting(rows: list[Row], setting: tuple[str, int]) -> list[Row]:
    return [row for row in rows if (row["engine"], row["threads"]) == setting]


def _format_pages(rows: list[Row]) -> list[str]:
    def format_cells(row: Row) -> list[str]:
        if error := row.get("error"):
            return [row["models"], "", "", error]
        target = PAGES_TARGET if row is not rows[0] and row["identical_lines"] == row["lines"] else None
        speedup = _format_with_target(row, row["speedup"], f"{row['speedup']:.2f}x", minimum=target)
        return [row["models"], f"{row['seconds']:.2f}", speedup, f"{row['identical_lines']} of {row['lines']}"]

    return _format_table("Models|Seconds for a page|Speed-up|Identical lines", map(format_cells, rows))


def _format_ocr(rows: list[Row]) -> list[str]:
    def format_pages(row: Row) -> list[str]:
        if error := row.get("error"):
            return [row["pages"], error]
        is_total, names = row["pages"] == "all", ("paddlemap", "RapidOCR")
        errors = [f"{row[f'{x} errors']} ({row[f'{x} errors'] / (row['characters'] or 1):.2%})" for x in names]
        errors[0] += f" ({'met' if row['paddlemap errors'] <= row['RapidOCR errors'] else 'MISSED'})" * is_total
        seconds = [f"{row[f'{name} seconds'] / row['page_count']:.2f}" for name in names]
        ratio = row["RapidOCR seconds"] / row["paddlemap seconds"]
        speedup = _format_with_target(row, ratio, f"{ratio:.2f}x", minimum=PAGES_TARGET if is_total else None)
        arena_ratio = row["RapidOCR with arena seconds"] / row["paddlemap seconds"]
        return [row["pages"], str(row["characters"]), *errors, *seconds, speedup, f"{arena_ratio:.2f}x"]

    header = "Pages|Characters|Errors|RapidOCR's|Seconds for a page|RapidOCR's|Speed-up|With its memory arena on"
    tables = ([str(x["line_count"]), *_format_measurement(x), x["error"] or "ok"] for x in rows if "line_count" in x)
    return [
        *_format_table(header, (format_pages(row) for row in rows if "pages" in row)),
        *_format_table("Lines on a page|Seconds|Peak MiB|Result", tables),
    ]


def _format_runtime(rows: list[Row]) -> Iterator[str]:
    for setting in dict.fromkeys((row["engine"], row["threads"]) for row in rows):
        setting_rows = _filter_by_setting(rows, setting)
        targets = {
            export: RUNTIME_TARGETS.get(export, {}) if setting == TARGETED_SETTING else {}
            for export in EXPORT_TITLES
            if any(export in row["exports"] for row in setting_rows)
        }
        body = []
        for row in setting_rows:
            peer = row["exports"]["peer"]
            cells = [_format_runtime_cell(row, export, targets[export].get(row["model"])) for export in targets]
            body.append([row["model"], f"failed: {peer['error']}" if peer["error"] else f"{peer['ms']:.2f}", *cells])
        ratios = {export: _list_zoo_speedups(setting_rows, export) for export in targets}
        for title, aggregate in ((ZOO_MEAN, statistics.geometric_mean), (ZOO_WORST, min)):
            cells = [_format_zoo_cell(ratios[export], aggregate, targets[export].get(title)) for export in targets]
            body += [[title, "", *cells]] * any(cells)
        yield from (f"### {setting[0]}, threads: {setting[1]}", "")
        yield from _format_table("|".join(["Model", "paddle2onnx, ms", *map(EXPORT_TITLES.get, targets)]), body)


def _format_runtime_cell(row: Row, export: str, target: float | None) -> str:
    if export not in row["exports"]:
        return ""
    export_result, ratio = row["exports"][export], _compute_speedup(row, export)
    if ratio is None:
        return f"failed: {export_result['error']}" if export_result["error"] else f"{export_result['ms']:.2f} ms"
    noise = max(MIN_NOISE, export_result["spread"], row["exports"]["peer"]["spread"])
    return _format_with_target(export_result, ratio, f"{ratio:.2f}x", minimum=target) + (
        f" SLOWER (noise {noise:.0%})" * (ratio < 1 - noise)
    )


def _format_zoo_cell(ratios: list[float], aggregate: Callable[[list[float]], float], target: float | None) -> str:
    if not ratios:
        return ""
    return _format_with_target({}, aggregate(ratios), f"{aggregate(ratios):.2f}x of {len(ratios)}", minimum=target)


def _list_bars(results: dict[str, Row]) -> Iterator[tuple[str, float]]:
    for row in results.get("conversion", {}).get("rows", []):
        for name, peer in row["peers"].items():
            if not row["error"]:
                note = " (its output fails)" if peer["error"] else ""
                yield f"Converting {row['model']}, against {name}{note}", peer["seconds"] / row["seconds"]
    rows = _filter_by_setting(results.get("runtime", {}).get("rows", []), TARGETED_SETTING)
    for export in ("default", "tuned", "int8"):
        label = EXPORT_TITLES[export]
        for row in rows:
            if row["model"].startswith("trained/") and (ratio := _compute_speedup(row, export)):
                yield f"Running {row['model']}, {label}", ratio
        if ratios := _list_zoo_speedups(rows, export):
            yield f"Running the {ZOO_MEAN} of {len(ratios)}, {label}", statistics.geometric_mean(ratios)


def render_chart(results: dict[str, Row]) -> str:
    """Render speedups as bars on a logarithmic axis. Right of the line, paddlemap is faster."""
    bars = list(_list_bars(results))
    logs = [math.log(ratio) for _, ratio in bars]
    low, high = min([0, *logs]), max([1, *logs])
    unit, height = 340 / (high - low), 50 + 22 * len(bars)
    zero = 490 - low * unit
    parts = [
        f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 900 {height}" font-family="sans-serif" font-size="12">',
        f'<rect width="900" height="{height}" fill="white"/>',
        '<text x="10" y="20" font-weight="bold">Times faster than the peer (logarithmic). '
        "Running: ONNX Runtime, one thread, against paddle2onnx's export</text>",
    ]
    for index, ((label, ratio), log) in enumerate(zip(bars, logs)):
        y, end, color = 38 + 22 * index, zero + log * unit, "#2a6fbb" if ratio >= 1 else "#d1603d"
        parts += [
            f'<text x="480" y="{y + 12}" text-anchor="end">{html.escape(label)}</text>',
            f'<rect x="{min(zero, end):.1f}" y="{y}" width="{abs(end - zero):.1f}" height="16" fill="{color}"/>',
            f'<text x="{max(zero, end) + 5:.1f}" y="{y + 12}">{ratio:.2f}x</text>',
        ]
    return "\n".join([*parts, f'<path d="M{zero:.1f} 32V{height - 8}" stroke="#444"/>', "</svg>", ""])

"""Type checkers know every ONNX operator, and every keyword of the API."""

import runpy
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[3]
PLUGIN = """
import paddlemap
from paddlemap import Builder, Value

def convert(g: Builder, x: Value) -> Value:
    values, _ = g.TopK(x, 1, axis=0)
    g.AnyMisspelling(x)  # error
    g.Softmax(x, axes=1)  # error
    g.LeakyRelu(x, alpha="a")  # error
    return g.ReduceMean(values, axes=[0], keepdims=False) + g.Split(x, axis=0, outputs=2)[0]

size: int = len(paddlemap.export("model", opset=13))
opset: int = paddlemap.export("model", path="model.onnx", inputs=["x"], plugins="plugin.py").opset
paddlemap.export("model", "model.onnx", opset="13")  # error
paddlemap.verify("model", "model.onnx", fp16=True)  # error
"""


def test_operator_stub_is_current():
    script = runpy.run_path(str(ROOT / "scripts" / "generate_operator_stubs.py"))
    assert script["STUB_PATH"].read_text("utf-8") == script["generate_stub"]()


def test_mypy_rejects_unknown_operators_attributes_and_keywords(monkeypatch):
    mypy_api = pytest.importorskip("mypy.api")
    monkeypatch.chdir(ROOT)
    monkeypatch.setenv("MYPYPATH", "src")
    report, _, _ = mypy_api.run(["--config-file=", "--strict", "--follow-imports=silent", "--command", PLUGIN])
    actual_lines = {int(line.split(":")[1]) for line in report.splitlines() if ": error:" in line}
    assert actual_lines == {number for number, line in enumerate(PLUGIN.split("\n"), 1) if "# error" in line}, report

"""Verify a model with a real C++ operator."""

import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import paddlemap
from paddlemap import PaddlemapError

EXAMPLE = Path(__file__).parents[2] / "examples" / "plugin"
PLUGIN = str(EXAMPLE / "example_mappers.py")
# In a process of its own, since Paddle cannot unload an operator.
SCRIPT = """
import sys
import paddle
import paddlemap
from paddle.utils.cpp_extension import load

module = load("kernels", [sys.argv[1]], extra_cxx_cflags=["-O0", "-g0"], build_directory="build")

class Network(paddle.nn.Layer):
    def __init__(self):
        super().__init__()
        self.linear = paddle.nn.Linear(4, 4)

    def forward(self, x):
        return module.scaled_tanh(self.linear(x), 1.5) + 1

spec = [paddle.static.InputSpec([None, 4], "float32", "x")]
assert paddlemap.export(Network(), "layer.onnx", input_spec=spec, plugins=sys.argv[2], verify=True).verification.passed
paddle.jit.save(Network(), "model", spec)
"""
pytestmark = pytest.mark.skipif(sys.platform != "linux" or not shutil.which("g++"), reason="needs g++ on Linux")


def test_verify_loads_the_library_and_rejects_a_wrong_mapper(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("build").mkdir()
    Path("script.py").write_text(SCRIPT)
    subprocess.run([sys.executable, "script.py", EXAMPLE / "scaled_tanh.cc", PLUGIN], check=True)
    library = next(Path("build").rglob("kernels.so"))
    assert paddlemap.export("model", "m.onnx", plugins=PLUGIN, verify=True, custom_op_library=library).verification
    with pytest.raises(PaddlemapError, match=r"custom operator scaled_tanh.*--custom-op-library"):
        paddlemap.verify("model", "m.onnx")
    Path("wrong.py").write_text(Path(PLUGIN).read_text().replace("g.Tanh(x) * alpha", "g.Tanh(x * alpha)"))
    paddlemap.export("model", "wrong.onnx", plugins="wrong.py")
    assert paddlemap.verify("model", "wrong.onnx", custom_op_library=library).divergence.op == "scaled_tanh"

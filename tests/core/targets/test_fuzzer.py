"""Short seeded runs of scripts/fuzz_runtimes.py."""

import importlib.util
import re
import subprocess
import sys
from pathlib import Path

import pytest

SCRIPTS_DIRECTORY = Path(__file__).parents[3] / "scripts"
pytestmark = pytest.mark.skipif(sys.platform == "win32", reason="the fuzzer forks")


def run_fuzzer(target, module, *arguments):
    if not importlib.util.find_spec(module):
        pytest.skip(f"{module} is not installed")
    command = [sys.executable, SCRIPTS_DIRECTORY / "fuzz_runtimes.py", target, *arguments]
    return subprocess.run(command, capture_output=True, text=True, check=False)


@pytest.mark.parametrize(("target", "module"), [("opencv", "cv2"), ("mnn", "MNN"), ("openvino", "openvino")])
def test_random_programs_match_onnx_runtime(target, module):
    process = run_fuzzer(target, module, "--count", "30")
    assert process.returncode == 0, process.stdout + process.stderr
    assert int(re.search(r"(\d+) ok", process.stdout)[1]) >= 25


def test_fuzzer_finds_the_fault_of_a_disabled_pass():
    process = run_fuzzer("mnn", "MNN", "--count", "4", "--step", "softmax", "--disable-pass", "shift_inner_softmax")
    assert process.returncode == 1
    assert "wrong mnn seed" in process.stdout

"""The OCR guide's programs print a page's text. `.ci/install_javascript` installs what the last two need."""

import functools
import http.server
import os
import queue
import re
import shutil
import subprocess
import sys
import threading
from pathlib import Path

import pytest
from PIL import Image

import paddlemap
from tests import ocr_models

ROOT = Path(__file__).resolve().parents[1]
NODE_MODULES = ROOT / "build/javascript/node_modules"
TIMEOUT_SECONDS = 120
CHROMIUM_FLAGS = """--headless --disable-gpu --disable-quic --no-first-run --disable-background-networking
    --disable-component-update --disable-sync""".split()
REPORT_RESULT = """<script>
const report = body => fetch("/", { method: "POST", body }), output = document.querySelector("pre");
output.textContent = "pending"; // so that an empty result is a mutation too
new MutationObserver(() => report(output.textContent)).observe(output, { childList: true });
addEventListener("error", event => report(event.message));
addEventListener("unhandledrejection", event => report(String(event.reason)));
</script>"""


def write_programs(directory):
    guide = (ROOT / "docs/guide-ocr.md").read_text("utf-8")
    for program, name in re.findall(r"^```\w+\n(\S+ (read_page\.\w+).*?)^```$", guide, re.MULTILINE | re.DOTALL):
        (directory / name).write_text(program + REPORT_RESULT * name.endswith(".html"), "utf-8")
    if NODE_MODULES.exists():
        (directory / "node_modules").symlink_to(NODE_MODULES)


def run_command(directory, *command):
    completed = subprocess.run(command, cwd=directory, capture_output=True, encoding="utf-8", timeout=TIMEOUT_SECONDS)
    assert completed.returncode == 0, completed.stderr
    return completed.stdout


def run_python(directory):
    return run_command(directory, sys.executable, "-X", "utf8", "read_page.py")


def run_node(directory):
    if not (shutil.which("node") and (NODE_MODULES / "onnxruntime-node").exists()):
        pytest.skip("Node.js or onnxruntime-node is not installed")
    return run_command(directory, "node", "read_page.mjs")


def run_browser(directory):
    if not (shutil.which("chromium") and (NODE_MODULES / "onnxruntime-web").exists()):
        pytest.skip("Chromium or onnxruntime-web is not installed")
    results = queue.Queue()

    class Handler(http.server.SimpleHTTPRequestHandler):
        def do_POST(self):
            results.put(self.rfile.read(int(self.headers["Content-Length"])).decode())

    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), functools.partial(Handler, directory=directory)) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        flags = [*CHROMIUM_FLAGS, f"--user-data-dir={directory / 'profile'}"]
        flags += ["--no-sandbox"] * (hasattr(os, "geteuid") and os.geteuid() == 0)
        url = f"http://127.0.0.1:{server.server_port}/read_page.html"
        with subprocess.Popen(["chromium", *flags, url]) as browser:
            try:
                return results.get(timeout=TIMEOUT_SECONDS)
            finally:
                browser.terminate()
                server.shutdown()


@pytest.fixture(scope="module")
def directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("guide")
    paddlemap.export_ocr(**ocr_models.write_models(directory), path=directory / "ocr.onnx")
    Image.fromarray(ocr_models.draw_page(5)[0]).save(directory / "page.png")
    write_programs(directory)
    return directory


@pytest.mark.parametrize("run_program", [run_python, run_node, run_browser])
def test_program_prints_lines_of_page(directory, run_program):
    assert run_program(directory).splitlines() == ocr_models.draw_page()[1]

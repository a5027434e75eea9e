"""The manual's examples run.

Every `sh` and `python` block of a page runs, in order, in a directory with a copy of `examples/`.

- A block whose first line is `# NAME.py` (or another file name) is saved under that name instead.
- A command must exit 0, or N if its line ends in `# exits N`.
- Commands that install or build (`pip`, `uv`, `git`, `make`, `cd`) are skipped.
- Other blocks (`text`, for output or for commands on models that are not here) do not run.
"""

import os
import re
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parents[1]
PAGES = [*sorted(ROOT.glob("README*.md")), *sorted((ROOT / "docs").glob("*.md"))]
SETUP_COMMANDS = ("pip", "uv", "git", "make", "cd")


def parse_commands(block):
    for line in block.replace("\\\n", " ").splitlines():
        words = shlex.split(line, comments=True)
        if words and words[0] not in SETUP_COMMANDS:
            status = re.search(r"# exits (\d+)$", line)
            yield words, int(status[1]) if status else 0


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_page_examples_exit_with_expected_status(page, tmp_path):
    shutil.copytree(ROOT / "examples", tmp_path / "examples")
    programs = {"python": [sys.executable], **{name: [sys.executable, "-m", name] for name in ("paddlemap", "pytest")}}
    environment = os.environ | {"PYTHONPATH": str(ROOT / "compat")}
    for language, block in re.findall(r"^```(\w*)\n(.*?)^```$", page.read_text("utf-8"), re.MULTILINE | re.DOTALL):
        if name := re.match(r"# ([\w-]+\.\w+)\n", block):
            (tmp_path / name[1]).write_text(block, "utf-8")
            continue
        steps = {"python": [(["python", "-c", f"import zlib\n{block}"], 0)], "sh": parse_commands(block)}
        for (program, *arguments), status in steps.get(language, ()):
            command = [*programs.get(program, [program]), *arguments]
            completed = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True)
            assert completed.returncode == status, f"{program} {arguments}\n{completed.stdout}{completed.stderr}"
            assert "Traceback" not in completed.stderr


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_page_links_point_to_existing_files(page):
    links = re.findall(r"\]\((?!https?:)([^)#]+)[^)]*\)", re.sub(r"(?s)```.*?```|`[^`]*`", "", page.read_text("utf-8")))
    assert [link for link in links if not (page.parent / link).exists()] == []

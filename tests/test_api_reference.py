"""docs/api-reference.md matches the public API."""

import runpy
from pathlib import Path

import pytest


@pytest.fixture(scope="module")
def script():
    return runpy.run_path(str(Path(__file__).parents[1] / "scripts" / "generate_api_reference.py"))


def test_api_reference_is_current(script):
    assert script["PAGE_PATH"].read_text("utf-8") == script["generate_page"](), "run scripts/generate_api_reference.py"


def test_options_page_is_current(script):
    assert script["OPTIONS_PATH"].read_text("utf-8") == script["generate_options_page"]()


def test_every_public_member_has_a_docstring(script):
    assert script["find_undocumented_names"]() == []

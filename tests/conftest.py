import gc
import os
from pathlib import Path

import pytest
from hypothesis import HealthCheck, settings

os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")

# `pytest --hypothesis-profile=long` chooses the second.
settings.register_profile(
    "quick", max_examples=10, derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck)
)
settings.register_profile("long", settings.get_profile("quick"), max_examples=300)

pytest.register_assert_rewrite("tests.oracle")


def pytest_configure(config):
    settings.load_profile(config.getoption("--hypothesis-profile") or "quick")


def pytest_collection_finish():
    gc.freeze()  # each full collection would traverse Paddle's modules and every test


def pytest_terminal_summary(terminalreporter):
    errors = "".join(str(report.longrepr) for report in terminalreporter.stats.get("error", ()))
    if any(f"No module named '{name}'" in errors for name in ("paddle", "onnxruntime")):
        terminalreporter.write_line(
            "These tests need Paddle and ONNX Runtime on Python 3.13: run `make test`.", red=True
        )


@pytest.fixture(autouse=True, scope="session")
def isolated_cache(tmp_path_factory):
    """No test may depend on a verifier that the developer has installed."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("XDG_CACHE_HOME", str(tmp_path_factory.mktemp("cache")))
        yield


@pytest.fixture(scope="session")
def shared():
    """The directory of recorded models beside the checkout."""
    directory = Path(__file__).resolve().parents[2] / "shared"
    if not directory.is_dir():
        pytest.skip("there is no ../shared directory")
    return directory


@pytest.fixture(autouse=True)
def skip_runtime_check(request, monkeypatch):
    """The check takes a second, and would hide a gap in a target's passes or tables from that target's tests."""
    if "runtime_check" not in request.path.parts:
        monkeypatch.setattr("paddlemap.api.workflow._select_check", lambda *_: None)

import json
import runpy
from pathlib import Path

from paddlemap import mappers
from paddlemap.tools.cli import main

ROOT = Path(__file__).parents[2]


def test_operator_page_is_up_to_date():
    script = runpy.run_path(str(ROOT / "scripts" / "generate_operator_list.py"))
    assert script["PAGE"].read_text("utf-8") == script["render_page"](), "run scripts/generate_operator_list.py"


def test_mapped_and_unmapped_operators_are_disjoint():
    registry = mappers.create_registry()
    assert not set(registry) & set(registry.unmapped)


def test_ops_finds_an_operator_by_its_legacy_name(capsys):
    assert main(["ops", "top_k_v2", "--json"]) == 0
    assert [entry["name"] for entry in json.loads(capsys.readouterr().out)] == ["topk"]


def test_ops_reports_reason_for_unmapped_operator(capsys):
    assert main(["ops", "svd"]) == main(["ops", "sofmax"]) == 1
    errors = capsys.readouterr().err
    assert "factorization" in errors
    assert "Did you mean 'softmax'?" in errors

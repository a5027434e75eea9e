import json
import random
import re
from pathlib import Path

import pytest

from paddlemap.core.errors import PaddlemapError
from paddlemap.core.op_info import CustomNode, Operator, Port, build, check, check_node, load, render
from paddlemap.core.op_info.ini import MAX_BYTES

ROOT = Path(__file__).parents[3]
SHARED = ROOT.parent / "shared/op-info"
needs_shared = pytest.mark.skipif(not SHARED.exists(), reason="no ../shared beside the checkout")

MIX = """\
[Mix]
opInfo.engine=DNN_VM_AICPU
opInfo.flagPartial=False
opInfo.computeCost=100
opInfo.flagAsync=False
opInfo.opKernelLib=CUSTAICPUKernel
opInfo.kernelSo=libcust_aicpu_kernels.so
opInfo.functionName=RunCpuKernel
input0.name=axis
input0.type=DT_INT64
dynamic_input1.name=x
dynamic_input1.type=DT_FLOAT,DT_FLOAT16
output0.name=y
"""


@pytest.fixture
def write_ini(tmp_path):
    def write_file(content, name="ops.ini"):
        (tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
        return tmp_path / name

    return write_file


@needs_shared
@pytest.mark.parametrize("name", [p.stem for p in sorted(SHARED.glob("*.ini")) if "mindspore" not in p.stem])
def test_real_files_build_to_the_vendors_bytes(name):
    assert build(SHARED / f"{name}.ini") == (SHARED / f"expected/{name}.json").read_bytes()


@needs_shared
def test_build_rejects_mindspore_file_only_for_duplicates(write_ini):
    source = SHARED / "mindspore_cust_aicpu_kernel.ini"
    errors = [finding.message for finding in check(source) if finding.severity == "error"]
    assert all("would lose the first" in message for message in errors)
    with pytest.raises(PaddlemapError, match=r"\[LuUnpack\] output1.name"):
        build(source)

    # With only the last of each duplicate, as the vendor's script reads it, the bytes agree.
    sections = {}
    for line in source.read_text().splitlines():
        if line.startswith("["):
            lines = sections[line] = {}
        lines[line.partition("=")[0].strip()] = line
    resolved = write_ini("\n".join(line for lines in sections.values() for line in lines.values()))
    assert build(resolved) == (SHARED / "expected/mindspore_cust_aicpu_kernel.despaced.json").read_bytes()


def test_build_sorts_keys_and_forces_user_defined(write_ini):
    build_result = build(write_ini(MIX + "opInfo.userDefined=False"))
    assert build_result.startswith(b'{\n    "Mix":{\n        "dynamic_input1":{\n            "name":"x",\n')
    assert build_result.endswith(b"\n    }\n}")
    assert json.loads(build_result)["Mix"]["opInfo"]["userDefined"] == "True"


@pytest.mark.parametrize(
    "content",
    [
        "\ufeff" + MIX.replace("\n", "\r\n"),
        MIX.replace("\n", "\r"),
        MIX.rstrip(),
        "# 算子\n; note\n\n" + MIX.replace("\n", " \t\n\n  "),
        MIX.replace("\n", "  # why\n"),
        MIX.replace("=", " = "),
        MIX.replace("=", "\u00a0=\u00a0"),
        MIX + MIX,
    ],
)
def test_build_ignores_formatting_variants(write_ini, content):
    assert build(write_ini(content, "saved.ini")) == build(write_ini(MIX))


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (MIX.encode("utf-16"), "UTF-16"),
        (MIX.encode("utf-16-le"), "UTF-16"),
        ((MIX + "# 算子").encode("gbk"), "ops.ini:14: not UTF-8"),
        (b"\n" * (MAX_BYTES + 1), "limit of 4 MiB"),
    ],
    ids=["utf-16", "utf-16 without a mark", "gbk", "too large"],
)
def test_unreadable_files_name_the_cause(write_ini, content, cause):
    with pytest.raises(PaddlemapError, match=cause):
        check(write_ini(content))


def test_check_reports_missing_file(tmp_path):
    with pytest.raises(PaddlemapError, match=r"cannot read .*absent\.ini"):
        check(tmp_path / "absent.ini")


@pytest.mark.parametrize(
    ("text", "line", "severity", "message"),
    [
        ("", 1, "error", "no [OpType]"),
        ("a.b=c\n" + MIX, 1, "error", "[OpType] first"),
        (MIX.replace("[Mix]", "[Mix"), 1, "error", "expected [OpType]"),
        (MIX.replace("opInfo.computeCost=100\n", ""), 1, "error", "computeCost is missing"),
        (MIX.replace("CUSTAICPU", "CustAicpu"), 6, "error", "must be CUSTAICPUKernel"),
        (MIX.replace("RunCpuKernel", "RunCpuKernelWithBlock"), 8, "error", "contradicts"),
        (MIX + "opInfo.flagSupportBlockDim=True", 8, "error", "needs RunCpuKernelWithBlock"),
        (MIX.replace(",", ", "), 12, "error", "no spaces"),
        (MIX + "opInfo.flagSupportBlockDim=true", 14, "error", "True or False"),
        (MIX + "opInfo.workspacesize=2", 14, "error", "spelled opInfo.workspaceSize"),
        (MIX + "opInfo.subTypeOfInferShape=5", 14, "error", "1, 2, 3 or 4"),
        (MIX + "output0.name=z", 14, "error", "'y' on line 13"),
        (MIX + MIX.replace("=y", "=z"), 14, "error", "differs in output0.name"),
        (MIX + "output0.shape=all", 14, "error", "only the keys"),
        (MIX + "output1.type=DT_BOOL", 14, "error", "output1.name is missing"),
        (MIX + "input1.name=w", 14, "warning", "share an index"),
        (MIX + "inputs.name=w", 14, "error", "'inputs' is not one of"),
        (MIX + "\x1b[2J", 14, "error", r"'\x1b[2J'"),
        (MIX + "output0.name=y", 14, "warning", "repeats line 13"),
        (MIX + "output1.name=y", 14, "warning", "both named"),
        (MIX + "input3.name=w", 14, "warning", "input 2 is not"),
        (MIX + "output0.type=DT_FLOAT32", 14, "warning", "write DT_FLOAT"),
        (MIX + "output0.format=NC1HWC0", 14, "warning", "documented are ND"),
        (MIX + "opInfo.workspaceSize=501", 14, "warning", "0 to 500"),
        (MIX + "opInfo.opsFlag=OPS_FLAG_OPEN", 14, "warning", "not a documented key"),
        (MIX + "opInfo.blockDimByIndex=0", 14, "warning", "no effect"),
        ("[Send]\nopInfo.opKernelLib=KFCKernel", 2, "warning", "not applied"),
        (MIX.replace("CUSTAICPUKernel", "CUSTAICPUKernel."), 6, "error", "must be CUSTAICPUKernel"),
        (MIX.replace("CUSTAICPUKernel", "CUSTAIPCUKernel"), 6, "error", "must be CUSTAICPUKernel"),
    ],
    ids=lambda value: str(value)[-30:],
)
def test_check_reports_line_severity_and_message(write_ini, text, line, severity, message):
    path = write_ini(text)
    (finding,) = check(path)
    assert str(finding).startswith(f"{path}:{line}: {severity}: ")
    assert message in str(finding)


@pytest.mark.parametrize("value", ['"Send"', "", "Se nd"])
def test_other_kernel_libraries_need_bare_values(write_ini, value):
    with pytest.raises(PaddlemapError, match=r"ini:3: error: .* bare name"):
        build(write_ini(f"[Send]\nopInfo.opKernelLib=KFCKernel\nopInfo.functionName={value}"))


def test_conflict_between_files_names_both(write_ini):
    with pytest.raises(PaddlemapError, match=r"b\.ini:1: error: \[Mix\] is also defined at .*a\.ini:1"):
        build([write_ini(MIX, "a.ini"), write_ini(MIX.replace("=y", "=z"), "b.ini")])


def test_render_writes_valid_ini(write_ini):
    inputs = [Port("axis", dtypes=["int64"]), Port("x", dynamic=True, dtypes=["float32", "float16"])]
    assert render([Operator("Mix", inputs, [Port("y")])] * 2) == MIX
    assert check(write_ini(MIX)) == []


@pytest.mark.parametrize("name", ["", "a b", "a\n", "a\n[B]", "a]", "a=b", "#a", "a;", "a,b", "算子", "a\x00"])
def test_render_rejects_names_with_special_characters(name):
    for arguments in ([[Operator(name)]], [[Operator("A", [Port(name)])]], [[Operator("A")], name]):
        with pytest.raises(PaddlemapError, match="cannot be written"):
            render(*arguments)


@pytest.mark.parametrize(
    ("operators", "message"),
    [
        ([], "no operator"),
        ([Operator("A"), Operator("A", [Port("x")])], "different ports"),
        ([Operator("A", [Port("x"), Port("x")])], "same name"),
        ([Operator("A", [Port("x", dtypes=["float_32"])])], "Did you mean 'float32'"),
    ],
)
def test_render_refuses_contradictions(operators, message):
    with pytest.raises(PaddlemapError, match=message):
        render(operators)


@pytest.mark.parametrize(
    ("node", "message"),
    [
        (CustomNode("Mix", ["int64", "float32", "float16"], ["bool"], {"x": 2}), None),
        (CustomNode("Mix", [None, "float32", "float16"], ["bool"]), None),
        (CustomNode("Mix", ["int64"], ["bool"], {"x": 0}), None),
        (CustomNode("Mixx", [], []), "Did you mean 'Mix'"),
        (CustomNode("Mix", ["int64", "float32", "int8"], ["bool"]), r"ini:12: .* input 2 is int8 \(DT_INT8\)"),
        (CustomNode("Mix", ["int64", "float32"], ["bool"], {"x": 2}), "takes 3 input.* has 2"),
        (CustomNode("Mix", [], ["bool"]), "at least 1 input"),
        (CustomNode("Mix", ["int64"], ["bool", "bool"]), "takes 1 output.* has 2"),
        (CustomNode("Mix", ["int64"], ["bool"], {}, {"y": 1}), "no dynamic output named 'y'"),
    ],
)
def test_check_node_reports_port_mismatches(write_ini, node, message):
    problems = check_node(load(write_ini(MIX)), node)
    assert [bool(re.search(message, problem)) for problem in problems] == ([True] if message else [])


def test_several_dynamic_ports_need_their_counts(write_ini):
    library = load(write_ini(render([Operator("A", [Port("a", True, ["int32"]), Port("b", True, ["bool"])])])))
    node = CustomNode("A", ["int32", "int32", "bool"], ["float32"])
    assert check_node(library, node._replace(dynamic_inputs={"a": 2, "b": 1})) == []
    assert "input 1 is int32" in check_node(library, node._replace(dynamic_inputs={"a": 1, "b": 2}))[0]
    assert "does not say how many" in check_node(library, node)[0]


def test_check_node_accepts_skipped_and_duplicate_indices(write_ini):
    skipped, shared = (load(write_ini(MIX.replace("dynamic_input1", f"dynamic_input{n}"))) for n in (2, 0))
    assert check_node(skipped, CustomNode("Mix", ["int64", "bool", "float32"], ["bool"], {"x": 1})) == []
    assert check_node(shared, CustomNode("Mix", ["int64", "float32"], ["bool"], {"x": 1})) == []


def test_documented_example_builds_json(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (code,) = re.findall(r"```python\n(.*?)```", (ROOT / "docs/op-info.md").read_text(), re.DOTALL)
    exec(code, {})
    assert "WeightedSum" in json.loads(Path("cust_aicpu_kernel.json").read_text())


def create_mutation(rng):
    data = bytearray(MIX.encode())
    pieces = [*MIX.splitlines(keepends=True), *"[]=.,#; \t\r\n\0\x1b\ufeff\u2028²", "9" * 5000, "dynamic_", "opInfo."]
    for _ in range(rng.randint(1, 3)):
        offset = rng.randrange(len(data))
        replacement = rng.choice([b"", rng.randbytes(1), rng.choice(pieces).encode()])
        data[offset : offset + rng.choice([0, 0, 1, 1, 8, 40])] = replacement
    return bytes(data)


def run_fuzzer(path, count):
    """Assert that each mutant raises PaddlemapError or builds JSON with every line. Return the build count."""
    rng, build_count = random.Random(0), 0
    for _ in range(count):
        path.write_bytes(create_mutation(rng))
        try:
            findings = check(path)
        except PaddlemapError:
            continue
        assert all(str(finding).isprintable() for finding in findings)
        if any(finding.severity == "error" for finding in findings):
            with pytest.raises(PaddlemapError):
                build(path)
            continue
        operators, build_count = json.loads(build(path)), build_count + 1
        built_lines = {f"{g}.{k}={v}" for op in operators.values() for g, keys in op.items() for k, v in keys.items()}
        assert built_lines >= set(MIX.splitlines()[1:]) & set(path.read_text().split("\n"))
        check_node(load(path), CustomNode("Mix", ["int64", "float32"], ["bool"], {"x": 1}))
    return build_count


def test_mutated_files_build_or_raise_paddlemap_error(tmp_path):
    assert 50 < run_fuzzer(tmp_path / "mutant.ini", 1000) < 950

import os

import pytest
import yaml

from paddlemap.core.errors import PaddlemapError
from paddlemap.core.image_tasks.steps import compute_output_size
from paddlemap.core.readers.paddle.labels import MAX_CONFIG_BYTES, read_label_file
from paddlemap.core.readers.paddle.toolkit_config import read_config


@pytest.fixture
def read_characters(tmp_path):
    def read_characters(text, encoding="utf-8"):
        (tmp_path / "inference.yml").write_bytes(text.encode(encoding))
        result = read_config(tmp_path / "inference.yml").dictionary
        return result and result.text

    return read_characters


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("newline", ["\n", "\r\n"])
def test_dictionary_reads_paddleocr_yaml(read_characters, encoding, newline):
    characters = ["\u3000", *map(chr, range(32, 127)), "中", "🚨", "", "\xa0"]
    shape = [1, 3]
    config = {"Hpi": [shape, shape], "PostProcess": {"character_dict": characters, "name": "CTC"}, "Z": {"a": ["b"]}}
    text = yaml.safe_dump(config, allow_unicode=True).replace("\n", newline)
    assert read_characters(text, encoding) == "\n".join(characters)


def test_entries_are_read_as_strings(read_characters):
    assert read_characters("PostProcess: {character_dict: [007, no, ~, 1.50, =]}") == "007\nno\n~\n1.50\n="


@pytest.mark.parametrize(
    "text", ["", "PostProcess: {character_dict_path: a}", "PostProcess: {character_dict: null}", "character_dict: [a]"]
)
def test_config_without_dictionary_returns_none(read_characters, text):
    assert read_characters(text) is None


def test_aliases_and_tags_are_not_evaluated(read_characters):
    nested_aliases = "a0: &a0 [x]\n" + "".join(f"a{n + 1}: &a{n + 1} [*a{n}, *a{n}]\n" for n in range(60))
    assert read_characters(nested_aliases + "b: !!python/name:no.such ''\nPostProcess: {character_dict: [a]}") == "a"


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("PostProcess: {character_dict: [a", "not valid YAML"),
        ("PostProcess: {character_dict: [[a]]}", "plain list"),
        ("PostProcess: {character_dict: *a}", "undefined alias"),
        ('PostProcess: {character_dict: ["a\\nb"]}', "line break"),
        pytest.param("character_dict: " + "[" * 100 + "]" * 100, "nests", id="deep"),
    ],
)
def test_invalid_config_is_rejected(read_characters, text, message):
    with pytest.raises(PaddlemapError, match=f"inference.yml .*{message}"):
        read_characters(text)


def test_formula_tokenizer_is_ignored(read_characters):
    vocabulary = "".join(f"      token{index}: [{index}]\n" for index in range(250_000))
    assert len(vocabulary) > 4 << 20
    assert read_characters(f"PostProcess:\n  character_dict:\n    fast_tokenizer_file:\n{vocabulary}") is None


def test_oversized_config_is_rejected(read_characters, tmp_path):
    assert read_characters(f"# {'x' * (5 << 20)}\nPostProcess: {{character_dict: [a]}}") == "a"
    os.truncate(tmp_path / "inference.yml", MAX_CONFIG_BYTES + 1)
    with pytest.raises(PaddlemapError, match="larger than the limit"):
        read_config(tmp_path / "inference.yml")


def test_dictionary_is_read_without_libyaml(read_characters, monkeypatch):
    monkeypatch.delattr(yaml, "CBaseLoader", raising=False)
    assert read_characters("PostProcess: {character_dict: [007, 中, 🚨]}") == "007\n中\n🚨"


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize(
    ("text", "is_dictionary", "expected"),
    [
        ("0 tench, Tinca\r\n\r\n1 猫\r\n", False, ["tench, Tinca", "猫"]),
        ("0\n180 \n\n", False, ["0", "180"]),
        ("\u3000\n \n\u2028\na\n", True, ["\u3000", " ", "\u2028", "a"]),
    ],
)
def test_label_file_gives_one_label_for_each_line(tmp_path, encoding, text, is_dictionary, expected):
    (tmp_path / "labels.txt").write_bytes(text.encode(encoding))
    assert read_label_file(tmp_path / "labels.txt", is_dictionary) == expected


@pytest.mark.parametrize(("data", "message"), [(b"a\n\nb", "blank line 2"), ("中文".encode("gbk"), "not UTF-8")])
def test_ambiguous_label_file_is_rejected(tmp_path, data, message):
    (tmp_path / "labels.txt").write_bytes(data)
    with pytest.raises(PaddlemapError, match=message):
        read_label_file(tmp_path / "labels.txt", False)


@pytest.mark.parametrize(
    ("text", "size", "expected"),
    [
        ("PreProcess: {transform_ops: [ResizeImage: {size: [160, 80]}]}", (9, 9), (80, 160)),
        ("PreProcess: {transform_ops: [ResizeImage: {resize_short: 256}]}", (512, 513), (256, 256)),
        ("PreProcess: {transform_ops: [DetResizeForTest: null]}", (100, 1000), (384, 4000)),
        ("PreProcess: {transform_ops: [RecResizeImg: {image_shape: [3, 48, 320]}]}", (31, 100), (48, 155)),
        ("PreProcess: {transform_ops: [RecResizeImg: {image_shape: [3, 48, 320]}]}", (31, 300), (48, 464)),
        ("Preprocess: [{type: Resize, target_size: [80, 160], keep_ratio: false}]", (9, 9), (80, 160)),
        ("Preprocess: [{type: Resize, target_size: [800, 1333]}]", (300, 900), (444, 1333)),
        ("Deploy: {transforms: [{type: Resize, target_size: [160, 80]}]}", (90, 90), (80, 160)),
        ("Global: {}\nDeploy: {transforms: [{type: Resize, target_size: [160, 80]}]}", (90, 90), (96, 96)),
    ],
)
def test_resize_follows_the_toolkit(tmp_path, text, size, expected):
    (tmp_path / "inference.yml").write_text(text)
    assert compute_output_size(read_config(tmp_path / "inference.yml").config.steps[0], *size) == expected

"""A model's class names or character dictionary, and their check against its outputs."""

from __future__ import annotations

import codecs
import os
import re
from collections.abc import Collection
from pathlib import Path
from typing import Any, NamedTuple

from paddlemap.core.files.file_types import create_file_error, create_read_error

MAX_CONFIG_BYTES = 64 << 20
REPAIR_SUGGESTION = "Repair it, or move it away to export without the dictionary."
_MAX_SPECIAL_TOKENS = 5  # NRTRLabelDecode adds the most: four, and the space


class Dictionary(NamedTuple):
    path: Path
    entries: list[str]  # without the blank and the final space, which the decoder adds
    decoder: str = ""  # PostProcess.name, if the file has one
    is_label_file: bool = False

    @property
    def text(self) -> str:
        """One entry a line, as RapidOCR reads them from `character` metadata."""
        return "\n".join(self.entries)

    def check_output_shapes(self, shapes: Collection[tuple[object, ...]]) -> None:
        """Refuse a dictionary that fits the last axis of none of the model's float outputs, where those are known."""
        is_ctc = not self.decoder or "CTC" in self.decoder
        # Other decoders may get a [batch, steps] tensor of probabilities, which has no class axis.
        class_counts = get_class_counts(shapes, 2 if is_ctc else 3)
        count = len(self.entries)
        expected = range(count + 1, count + 3) if is_ctc else range(count, count + _MAX_SPECIAL_TOKENS + 1)
        if class_counts and class_counts.isdisjoint(expected):
            extra_tokens = "the blank and an optional space" if is_ctc else f"the special tokens of {self.decoder}"
            raise create_file_error(
                self.path,
                f"has {count} entries{'' if self.is_label_file else ' in character_dict'}, "
                f"which with {extra_tokens} make {expected[0]} to {expected[-1]} "
                f"classes, but the model's output has {' or '.join(map(str, sorted(class_counts)))}. "
                + ("Give this model's dictionary." if self.is_label_file else REPAIR_SUGGESTION),
            )


def get_class_counts(shapes: Collection[tuple[object, ...]], min_rank: int = 2) -> set[int]:
    """Return the static last dimensions of the shapes that have at least `min_rank`."""
    sizes = [shape[-1] for shape in shapes if len(shape) >= min_rank]
    return {size for size in sizes if isinstance(size, int) and size >= 0}


def list_table_tokens(entries: list[str], merges_empty_cells: bool) -> tuple[str, ...]:
    """Return the HTML token of each class. The first and the last, which start and end a table, are empty."""
    tokens = [f" {entry}" if entry.startswith(("colspan", "rowspan")) else entry for entry in entries]
    if merges_empty_cells:
        tokens = [token for token in tokens if token != "<td>"] + ["<td></td>"] * ("<td></td>" not in tokens)
    return ("", *tokens, "")


def list_formula_tokens(character_dict: dict[str, Any]) -> tuple[str, ...]:
    """Return the byte-level BPE token of each id in a Hugging Face tokenizer. Special tokens are empty."""
    try:
        tokenizer = character_dict["fast_tokenizer_file"]
        tokens = {int(index): token for token, index in tokenizer["model"]["vocab"].items()}
        for token in tokenizer.get("added_tokens", ()):
            tokens[int(token["id"])] = "" if token["special"].lower() == "true" else "".join(token["content"])
        return tuple(tokens[index] for index in range(len(tokens)))
    except (KeyError, TypeError, ValueError, AttributeError):
        return ()  # the model's result is then its token ids


def read_bounded_file(path: Path) -> bytes:
    if os.path.exists(path) and not os.path.isfile(path):  # opening a pipe would block
        raise create_file_error(path, "is not a regular file. Pass a file that is saved on disk.")
    try:
        with path.open("rb") as file:
            data = file.read(MAX_CONFIG_BYTES + 1)
    except OSError as error:
        raise create_read_error(path, error) from error
    if len(data) > MAX_CONFIG_BYTES:
        raise create_file_error(path, f"is larger than the limit of {MAX_CONFIG_BYTES >> 20} MiB.")
    return data


def read_label_file(path: Path, is_dictionary: bool) -> list[str]:
    """Return one label for each line. A class list may number its lines from 0 in any order, as PaddleClas's do."""
    data = read_bounded_file(path)
    try:
        text = data.decode("utf-16" if data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)) else "utf-8-sig")
    except UnicodeDecodeError as error:
        raise create_file_error(path, f"is not UTF-8 text (at byte {error.start}). Save it as UTF-8.") from None
    if "\0" in text:
        raise create_file_error(path, "is not UTF-8 text: it contains NUL bytes. Save it as UTF-8.")
    # Not splitlines(), which also splits at characters that a dictionary may list. A space is an entry too.
    lines = text.replace("\r\n", "\n").replace("\r", "\n").split("\n")
    labels = [line.strip(" \t") or (line[:1] if is_dictionary else "") for line in lines]
    while labels and not labels[-1]:
        labels.pop()
    if not labels:
        raise create_file_error(path, "has no labels. Write one on each line.")
    numbered_lines = [label.split(maxsplit=1) for label in labels if label]
    if all(len(parts) == 2 and re.fullmatch("[0-9]{1,9}", parts[0]) for parts in numbered_lines):
        names = {int(number): name for number, name in numbered_lines}
        if names.keys() == set(range(len(numbered_lines))):
            return [name for _, name in sorted(names.items())]
        if 0 in names:  # otherwise the numbers may belong to the names, as in "5 km/h"
            missing_index = min(set(range(len(numbered_lines))) - names.keys())
            raise create_file_error(path, f"numbers its labels from 0, but has no label {missing_index}. Add it.")
    if "" in labels:
        raise create_file_error(
            path, f"has a blank line {labels.index('') + 1}, which would shift all later labels. Remove it."
        )
    return labels

"""Run a Paddle program, with any of its tensors as inputs and outputs."""

from __future__ import annotations

import codecs
import json
import os
import re
import shutil
from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np

from paddlemap.core.errors import PaddlemapError, escape_control_characters
from paddlemap.core.files.file_types import create_file_error
from paddlemap.core.files.temporary import create_temporary_directory
from paddlemap.core.paddle_ir.program import Program, Var
from paddlemap.core.readers.paddle.locate import ModelFiles
from paddlemap.core.tensors import dtypes
from paddlemap.core.tensors.dtypes import Array
from paddlemap.core.tensors.weights import FileTensor
from paddlemap.verification.custom_operators import list_custom_operators
from paddlemap.verification.debug_outputs import add_debug_outputs
from paddlemap.verification.inputs import InvalidInputError
from paddlemap.verification.lod import find_lod_owner, get_fed_lod, remove_lod_boundary
from paddlemap.verification.paddle_process import PaddleProcess
from paddlemap.verification.side_effects import find_side_effect_ops

_PYTHON_OPTION_HINT = "or name a Python that has it with --python."


class PaddleRunner:
    def __init__(self, files: ModelFiles, program: Program, process: PaddleProcess) -> None:
        self.files, self.program, self.process = files, program, process
        self.version = ""

    def run(self, feed: Mapping[Var, Array], fetches: Sequence[Var]) -> dict[Var, Array]:
        """Feed and fetch any tensors outside control flow. For its declared ones, the file runs unmodified."""
        body, fetches = remove_lod_boundary(self.program).body, list(dict.fromkeys(fetches))
        computed_vars = [var for var in fetches if var not in feed or var.is_lod]
        if not computed_vars:
            return dict(feed)
        owners = {var: find_lod_owner(self.program, var) for var in computed_vars if var.is_lod}
        tensors = list(dict.fromkeys(owners[var][0] if var.is_lod else var for var in computed_vars))
        fed_tensors = [var for var in feed if not var.is_lod]
        if set(fed_tensors) == set(body.args) and tensors == body.results:
            content, names = None, [var.name for var in fed_tensors]
        else:
            content, names = add_debug_outputs(self.files, self.program, fed_tensors, tensors)
        with create_temporary_directory() as directory:
            self.write_job(directory, names, content)
            self.submit_feed(directory, feed)
            self.wait_for_outputs(directory)
            values = {var: _load_output(directory / f"output{i}.npy", var) for i, var in enumerate(tensors)}
            lods = dict(zip(tensors, json.loads((directory / "lods.json").read_text())))
        for var, (owner, level) in owners.items():
            values[var] = np.array(lods[owner][level] if level < len(lods[owner]) else [], np.int64)
        return {**feed, **values}

    def write_job(self, directory: Path, input_names: Sequence[str], content: bytes | None = None) -> None:
        """Write the worker's job for the program `content`, by default the model's own."""
        content = content or self.files.program.read_bytes().removeprefix(codecs.BOM_UTF8)
        if unsafe_ops := find_side_effect_ops(content, self.files.format):
            raise create_file_error(
                self.files.program,
                f"contains {', '.join(unsafe_ops)}, which can use files or the network, or run code, "
                "so it is not given to Paddle. Save the model without that, or verify a subgraph that excludes it.",
            )
        # Paddle selects the format by extension, and must not load other files from the model's directory.
        path = directory / ("model.json" if self.files.format == "pir" else "model.pdmodel")
        path.write_bytes(content)
        job = {"program": path.name, "params": self._prepare_params(directory), "inputs": input_names}
        job["libraries"] = self.files.custom_op_libraries
        (directory / "job.json").write_text(json.dumps(job))

    def _prepare_params(self, directory: Path) -> str:
        """Return the weight file's path. Separate files are concatenated, since Paddle needs a `__model__` for them."""
        if self.files.params or not self.program.weights:
            return os.path.abspath(self.files.params) if self.files.params else ""
        with (directory / "model.pdiparams").open("wb") as combined_file:
            for var in sorted(self.program.weights, key=lambda var: var.name):
                assert isinstance(var.weight, FileTensor)
                with var.weight.path.open("rb") as file:
                    shutil.copyfileobj(file, combined_file)
        return combined_file.name

    def submit_feed(self, directory: Path, feed: Mapping[Var, Array]) -> None:
        tensors = [var for var in feed if not var.is_lod]
        for index, var in enumerate(tensors):
            np.save(directory / f"input{index}.npy", np.array(feed[var], order="C"))
        self.process.submit_job(directory, [get_fed_lod(feed, var) for var in tensors])

    def wait_for_outputs(self, directory: Path) -> None:
        error_message = self.process.wait_for_job()
        if not (directory / "version").exists():
            raise PaddlemapError(
                f"Verifying needs Paddle, which {self.process.executable} cannot import ({error_message}). "
                f"Install it with `pip install paddlepaddle`, {_PYTHON_OPTION_HINT}"
            )
        self.version = (directory / "version").read_text()
        if error_message is None:
            return
        if (directory / "loaded").exists():
            raise InvalidInputError(f"Paddle {self.version} cannot run {self.files.program}: {error_message}")
        required_version = self.program.version[:2]
        if tuple(map(int, re.findall(r"\d+", self.version)[:2])) < required_version:
            raise PaddlemapError(
                f"Paddle {self.version} is too old for {self.files.program}, which needs Paddle "
                f"{'.'.join(map(str, required_version))} or newer. Upgrade it, {_PYTHON_OPTION_HINT}"
            )
        suggestion = "Name the Python of the Paddle that saved it with --python."
        if names := ", ".join(list_custom_operators(self.program)):
            suggestion = (
                f"The model has the custom operator {names}. Give each operator's shared library, built for this "
                "Paddle, with --custom-op-library, or verify a subgraph that ends before it."
            )
        message = f"Paddle {self.version} cannot load {self.files.program}: {error_message}\n{suggestion}"
        raise PaddlemapError(escape_control_characters(message))


def _load_output(path: Path, var: Var) -> Array:
    array: Array = np.load(path)
    return array.view(dtypes.BFLOAT16) if var.dtype == dtypes.BFLOAT16 and array.dtype == np.uint16 else array

"""Read a saved Paddle model of either format."""

from __future__ import annotations

from paddlemap.core.errors import PaddlemapError
from paddlemap.core.paddle_ir.program import Program
from paddlemap.core.readers.paddle.locate import ModelFiles
from paddlemap.core.readers.paddle.params import attach_weights
from paddlemap.core.readers.paddle.ssa import convert_to_ssa
from paddlemap.core.tensors.weights import FileTensor, check_unchanged, get_file_version


def read_program(files: ModelFiles) -> Program:
    """The weights stay on disk, so the files must outlive the program."""
    if files.format == "pir":
        from paddlemap.core.readers.paddle.pir import read_pir as read
    else:
        from paddlemap.core.readers.paddle.legacy import read_legacy as read
    try:
        program_version = get_file_version(files.program)
        data = files.program.read_bytes()
    except OSError as error:
        raise PaddlemapError(f"{files.program} cannot be read: {error.strerror}.") from None
    program = read(files.program, data)
    if not program.body.results:
        raise PaddlemapError(
            f"{files.program} has no outputs: it is truncated, or a training program. "
            "Save the model for inference, with paddle.jit.save."
        )
    inputs = [var.name for var in program.body.args]
    if not all((*inputs, *program.output_names)) or len(set(inputs)) < len(inputs):
        raise PaddlemapError(
            f"{files.program} is damaged: its inputs and outputs need names, and inputs distinct ones."
        )
    attach_weights(program.weights, files)
    versions = {var.weight.path: var.weight.version for var in program.weights if isinstance(var.weight, FileTensor)}
    for path, version in {files.program: program_version, **versions}.items():
        check_unchanged(path, version)
    convert_to_ssa(program.body)
    return program._replace(source=str(files.program))

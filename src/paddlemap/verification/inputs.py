"""Load the user's verification inputs, or generate inputs that are valid for the model."""

from __future__ import annotations

import math
import re
import zipfile
import zlib
from collections.abc import Callable, Collection, Mapping, Sequence
from pathlib import Path
from tokenize import TokenError
from typing import Any, NamedTuple

import numpy as np

from paddlemap.core.errors import PaddlemapError, suggest_closest_name
from paddlemap.core.files.file_types import FileType, detect_file_type
from paddlemap.core.files.paths import PathLike
from paddlemap.core.paddle_ir.lod import parse_lod_name
from paddlemap.core.paddle_ir.program import Program, Var, flatten_ports, walk_ops
from paddlemap.core.tensors import dtypes
from paddlemap.core.tensors.dtypes import Array, DType
from paddlemap.verification.decoder_inputs import POSITION_PATTERN, DecoderSignature, find_decoder_signature
from paddlemap.verification.lod import generate_offsets
from paddlemap.verification.operators import DATA_MOVEMENT

MAX_GENERATED_ELEMENTS = 1 << 28
IMAGE_METADATA_NAMES = ("im_shape", "im_size", "im_info", "scale_factor")


class InvalidInputError(PaddlemapError):
    """A model failed on these inputs, or produced nothing to compare. Other inputs may work."""


class Input(NamedTuple):
    name: str  # in the ONNX file
    var: Var
    dtype: DType
    shape: Sequence[int | str]  # dynamic dimensions have names, and "?" equals no other


class InputProfile(NamedTuple):
    """The values of dynamic dimensions, and the range of float inputs."""

    batch: int
    height: int
    width: int
    length: int
    min_value: float  # of the uniform distribution, whose maximum is 1
    seed: int = 0
    past_length: int | None = None  # of a decoder's caches; by default a third of `length`


# Unequal dimensions expose the most errors. The second profile is for models that accept fewer shapes than declared.
INPUT_PROFILES = (
    InputProfile(batch=2, height=128, width=192, length=24, min_value=-1),
    InputProfile(batch=1, height=224, width=224, length=128, min_value=0),
)


def load_inputs(data: PathLike | Mapping[str, Any], inputs: Sequence[Input]) -> dict[Var, Array]:
    """Match arrays to inputs by their name in either model. A single array for a single input needs no name."""
    source, arrays = ("The data", data) if isinstance(data, Mapping) else (data, load_arrays(Path(data)))
    feed = {}
    for name, var, dtype, shape in inputs:
        keys = list(arrays) if len(arrays) == len(inputs) == 1 else [key for key in (name, var.name) if key in arrays]
        if not keys:
            raise PaddlemapError(f"{source} has no array for the input {name!r}.{suggest_closest_name(name, arrays)}")
        array = np.asarray(arrays[keys[0]])
        if array.dtype.kind not in "biuf" or not (dtypes.is_float(dtype) or np.array_equal(array.astype(dtype), array)):
            raise PaddlemapError(f"{source} gives {array.dtype} for the input {name}, which {dtype} cannot represent.")
        if not is_shape_compatible(array.shape, shape):
            raise PaddlemapError(f"{source} gives the shape {list(array.shape)} for the input {name}, not {shape}.")
        feed[var] = array.astype(dtype)
    return feed


def is_shape_compatible(shape: Sequence[int | str], declared_shape: Sequence[int | str]) -> bool:
    static_pairs = [(a, b) for a, b in zip(shape, declared_shape) if isinstance(a, int) and isinstance(b, int)]
    return len(shape) == len(declared_shape) and all(a == b for a, b in static_pairs)


def load_arrays(path: Path) -> dict[str, Array]:
    if (kind := detect_file_type(path)) not in (FileType.ZIP, FileType.NUMPY):
        description = "" if kind is FileType.UNKNOWN else f": it is {kind.value[0]}"
        first_step = "Preprocess it as the model expects, and save" if kind is FileType.IMAGE else "Save"
        raise PaddlemapError(
            f"{path} is not an .npz or .npy file{description}. "
            f"{first_step} the input arrays with numpy.savez(path, NAME=array)."
        )
    try:
        with path.open("rb") as file:
            loaded = np.load(file, allow_pickle=False)
            return {"": loaded} if isinstance(loaded, np.ndarray) else dict(loaded)
    except MemoryError:
        raise PaddlemapError(f"{path} declares more elements than fit in memory. Save a smaller batch.") from None
    except OSError as error:
        raise PaddlemapError(f"{path} cannot be read: {error.strerror or error}.") from None
    except (ValueError, EOFError, RuntimeError, TokenError, zipfile.BadZipFile, zlib.error):
        raise PaddlemapError(
            f"{path} is damaged, or contains objects other than numeric arrays; pickles are never loaded. "
            "Save it with numpy.savez(path, NAME=array)."
        ) from None


def generate_inputs(program: Program, inputs: Sequence[Input], profile: InputProfile) -> dict[Var, Array]:
    return generate_feed(inputs, profile, lambda var: _count_embedding_rows(program, var))


def generate_feed(inputs: Sequence[Input], profile: InputProfile, count_rows: Callable[[Var], int]) -> dict[Var, Array]:
    """Generate deterministic inputs. `count_rows` gives the size of the table that an input indexes, or 0."""
    if not (decoder := find_decoder(inputs)):
        return _generate_independent_inputs(inputs, profile, count_rows)
    past_length = profile.length // 3 if profile.past_length is None else profile.past_length
    shapes = decoder.resolve_lengths([*map(_merge_declared_shapes, inputs)], past_length, profile.length)
    batch = size if isinstance(size := shapes[decoder.tokens][0], int) else profile.batch
    sized_inputs = [item._replace(shape=shape) for item, shape in zip(inputs, shapes)]
    feed = _generate_independent_inputs(sized_inputs, profile._replace(batch=batch), count_rows)
    return dict(zip(feed, decoder.align_arrays([*feed.values()])))


def find_decoder(inputs: Sequence[Input]) -> DecoderSignature | None:
    """Recognize a decoder by Paddle's input names, with the static dimensions of both models."""
    return find_decoder_signature(
        [item._replace(name=item.var.name, shape=_merge_declared_shapes(item)) for item in inputs]
    )


def _generate_independent_inputs(
    inputs: Sequence[Input], profile: InputProfile, count_rows: Callable[[Var], int]
) -> dict[Var, Array]:
    levels = {parse_lod_name(item.var.name): index for index, item in enumerate(inputs) if item.var.is_lod}
    shapes = _resolve_shapes([_resolve_lod_size(item, levels, profile) for item in inputs], profile)
    row_counts = {item.var.name: shape[0] for item, shape in zip(inputs, shapes) if shape}
    image_size = next((shape[2:] for shape in shapes if _is_image(shape)), (profile.height, profile.width))
    sequence_length = next((shape[1] for shape in shapes if len(shape) in (2, 3) and shape[1] > 1), 1)
    generator, feed = np.random.default_rng(profile.seed), {}
    for (name, var, dtype, _), shape in zip(inputs, shapes):
        if math.prod(shape) > MAX_GENERATED_ELEMENTS:
            raise PaddlemapError(f"The input {name} of shape {list(shape)} is too large to generate. Pass --data.")
        input_name, row_count = var.name.lower(), count_rows(var)
        image_metadata = {
            "im_shape": image_size,
            "im_size": image_size,
            "im_info": (*image_size, 1),
            "scale_factor": (0.5, 0.75),
        }
        values: Any
        if var.is_lod:
            owner, level = parse_lod_name(var.name)
            end = shapes[levels[owner, level + 1]][0] - 1 if (owner, level + 1) in levels else row_counts.get(owner)
            values = generate_offsets(shape[0] - 1, end or profile.length)
        elif input_name in image_metadata:
            values = np.resize(image_metadata[input_name], shape)
        elif "mask" in input_name and shape:
            values = np.ones(shape)
            if len(shape) == 2:
                values[1:, _get_unpadded_length(shape[1]) :] = 0
        elif dtypes.is_float(dtype):
            values = generator.uniform(profile.min_value, 1, shape)
        elif row_count and shape and re.search(POSITION_PATTERN, input_name):
            values = np.broadcast_to(np.arange(shape[-1]) % row_count, shape)
        elif not row_count and re.search(r"len(gth)?s?(\b|_)", input_name):
            values = np.resize([sequence_length, _get_unpadded_length(sequence_length)], shape)
        else:
            values = generator.integers(row_count or (256 if dtype == dtypes.UINT8 else 2), size=shape)
        feed[var] = np.asarray(values).astype(dtype)
    return feed


def _resolve_lod_size(model_input: Input, levels: Collection[tuple[str, int]], profile: InputProfile) -> Input:
    """A LoD tensor gets `profile.length` rows in `profile.batch` sequences, and more in each inner level."""
    var, shape = model_input.var, model_input.shape
    if not (shape and isinstance(shape[0], str) and (var.is_lod or (var.name, 0) in levels)):
        return model_input
    size = profile.batch * (parse_lod_name(var.name)[1] + 1) + 1 if var.is_lod else profile.length
    return model_input._replace(shape=[size, *shape[1:]])


def _get_unpadded_length(length: int) -> int:
    """Return the length without padding of each sequence after the first in a batch."""
    return length - length // 4


def _is_image(shape: Sequence[int | str]) -> bool:
    return len(shape) == 4 and shape[1] in (1, 3, 4)


def _merge_declared_shapes(model_input: Input) -> Sequence[int | str]:
    """Return the input's shape with the static dimensions of both the ONNX file and the Paddle model."""
    paddle_shape = model_input.var.shape or ()
    if len(paddle_shape) != len(model_input.shape):
        return model_input.shape
    return [size if isinstance(dim, str) and size >= 0 else dim for dim, size in zip(model_input.shape, paddle_shape)]


def _resolve_shapes(inputs: Sequence[Input], profile: InputProfile) -> list[tuple[int, ...]]:
    batch_sizes = [
        model_input.shape[0]
        for model_input in inputs
        if len(model_input.shape) > 1 and isinstance(model_input.shape[0], int)
    ]
    named_dims: dict[str, int] = {}
    shapes = []
    for shape in map(_merge_declared_shapes, inputs):
        defaults = [batch_sizes[0] if batch_sizes else profile.batch, *[profile.length] * len(shape)]
        if _is_image(shape):
            defaults[2:4] = profile.height, profile.width
        elif len(shape) == 4 and shape[3] in (1, 3, 4):
            defaults[1:3] = profile.height, profile.width
        shapes.append(
            tuple(
                dim if isinstance(dim, int) else default if dim == "?" else named_dims.setdefault(dim, default)
                for dim, default in zip(shape, defaults)
            )
        )
    return shapes


def _count_embedding_rows(program: Program, ids: Var) -> int:
    """Return the row count of the smallest embedding table that `ids` indexes, or 0."""
    id_vars, row_counts = {ids}, []
    for op in walk_ops(program.body):
        if op.name == "while":
            id_vars.update(
                arg for arg, var in zip(op.blocks[0].args, flatten_ports([op.inputs["initial"]])) if var in id_vars
            )
        elif id_vars.isdisjoint(flatten_ports(op.inputs.values())):
            continue
        elif op.name in DATA_MOVEMENT:
            id_vars.update(flatten_ports(op.results))
        elif "embedding" in op.name or "lookup_table" in op.name or op.name in ("gather", "index_select"):
            tables = [var.shape for var in flatten_ports(op.inputs.values()) if var not in id_vars and var.weight]
            row_counts += [shape[0] for shape in tables if shape and len(shape) == 2]
    return min(row_counts, default=0)

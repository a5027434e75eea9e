"""The inputs of a decoder with a key-value cache, whose lengths and positions depend on each other."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, Protocol

import numpy as np

from paddlemap.core.tensors.dtypes import Array

POSITION_PATTERN = r"(\b|_)pos(ition)?s?(\b|_)"
_CACHE_PATTERN = r"past|cache|(\b|_)kvs?(\b|_|\d)"

type Shape = Sequence[int | str]


class DeclaredInput(Protocol):
    @property
    def name(self) -> str: ...
    @property
    def dtype(self) -> Any: ...
    @property
    def shape(self) -> Shape: ...


class DecoderSignature(NamedTuple):
    """Inputs are identified by their index."""

    tokens: int  # ids or embeddings, [batch, length, ...]
    cache_axes: Mapping[int, int]  # the axis of each cache that grows
    masks: Sequence[int]
    positions: Sequence[int]

    def resolve_lengths(self, shapes: Sequence[Shape], past_length: int, length: int) -> list[Shape]:
        """Return `shapes` with their dynamic lengths set for `length` new tokens after `past_length` cached ones."""
        length = size if isinstance(size := shapes[self.tokens][1], int) else length
        lengths = dict.fromkeys(self.cache_axes.items(), past_length)
        lengths[self.tokens, 1] = length
        lengths |= {(index, len(shapes[index]) - 1): length for index in self.positions}
        for index in self.masks:  # [batch, keys], [batch, queries, keys] or [batch, 1, queries, keys]
            rank = len(shapes[index])
            lengths |= {(index, axis): 1 for axis in range(1, rank)}
            lengths |= {(index, rank - 2): length} if rank > 2 else {}
            lengths[index, rank - 1] = past_length + length
        return [
            [dim if isinstance(dim, int) else lengths.get((index, axis), dim) for axis, dim in enumerate(shape)]
            for index, shape in enumerate(shapes)
        ]

    def align_arrays(self, arrays: Sequence[Array]) -> list[Array]:
        """Return `arrays` with positions that continue the caches, and with causal masks where they have query rows."""
        aligned, (index, axis) = list(arrays), next(iter(self.cache_axes.items()))
        past_length, length = arrays[index].shape[axis], arrays[self.tokens].shape[1]
        for index in self.positions:
            positions = past_length + np.arange(arrays[index].shape[-1])
            aligned[index] = np.broadcast_to(positions, arrays[index].shape).astype(arrays[index].dtype)
        for index in self.masks:
            if (mask := arrays[index]).ndim > 2 and mask.shape[-2] == length:
                is_visible = np.tri(length, mask.shape[-1], past_length, dtype=bool)
                values = np.where(is_visible, 0, -1e4) if mask.dtype.kind == "f" else is_visible
                aligned[index] = np.broadcast_to(values, mask.shape).astype(mask.dtype)
        return aligned

    def find_presents(self, arrays: Sequence[Array], outputs: Sequence[Array]) -> list[Array] | None:
        """Return the outputs that are the caches among `arrays` with the new tokens added, in the caches' order."""
        presents, remaining_outputs = [], iter(outputs)
        for index, axis in self.cache_axes.items():
            shape = list(arrays[index].shape)
            shape[axis] += arrays[self.tokens].shape[1]
            if (present := next((array for array in remaining_outputs if list(array.shape) == shape), None)) is None:
                return None
            presents.append(present.astype(arrays[index].dtype))
        return presents


def find_decoder_signature(inputs: Sequence[DeclaredInput]) -> DecoderSignature | None:
    """A cache has "past", "cache" or "kv" in its name, and one dynamic axis after that of the batch."""
    tokens, cache_axes, masks, positions = list[int](), dict[int, int](), list[int](), list[int]()
    for index, item in enumerate(inputs):
        name, rank, is_integer = item.name.lower(), len(item.shape), "int" in str(item.dtype)
        dynamic_axes = [axis for axis, dim in enumerate(item.shape) if isinstance(dim, str)]
        if "mask" in name:
            masks += [index] if rank > 1 and not re.search("enc|cross|image|pixel", name) else []
        elif is_integer and rank and re.search(POSITION_PATTERN, name):
            positions.append(index)
        elif re.search(_CACHE_PATTERN, name) and rank > 2 and not is_integer:
            if len(dynamic_axes) in (1, 2) and dynamic_axes[-1] and dynamic_axes[0] in (0, 1, dynamic_axes[-1]):
                cache_axes[index] = dynamic_axes[-1]
        elif (is_integer and rank == 2) or (rank == 3 and "embed" in name):
            tokens.append(index)
    return DecoderSignature(tokens[0], cache_axes, masks, positions) if tokens and cache_axes else None

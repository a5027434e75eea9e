"""Paddle's operator signatures, from the tables that scripts/generate_signatures.py writes."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from functools import lru_cache
from types import MappingProxyType
from typing import Any, NamedTuple

from paddlemap.core.files.tables import Table

_EMPTY_MAPPING: Mapping[str, Any] = MappingProxyType({})
CURRENT_OPS = Table(__file__, "current_ops.tsv")
# Written by hand from the sources that lead to Paddle 3.4. Each row also fits older programs.
NEWER_OPS = Table(__file__, "newer_ops.tsv")
GRADIENT_OPS = Table(__file__, "gradient_ops.tsv")
LEGACY_OPS = Table(__file__, "legacy_ops.tsv")


class Signature(NamedTuple):
    inputs: Sequence[str] = ()
    attributes: Sequence[str] = ()
    results: Sequence[str] = ()
    lists: Sequence[str] = ()  # the inputs and results that are lists of tensors
    defaults: Mapping[str, Any] = _EMPTY_MAPPING
    overwrites: Mapping[str, str] = _EMPTY_MAPPING  # result -> the input that it is written into


class LegacySignature(NamedTuple):
    name: str = ""  # in Paddle 3, where that differs
    inputs: Sequence[str] = ()
    outputs: Sequence[str] = ()
    lists: Sequence[str] = ()
    defaults: Mapping[str, Any] = _EMPTY_MAPPING
    renamed: Mapping[str, str] = _EMPTY_MAPPING  # port or attribute -> its name in Paddle 3
    tensors: Mapping[str, Sequence[str]] = _EMPTY_MAPPING  # attribute -> the ports that override it


@lru_cache(maxsize=2048)
def get_signature(name: str, includes_newer_ops: bool = True) -> Signature | None:
    row = (NEWER_OPS.get(name) if includes_newer_ops else None) or CURRENT_OPS.get(name)
    row = row or (GRADIENT_OPS.get(name) if name.endswith("_grad") else None)
    return None if row is None else Signature(**row)


@lru_cache(maxsize=2048)
def get_legacy_signature(name: str) -> LegacySignature | None:
    row = LEGACY_OPS.get(name)
    return None if row is None else LegacySignature(**row)

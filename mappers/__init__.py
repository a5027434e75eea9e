"""The built-in mappers, one module for each family of operators."""

from __future__ import annotations

import importlib
from collections.abc import Iterable, Iterator
from pathlib import Path
from types import ModuleType

from paddlemap.core.lowering.registry import Registry
from paddlemap.mappers.unmapped import UNMAPPED

# Modules are imported until an operator is found, so those that most models need come first.
_COMMON_MODULES = (
    "tensor.constants",
    "tensor.identity",
    "tensor.shape",
    "math.arithmetic",
    "nn.activation",
    "nn.convolution",
    "nn.normalization",
    "nn.pooling",
    "linear_algebra.matmul",
    "tensor.concatenation",
    "indexing.slicing",
    "nn.dropout",
    "math.complex_numbers",
    "indexing.gather",
    "math.comparison",
    "math.reduction",
    "vision.interpolation",
    "math.unary",
    "math.scans",
    "indexing.sort",
)


def _import_modules() -> Iterator[ModuleType]:
    for name in _COMMON_MODULES:
        yield importlib.import_module(f"{__name__}.{name}")
    root = Path(__file__).parent
    for path in sorted(root.rglob("[a-z]*.py")):
        if (name := ".".join(path.relative_to(root).with_suffix("").parts)) not in _COMMON_MODULES:
            yield importlib.import_module(f"{__name__}.{name}")


def create_registry(plugins: Iterable[ModuleType] = ()) -> Registry:
    return Registry(_import_modules(), plugins, UNMAPPED)

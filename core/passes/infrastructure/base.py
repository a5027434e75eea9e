"""The `Pass` interface, and the registration of a plugin's passes."""

from __future__ import annotations

import inspect
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable
from typing import Any, Literal, NamedTuple, NoReturn

from onnx import defs

from paddlemap.core.builder.builder import Builder, get_builder
from paddlemap.core.errors import PaddlemapError, create_plugin_error, suggest_closest_name
from paddlemap.core.extensions import add_extensions, get_loading_module
from paddlemap.core.onnx_ir.graph import Graph

type Stage = Literal["optimization", "legalization"]


class Pass(ABC):
    """A named transformation of a graph. It takes its name and description from `function`."""

    def __init__(self, function: Callable[..., Any]) -> None:
        self.function = function
        self.name = function.__name__
        self.description = (inspect.getdoc(function) or "").partition("\n")[0]

    @abstractmethod
    def __call__(self, graph: Graph) -> bool:
        """Transform `graph` in place. Return False only if it is unchanged."""

    def reraise(self, error: Exception) -> NoReturn:
        """Raise `error` again with the name of this pass. A bug in a built-in pass stays an ordinary exception."""
        if isinstance(error, PaddlemapError):
            raise PaddlemapError(f"{error}\nRaised by the pass {self.name}.") from error
        if self.function.__module__.partition(".")[0] != "paddlemap":
            raise create_plugin_error(
                error, self.function.__code__.co_filename, f"running the pass {self.name}"
            ) from error
        error.add_note(f"Raised by the pass {self.name}. --disable-pass {self.name} skips it.")
        raise error


class _GraphPass(Pass):
    def __call__(self, graph: Graph) -> bool:
        try:
            return self.function(graph, get_builder(graph)) is not False
        except Exception as error:
            self.reraise(error)


def graph_pass(function: Callable[[Graph, Builder], bool | None]) -> Pass:
    """Make a pass of `function(graph, g)`, which modifies `graph` in place and may return False if it did not."""
    return _GraphPass(function)


def check_operator_names(owner: str, names: Iterable[str]) -> None:
    """Raise ValueError for a name that is no ONNX operator, which would silently match no node."""
    for name in names:
        if not (isinstance(name, str) and defs.has(name)):
            operators = {schema.name.lower(): schema.name for schema in defs.get_all_schemas() if not schema.domain}
            suggestion = suggest_closest_name(str(name).lower(), operators)
            suggestion = next(
                (f" Did you mean {op!r}?" for key, op in operators.items() if repr(key) in suggestion), ""
            )
            suggestion = " Separate names with spaces, not commas." if "," in str(name) else suggestion
            raise ValueError(f"{owner} names {name!r:.80}, which is no ONNX operator.{suggestion}")


class PassRegistration(NamedTuple):
    graph_pass: Pass
    stage: Stage


def register_pass[P: Pass](graph_pass: P, stage: Stage = "optimization") -> P:
    """Run a pass in every export that loads this plugin, after the built-in passes of `stage`.

    `--no-optimize` skips the stage "optimization"; the stage "legalization" always runs.
    """
    if not isinstance(graph_pass, Pass) or stage not in ("optimization", "legalization"):
        raise TypeError('register_pass takes a @graph_pass or @rewrite_rule, and "optimization" or "legalization"')
    check_operator_names(f"The rule {graph_pass.name}", getattr(graph_pass, "ops", ()))
    add_extensions(get_loading_module()[0], [PassRegistration(graph_pass, stage)])
    return graph_pass

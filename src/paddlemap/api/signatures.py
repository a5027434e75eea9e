"""Decorators that give a public function the typed keywords of an options class."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any, Literal, Protocol, overload

from paddlemap.core.files.paths import PathLike
from paddlemap.options.types import declare_keywords

if TYPE_CHECKING:
    from paddlemap.api.summary import Summary


class Converter[Model, **Keywords](Protocol):
    @overload
    def __call__(  # type: ignore[overload-overlap]
        self,
        model: Model | None = None,
        path: PathLike | None = None,
        *,
        list_passes: Literal[True],
        target: str | None = ...,
        plugins: Any = ...,
    ) -> dict[str, str]: ...
    @overload
    def __call__(self, model: Model, path: PathLike, *args: Keywords.args, **kwargs: Keywords.kwargs) -> Summary: ...
    @overload
    def __call__(self, model: Model, path: None = None, *args: Keywords.args, **kwargs: Keywords.kwargs) -> bytes: ...


class Composer[**Keywords](Protocol):
    @overload
    def __call__(
        self, detector: PathLike, recognizer: PathLike, path: PathLike, *args: Keywords.args, **kwargs: Keywords.kwargs
    ) -> Summary: ...
    @overload
    def __call__(
        self,
        detector: PathLike,
        recognizer: PathLike,
        path: None = None,
        *args: Keywords.args,
        **kwargs: Keywords.kwargs,
    ) -> bytes: ...


class UnaryFunction[Result, **Keywords](Protocol):
    def __call__(self, model: PathLike, *args: Keywords.args, **kwargs: Keywords.kwargs) -> Result: ...


class BinaryFunction[Result, **Keywords](Protocol):
    def __call__(self, model: PathLike, path: PathLike, *args: Keywords.args, **kwargs: Keywords.kwargs) -> Result: ...


class KeywordDecorators[**Keywords]:
    """Each method decorates a function of one form, whose last parameter is `**keywords`."""

    def __init__(self, options_class: Callable[Keywords, object]) -> None:
        self.options_class = options_class

    def decorate_converter[Model](self, function: Callable[[Model | None], object]) -> Converter[Model, Keywords]:
        return declare_keywords(function, self.options_class)  # type: ignore[no-any-return]

    def decorate_composer(self, function: Callable[[PathLike, PathLike], object]) -> Composer[Keywords]:
        return declare_keywords(function, self.options_class)  # type: ignore[no-any-return]

    def decorate_unary[Result](self, function: Callable[[PathLike], Result]) -> UnaryFunction[Result, Keywords]:
        return declare_keywords(function, self.options_class)  # type: ignore[no-any-return]

    def decorate_binary[Result](
        self, function: Callable[[PathLike, PathLike], Result]
    ) -> BinaryFunction[Result, Keywords]:
        return declare_keywords(function, self.options_class)  # type: ignore[no-any-return]

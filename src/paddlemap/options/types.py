"""The descriptors that options are declared with. Each validates and normalizes its value on assignment."""

from __future__ import annotations

import functools
import inspect
import math
import operator
import os
from collections.abc import Callable, Collection, Mapping, Sequence
from numbers import Integral, Real
from types import MappingProxyType, ModuleType
from typing import TYPE_CHECKING, Any, ClassVar, Self, cast, dataclass_transform

from paddlemap.core.errors import InvalidOptionError, PaddlemapError
from paddlemap.core.files.paths import PathLike

type Plugin = PathLike | ModuleType
type DataSet = PathLike | Mapping[str, Any]
type ShapeArgument = str | Sequence[int | str | None]
type Progress = Callable[[str], object]


def is_path(value: object) -> bool:
    text = os.fspath(value) if isinstance(value, os.PathLike) else value
    return isinstance(text, str) and text != "" and "\0" not in text


def check_paths(**paths: object) -> None:
    for name, value in paths.items():
        if not is_path(value):
            raise InvalidOptionError(f"`{name}` must be a path, not {value!r:.80}.")


class Option[Accepted, Stored]:
    """A keyword of the Python API and, if it has `help`, a command-line flag. None selects the default.

    If the option is set, one condition of `needs` must hold, and none of `excludes`. A condition lists the names of
    options that are all set, where `!name` is one that is not. `is_input` marks files that are read, which must exist
    and which no output replaces. `is_recorded` marks an option that determines the graph and holds no path, so that a
    file may disclose it and `verify` may apply it.
    """

    expected: str
    default: Any = None

    def __init__(
        self,
        help: str = "",
        metavar: str = "",
        *,
        group: str = "",
        flag: str = "",
        description: str = "",  # of a keyword that has no flag
        needs: Sequence[str] = (),
        excludes: Sequence[str] = (),
        is_input: bool = False,
        is_recorded: bool = False,
    ) -> None:
        self.help, self.metavar, self.group, self.flag = help, metavar, group, flag
        self.description = description
        self.needs, self.excludes, self.is_input, self.is_recorded = needs, excludes, is_input, is_recorded

    def __set_name__(self, owner: type, name: str) -> None:
        self.name, self.flag = name, self.flag or f"--{name.replace('_', '-')}"

    def __set__(self, options: object, value: Accepted | None) -> None:
        if self.name in vars(options):
            raise AttributeError(f"{self.name} is immutable; use replace()")
        if value is not None and not self.is_valid(value):
            raise InvalidOptionError(f"`{self.name}` must be {self.expected}, not {value!r:.80}.")
        vars(options)[self.name] = self.default if value is None else self.normalize(value)

    def __get__(self, options: object, owner: type) -> Stored:
        return cast(Stored, vars(options)[self.name])

    def is_valid(self, value: Any) -> bool:
        raise NotImplementedError

    def normalize(self, value: Any) -> Any:
        return value

    def is_set(self, value: Any) -> bool:
        return value is not None and value != self.default and (isinstance(value, int) or value != [])

    def format_name(self) -> str:
        return f"`{self.name}` ({self.flag})" if self.help else f"`{self.name}`"

    def list_paths(self, value: Any) -> list[PathLike]:
        return [item for item in (value if isinstance(value, list) else [value]) if is_path(item)]

    def check_path_exists(self, path: PathLike) -> None:
        if not os.path.lexists(path):
            raise PaddlemapError(f"{os.fspath(path)} does not exist. Check {self.format_name()}.")


class Boolean(Option[bool, bool]):
    """True by default if its flag starts with `--no-`."""

    expected = "True or False"

    def __set_name__(self, owner: type, name: str) -> None:
        super().__set_name__(owner, name)
        self.default = self.flag.startswith("--no-")

    def is_valid(self, value: Any) -> bool:
        return isinstance(value, int) and value in (0, 1)

    def format_name(self) -> str:
        return f"{self.name}={not self.default} ({self.flag})"


class Integer(Option[int, int | None]):
    expected = "an integer"

    def is_valid(self, value: Any) -> bool:
        return isinstance(value, Integral) and not isinstance(value, bool)


class PositiveInteger(Integer):
    expected = "a positive integer"

    def is_valid(self, value: Any) -> bool:
        return super().is_valid(value) and value > 0


class BitWidth(Integer):
    expected = "4 or 8"

    def is_valid(self, value: Any) -> bool:
        return super().is_valid(value) and value in (4, 8)


class DetectorSide(Integer):
    expected = "an integer from 32 to 4000"  # PaddleX's max_side_limit

    def is_valid(self, value: Any) -> bool:
        return super().is_valid(value) and 32 <= value <= 4000

    def normalize(self, value: Any) -> int:
        return int(value)


class PositiveNumber(Option[float, float | None]):
    expected = "a positive number"

    def is_valid(self, value: Any) -> bool:
        return isinstance(value, Real) and 0 < float(value) < math.inf


class Ratio(Option[float, float | None]):
    expected = "a number from 0 to 1"

    def is_valid(self, value: Any) -> bool:
        return isinstance(value, Real) and 0 <= float(value) <= 1


class Name(Option[str, str | None]):
    expected = "a name"

    def is_valid(self, value: Any) -> bool:
        return isinstance(value, str)


class LowercaseName(Name):
    def normalize(self, value: Any) -> str:
        return str(value).lower()


class Choice(Option[Any, str | None]):
    """One of the names that `metavar` lists, separated by `|`. A numpy dtype stands for its name."""

    def __set_name__(self, owner: type, name: str) -> None:
        super().__set_name__(owner, name)
        self.choices = self.metavar.split("|")
        self.expected = f"one of {', '.join(self.choices)}"

    def is_valid(self, value: Any) -> bool:
        return self.normalize(value) in self.choices

    def normalize(self, value: Any) -> str:
        return str(value).lower()


class FilePath(Option[PathLike, PathLike | None]):
    expected = "a path"

    def is_valid(self, value: Any) -> bool:
        return is_path(value)


class HtmlPath(FilePath):
    expected = "a path that ends in .html"

    def is_valid(self, value: Any) -> bool:
        return is_path(value) and os.fspath(value).lower().endswith((".html", ".htm"))


class ConfigPath(FilePath):
    """A file or the name of a preset."""

    def check_path_exists(self, path: PathLike) -> None:
        from paddlemap.core.readers.paddle.toolkit_config import check_config_exists

        check_config_exists(path)


class Choices(Option[PathLike | Mapping[str, bool], PathLike | Mapping[str, bool] | None]):
    expected = "an ONNX file, or the `choices` of a summary's `tuning`"

    def is_valid(self, value: Any) -> bool:
        return is_path(value) or (isinstance(value, Mapping) and all(isinstance(item, bool) for item in value.values()))


class ListOption[Item](Option[Item | Sequence[Item], Sequence[Item]]):
    """A repeatable flag. In Python, one item stands for a list of one."""

    default = ()

    def is_valid_item(self, item: Any) -> bool:
        return is_path(item)

    def is_valid(self, value: Any) -> bool:
        return self.is_valid_item(value) or (
            isinstance(value, Collection) and not isinstance(value, str) and all(map(self.is_valid_item, value))
        )

    def normalize(self, value: Any) -> list[Any]:
        return [value] if self.is_valid_item(value) else list(value)


class Names(ListOption[str]):
    """A string may hold several, separated by commas."""

    expected = "a list of names"

    def is_valid_item(self, item: Any) -> bool:
        return isinstance(item, str)

    def normalize(self, value: Any) -> list[Any]:
        if not isinstance(value, str):
            return list(value)
        return [name.strip() for name in value.replace("\N{FULLWIDTH COMMA}", ",").split(",") if name.strip()]


class Widths(Option[str | Sequence[int], Sequence[int]]):
    """A string separates them with commas. They are stored in ascending order."""

    expected, default = "up to 64 widths from 32 to 16384, such as 320,640,1280", ()

    def is_valid(self, value: Any) -> bool:
        try:
            widths = self.normalize(value)
        except (TypeError, ValueError):
            return False
        return len(widths) <= 64 and all(32 <= width <= 16384 for width in widths)

    def normalize(self, value: Any) -> tuple[int, ...]:
        widths = map(int, Names().normalize(value)) if isinstance(value, str) else map(operator.index, value)
        return tuple(sorted(set(widths)))


class FilePaths(ListOption[PathLike]):
    expected = "a list of paths"


class Plugins(ListOption[Plugin]):
    expected = "a list of modules, or of their names or files"

    def is_valid_item(self, item: Any) -> bool:
        return is_path(item) or isinstance(item, ModuleType)

    def check_path_exists(self, path: PathLike) -> None:
        """`path` may name a module, which the plugin loader reports."""


class DataSets(ListOption[DataSet]):
    expected = "an .npz file, a dict of arrays, or a non-empty list of those"

    def is_valid_item(self, item: Any) -> bool:
        return is_path(item) or isinstance(item, Mapping)

    def is_valid(self, value: Any) -> bool:
        return super().is_valid(value) and bool(self.normalize(value))


class MappingOption[Item](Option[Mapping[str, Item], Mapping[str, Item]]):
    """A repeatable flag of the form NAME=VALUE."""

    default = MappingProxyType[str, Any]({})
    item_types: ClassVar[tuple[type, ...]]

    def is_valid(self, value: Any) -> bool:
        return isinstance(value, Mapping) and all(
            isinstance(key, str) and isinstance(item, self.item_types) for key, item in value.items()
        )


class Renames(MappingOption[str]):
    expected, item_types = "a dict from old names to new ones", (str,)


class Shapes(MappingOption[ShapeArgument]):
    expected, item_types = 'a dict such as {"x": [1, 3, "H", "W"]}', (str, list, tuple)


class InputSpecs(Option[Sequence[Any], Sequence[Any] | None]):
    expected = "a list of paddle.static.InputSpec or of tensors"

    def is_valid(self, value: Any) -> bool:
        return isinstance(value, (list, tuple))


class Callback(Option[Progress, Progress]):
    expected, default = "a function of one string", str

    def is_valid(self, value: Any) -> bool:
        return callable(value)


@dataclass_transform(kw_only_default=True)
class Options:
    """A set of options. Type checkers derive the constructor's keywords from the descriptors."""

    implied_names: ClassVar[Collection[str]] = ()  # these hold in every condition: what the function always does

    if not TYPE_CHECKING:

        def __init__(self, **keywords):
            declarations = self.get_declarations()
            if unknown_names := keywords.keys() - declarations.keys():
                raise TypeError(f"got an unexpected keyword argument {min(unknown_names)!r}")
            for name in declarations:
                setattr(self, name, keywords.get(name))

    @classmethod
    @functools.cache
    def get_declarations(cls) -> dict[str, Option[Any, Any]]:
        members = (member for base in reversed(cls.__mro__) for member in vars(base).values())
        return {member.name: member for member in members if isinstance(member, Option)}

    def convert[Converted: Options](self, options_class: type[Converted], **changes: Any) -> Converted:
        """Return the options that `options_class` declares too, with these changes."""
        declarations = options_class.get_declarations()
        keywords = {name: value for name, value in vars(self).items() if name in declarations and value != ()}
        return options_class(**keywords | changes)

    def replace(self, **changes: Any) -> Self:
        """Return a copy with these options changed."""
        return self.convert(type(self), **changes)

    def _list_set_options(self) -> list[tuple[Option[Any, Any], Any]]:
        pairs = ((option, vars(self)[name]) for name, option in self.get_declarations().items())
        return [(option, value) for option, value in pairs if option.is_set(value)]

    def get_recorded_values(self) -> dict[str, Any]:
        return {option.name: value for option, value in self._list_set_options() if option.is_recorded}

    def list_input_paths(self) -> list[PathLike]:
        inputs = ((option, value) for option, value in self._list_set_options() if option.is_input)
        return [path for option, value in inputs for path in option.list_paths(value)]

    def check_requirements(self, implied_names: Collection[str] = ()) -> None:
        """Refuse a missing input file, an option that nothing would use, and options that contradict each other."""
        declarations, set_options = self.get_declarations(), self._list_set_options()
        implied_names = {*implied_names, *self.implied_names}
        set_names = {*implied_names, *(option.name for option, _ in set_options)}

        def is_met(condition: str) -> bool:
            return all((term.lstrip("!") in set_names) != term.startswith("!") for term in condition.split())

        def format_condition(condition: str) -> str:
            """Return an empty string if this function's options cannot express `condition`."""
            terms = [term for term in condition.split() if term not in implied_names]
            if not all(term.lstrip("!") in declarations for term in terms):
                return ""
            names = (
                f"{'without' if t[0] == '!' else 'with'} {declarations[t.lstrip('!')].format_name()}" for t in terms
            )
            return " ".join(names).removeprefix("with ")

        for option, _ in set_options:
            if option.needs and not any(map(is_met, option.needs)):
                alternatives = " or ".join(dict.fromkeys(filter(None, map(format_condition, option.needs))))
                raise InvalidOptionError(f"{option.format_name()} needs {alternatives}.")
            if conflict := next(filter(is_met, option.excludes), None):
                raise InvalidOptionError(
                    f"{option.format_name()} cannot be combined with {format_condition(conflict)}."
                )
        for option, value in set_options:
            for path in option.list_paths(value) if option.is_input else ():
                option.check_path_exists(path)


def declare_keywords(function: Callable[..., Any], options_class: Any) -> Any:
    """Show the options in place of `**keywords` in the run-time signature of `function`, and return it."""
    signature = inspect.signature(function)
    keywords = [
        inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=option.default)
        for name, option in options_class.get_declarations().items()
    ]
    vars(function)["__signature__"] = signature.replace(parameters=[*[*signature.parameters.values()][:-1], *keywords])
    return function

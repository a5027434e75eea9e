"""Resolve a model path to its program, weight and configuration files."""

from __future__ import annotations

import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Literal, NamedTuple

from paddlemap.core.errors import PaddlemapError
from paddlemap.core.files.file_types import (
    ARCHIVES,
    PROGRAMS,
    FileType,
    create_file_error,
    create_file_type_error,
    create_read_error,
    detect_file_type,
)

MAX_PROGRAM_BYTES = 256 << 20
MAX_DIRECTORY_DEPTH = 4  # the search depth below a directory

_PROGRAM_SUFFIXES = (".json", ".pdmodel")
_WEIGHT_SUFFIX = ".pdiparams"
_PADDLE1_PROGRAMS = ("__model__", "model")
_PADDLE1_WEIGHTS = ("__params__", "params")
_GENERIC_PREFIXES = ("inference", *_PADDLE1_PROGRAMS)
_CONFIG_NAMES = ("inference.yml", "inference.yaml", "infer_cfg.yml", "infer_cfg.yaml", "deploy.yaml", "deploy.yml")
_PROGRAM_DESCRIPTION = "a Paddle inference program"
_SAME_SAVE_SECONDS = 1.0  # files that are saved, copied or checked out together differ by less
_ARCHIVE_SUFFIXES = (".tar.gz", ".tar.xz", ".tar.bz2", ".tar", ".tgz", ".txz", ".tbz2", ".tbz", ".zip")


class ModelFiles(NamedTuple):
    program: Path
    format: Literal["pir", "legacy"]
    params: Path | None  # the combined weight file; None if there is one file per variable, or no weights
    config: Path | None  # the toolkit's YAML file
    name: str  # a stem for the default output name
    custom_op_libraries: tuple[str, ...] = ()  # what Paddle must load to run it


@contextmanager
def locate_model(model: str | os.PathLike[str], params: str | os.PathLike[str] | None = None) -> Iterator[ModelFiles]:
    """Find the files of `model`: a program, its weight file, a prefix, a directory or an archive.

    The files of an archive exist only until the context ends.
    """
    path = Path(model)
    weights = None if params is None else Path(params)
    if os.path.isfile(path) and (file_type := detect_file_type(path)) in ARCHIVES:
        from paddlemap.core.readers.paddle.archives import extract_archive

        with extract_archive(path, file_type) as directory:
            files = _collect_files(_find_program_in_directory(directory), weights, get_model_name(path))
            if params is None:
                _check_not_stale(files)
            yield files
        return
    if os.path.isdir(path):
        program = _find_program_in_directory(path)
    elif not os.path.lexists(path):
        program = _find_program_by_prefix(path)
    elif weights is None and _is_weight_file(path):
        program, weights = _find_program_for_weights(path), path
    else:
        program = path
    files = _collect_files(program, weights, Path(os.path.abspath(program)).parent.name)
    if params is None:
        _check_not_stale(files)
    yield files


def get_model_name(model: str | os.PathLike[str], params: str | os.PathLike[str] | None = None) -> str:
    """Return a stem for the output's name, without extracting an archive."""
    if os.path.isfile(model) and detect_file_type(Path(model)) in ARCHIVES:
        return _remove_suffix(Path(model).name, *_ARCHIVE_SUFFIXES)
    with locate_model(model, params) as files:
        return files.name


def _collect_files(program: Path, weights: Path | None, container: str) -> ModelFiles:
    siblings = _list_entries(program.parent, required=False)
    weights = weights or _find_weights(program, siblings)
    file_type = detect_file_type(program)
    if file_type is FileType.WEIGHTS and weights and detect_file_type(weights) in PROGRAMS:
        raise create_file_error(
            program, f"holds weights and {weights} holds the program: they are swapped. Exchange them."
        )
    if file_type not in PROGRAMS:
        raise create_file_type_error(program, file_type, _PROGRAM_DESCRIPTION)
    if program.stat().st_size > MAX_PROGRAM_BYTES:
        suggestion = "Export the model again with its large constants as parameters or buffers."
        raise create_file_error(
            program, f"is larger than the limit of {MAX_PROGRAM_BYTES >> 20} MiB for a program. {suggestion}"
        )
    if weights and (weight_type := detect_file_type(weights)) is not FileType.WEIGHTS:
        raise create_file_type_error(weights, weight_type, "a Paddle weight file")
    prefix = _get_prefix(program)
    return ModelFiles(
        program,
        "pir" if file_type is FileType.PIR else "legacy",
        weights,
        _find_by_name(siblings, *_CONFIG_NAMES),
        container if prefix.lower() in _GENERIC_PREFIXES and container else prefix,
    )


def _check_not_stale(files: ModelFiles) -> None:
    """PREFIX.json and PREFIX.pdmodel share PREFIX.pdiparams, so saving one format overwrites the other's weights."""
    if files.params is None:
        return
    program, other_suffix = files.program, ".pdmodel" if files.format == "pir" else ".json"
    alternate_program = _find_by_name(
        _list_entries(program.parent, required=False), _get_prefix(program) + other_suffix
    )
    if (
        alternate_program is None
        or alternate_program == program
        or not os.path.isfile(alternate_program)
        or not (files.format == "pir" or _is_pir(alternate_program))
    ):
        return
    if (
        min(alternate_program.stat().st_mtime, files.params.stat().st_mtime) - program.stat().st_mtime
        > _SAME_SAVE_SECONDS
    ):
        raise create_file_error(
            program,
            f"is older than {alternate_program.name} and {files.params.name}, "
            f"so the weights may belong to {alternate_program.name}. "
            f"Pass {alternate_program.name}, or delete the stale program. "
            "To use this pair anyway, name the weights with --params.",
        )


def _find_program_in_directory(directory: Path) -> Path:
    candidates = list(_search_programs(directory, MAX_DIRECTORY_DEPTH))
    if not candidates:
        entries = list(_walk_files(directory, 1))
        raise _create_missing_program_error(
            directory, entries, "holds no Paddle program (a .json, .pdmodel or __model__ file)."
        )
    if len(candidates) > 1:
        names = ", ".join(str(path.relative_to(directory)) for path in candidates[:10]) + (
            ", ..." if candidates[10:] else ""
        )
        raise create_file_error(
            directory, f"holds {len(candidates)} models: {names}. Pass one of them (unpack an archive first)."
        )
    return candidates[0]


def _find_program_by_prefix(prefix: Path) -> Path:
    entries = _filter_by_prefix(_list_entries(prefix.parent, required=False), prefix.name)
    if candidates := _select_programs(entries):
        return candidates[0]
    try:
        prefix.stat()
    except (FileNotFoundError, ValueError):
        pass
    except OSError as error:
        raise create_read_error(prefix, error) from error
    raise _create_missing_program_error(
        prefix, entries, "does not exist, nor does a .json or .pdmodel program with that prefix."
    )


def _is_weight_file(path: Path) -> bool:
    has_program_name = path.suffix.lower() in _PROGRAM_SUFFIXES or path.name.lower() in _PADDLE1_PROGRAMS
    has_weight_name = path.suffix.lower() == _WEIGHT_SUFFIX or path.name.lower() in _PADDLE1_WEIGHTS
    return has_weight_name or (not has_program_name and detect_file_type(path) is FileType.WEIGHTS)


def _find_program_for_weights(weights: Path) -> Path:
    entries = _list_entries(weights.parent)
    if weights.name.lower() in _PADDLE1_WEIGHTS:
        candidates = [path for path in _select_programs(entries) if _find_weights(path, entries) == weights]
    else:
        candidates = _select_programs(_filter_by_prefix(entries, weights.stem))
    if not candidates:
        raise create_file_type_error(
            weights, detect_file_type(weights), f"{_PROGRAM_DESCRIPTION}, and none with its prefix lies beside it"
        )
    return candidates[0]


def _find_weights(program: Path, siblings: list[Path]) -> Path | None:
    prefix = _get_prefix(program)
    names = [prefix + _WEIGHT_SUFFIX]
    if prefix.lower() in _PADDLE1_PROGRAMS:
        names += _PADDLE1_WEIGHTS if prefix.startswith("_") else reversed(_PADDLE1_WEIGHTS)
    return _find_by_name([path for path in siblings if path != program], *names)


def _create_missing_program_error(path: Path, entries: list[Path], problem: str) -> PaddlemapError:
    """Create an error that names the file the user most likely mistook for the model, if any."""
    for suffix in (".pdparams", _WEIGHT_SUFFIX):
        for entry in entries:
            if entry.suffix.lower() == suffix:
                return create_file_error(
                    path, f"{problem} {create_file_type_error(entry, detect_file_type(entry), 'a program')}"
                )
    return create_file_error(path, f"{problem} Check the path: it should lead to what paddle.jit.save wrote.")


def _search_programs(directory: Path, depth: int) -> Iterator[Path]:
    """The programs in `directory`, or, if it has none, those below it."""
    entries = _list_entries(directory, required=depth == MAX_DIRECTORY_DEPTH)
    if programs := _select_programs(entries):
        yield from programs
    elif depth:
        for entry in entries:
            if os.path.isdir(entry) and not entry.name.startswith("."):
                yield from _search_programs(entry, depth - 1)


def _walk_files(directory: Path, depth: int) -> Iterator[Path]:
    for entry in _list_entries(directory, required=False):
        if not os.path.isdir(entry):
            yield entry
        elif depth:
            yield from _walk_files(entry, depth - 1)


def _select_programs(entries: list[Path]) -> list[Path]:
    """Return one program per prefix, including damaged ones, so that the error names them."""
    candidates: dict[str, Path] = {}
    for path in entries:
        is_program_name = path.suffix.lower() == ".pdmodel" or path.name.lower() in _PADDLE1_PROGRAMS
        if is_program_name and not os.path.isdir(path):
            candidates[_get_prefix(path)] = path
    for path in entries:
        if path.suffix.lower() == ".json" and not os.path.isdir(path):
            prefix = _get_prefix(path)
            if _is_pir(path) or (prefix not in candidates and _find_by_name(entries, prefix + _WEIGHT_SUFFIX)):
                candidates[prefix] = path
    return sorted(candidates.values())


def _is_pir(path: Path) -> bool:
    with suppress(PaddlemapError):  # an unreadable .json file need not be the model's
        return detect_file_type(path) is FileType.PIR
    return False


def _list_entries(directory: Path, *, required: bool = True) -> list[Path]:
    try:
        names = sorted(os.listdir(directory))
    except ValueError:  # a null character in the path
        return []
    except OSError as error:
        if required:
            raise create_read_error(directory, error) from error
        return []
    return [directory / name for name in names if not name.startswith("._") and name != "__MACOSX"]


def _find_by_name(entries: list[Path], *names: str) -> Path | None:
    """Return the file that matches the earliest of `names`, preferring the same letter case."""
    for name in names:
        matches = [path for path in entries if path.name.lower() == name.lower() and not os.path.isdir(path)]
        if matches:
            return min(matches, key=lambda path: (path.stem != Path(name).stem, path.name != name))
    return None


def _filter_by_prefix(entries: list[Path], prefix: str) -> list[Path]:
    return [path for path in entries if path.stem == prefix]


def _get_prefix(program: Path) -> str:
    return _remove_suffix(program.name, *_PROGRAM_SUFFIXES)


def _remove_suffix(name: str, *suffixes: str) -> str:
    return next((name[: -len(suffix)] for suffix in suffixes if name.lower().endswith(suffix)), name)

"""The helpers that scripts import from paddle2onnx."""

import sys
import time
from importlib import import_module as try_import

from onnx.checker import check_model

from paddle2onnx.paddle2onnx_cpp2py_export import get_all_supported_operators, get_all_supported_operators_pir

__all__ = ["check_model", "get_all_supported_operators", "get_all_supported_operators_pir", "logging", "try_import"]
_LEVEL_NAMES = ("ERROR", "WARNING", "INFO", "DEBUG")


class _Logger:
    """Prints the messages up to `log_level`. `use_color` has no effect."""

    log_level = 2

    def log(self, level: int = 2, message: str = "", use_color: bool = False) -> None:
        if level <= self.log_level:
            print(f"{time.strftime('%F %T')} [{_LEVEL_NAMES[level]}]\t{message}", flush=True)

    def debug(self, message: str = "", use_color: bool = False) -> None:
        self.log(3, message)

    def info(self, message: str = "", use_color: bool = False) -> None:
        self.log(2, message)

    def warning(self, message: str = "", use_color: bool = False) -> None:
        self.log(1, message)

    def error(self, message: str = "", use_color: bool = False, exit: bool = True) -> None:
        self.log(0, message)
        if exit:
            sys.exit(-1)


logging = _Logger()

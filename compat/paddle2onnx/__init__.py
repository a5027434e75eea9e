"""paddle2onnx's interface, provided by paddlemap."""

from paddle2onnx.convert import dygraph2onnx, export
from paddle2onnx.version import __version__, version

__all__ = ["__version__", "dygraph2onnx", "export", "version"]

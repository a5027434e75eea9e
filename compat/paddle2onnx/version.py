"""The release of paddle2onnx whose interface this follows."""

version = "2.1.0+paddlemap"
__version__ = version
__version_tuple__ = version_tuple = (2, 1, 0)

"""Build a TensorRT-RTX engine, which needs no GPU."""

from __future__ import annotations

from pathlib import Path
from typing import Any

from paddlemap.runtimes.models import Feed


def build_engine(trt: Any, path: Path, feed: Feed) -> None:
    """Raise RuntimeError if the parser or the builder rejects the file at the shapes of `feed`."""
    errors: list[str] = []

    class ErrorLogger(trt.ILogger):  # type: ignore[misc]
        def log(self, severity: object, message: str) -> None:
            if severity in (trt.ILogger.ERROR, trt.ILogger.INTERNAL_ERROR):
                errors.append(message)

    builder = trt.Builder(logger := ErrorLogger())
    parser = trt.OnnxParser(network := builder.create_network(0), logger)
    if not parser.parse_from_file(str(path)):
        raise RuntimeError(str(parser.get_error(0)))
    config, profile = builder.create_builder_config(), builder.create_optimization_profile()
    config.num_compute_capabilities = 1  # the default builds for every generation of GPU
    config.set_compute_capability(trt.ComputeCapability.SM89, 0)
    for tensor in map(network.get_input, range(network.num_inputs)):
        if tensor.is_shape_tensor:
            profile.set_shape_input(tensor.name, *[feed[tensor.name].ravel().tolist()] * 3)
        else:
            profile.set_shape(tensor.name, *[feed[tensor.name].shape] * 3)
    config.add_optimization_profile(profile)
    if builder.build_serialized_network(network, config) is None:
        raise RuntimeError(" ".join(errors[:2]))

"""Run jobs on Paddle. Each line of standard input has a job's directory and the LoD of each input.

This interpreter needs Paddle, but not paddlemap. For Paddle 1 it may be Python 3.6, so the file uses no newer syntax.
"""

import itertools
import json
import os
import shutil
import sys
import zlib  # noqa: F401 - Paddle 2.6 can crash if it is imported first
from pathlib import Path
from typing import Any

import numpy as np

LOADED_LIBRARIES: Any = []


def load_with_predictor(paddle: Any, job: Any) -> Any:
    """Return a function from {name: (array, LoD)} to the (array, LoD) of each output."""
    config = paddle.inference.Config(job["program"], os.fsencode(job["params"]))  # the path may not be UTF-8
    config.disable_gpu()
    config.disable_glog_info()
    config.disable_mkldnn()
    config.switch_ir_optim(False)
    config.delete_pass("common_subexpression_elimination_pass")  # it runs regardless, and loses equal outputs
    predictor = paddle.inference.create_predictor(config)

    def run_model(feed: Any) -> Any:
        for name in predictor.get_input_names():
            handle, (array, lod) = predictor.get_input_handle(name), feed[name]
            handle.copy_from_cpu(array)
            handle.set_lod(lod)
        predictor.run()
        handles = map(predictor.get_output_handle, predictor.get_output_names())
        return [(handle.copy_to_cpu(), handle.lod()) for handle in handles]

    return run_model


def load_with_executor(paddle: Any, job: Any) -> Any:
    """Paddle 1 has no `paddle.inference`."""
    fluid = __import__("paddle.fluid").fluid
    executor = fluid.Executor(fluid.CPUPlace())
    program, names, outputs = fluid.io.load_inference_model(".", executor, job["program"], copy_params(job["params"]))

    def run_model(feed: Any) -> Any:
        tensors = {name: fluid.LoDTensor() for name in names}
        for name, tensor in tensors.items():
            tensor.set(feed[name][0], fluid.CPUPlace())
            tensor.set_lod(feed[name][1])
        return [
            (np.array(output), output.lod()) for output in executor.run(program, tensors, outputs, return_numpy=False)
        ]

    return run_model


def copy_params(path: str) -> Any:
    """Paddle 1 reads the weights only from the program's directory."""
    if path:
        shutil.copyfile(path, "params")
    return "params" if path else None


def load_job(paddle: Any) -> Any:
    """Load the job in the working directory, and return a function that runs it on its input files."""
    Path("version").write_text(paddle.__version__)
    job = json.loads(Path("job.json").read_text())
    for path in job["libraries"]:
        if path not in LOADED_LIBRARIES:
            LOADED_LIBRARIES.append(path)
            paddle.utils.cpp_extension.load_op_meta_info_and_register_op(path)
    run_model = (load_with_executor if paddle.__version__.startswith("1.") else load_with_predictor)(paddle, job)
    Path("loaded").touch()

    def run_job(lods: Any) -> None:
        arrays = (np.load(f"input{index}.npy") for index in range(len(job["inputs"])))
        outputs = run_model(dict(zip(job["inputs"], zip(arrays, lods))))
        for index, (array, _) in enumerate(outputs):
            np.save(f"output{index}.npy", array)
        Path("lods.json").write_text(json.dumps([lod for _, lod in outputs]))

    return run_job


def main() -> None:
    replies = os.fdopen(os.dup(1), "wb", buffering=0)
    os.dup2(2, 1)  # Paddle prints to standard output
    import paddle

    home_directory = os.getcwd()
    for directory, requests in itertools.groupby(map(json.loads, sys.stdin), lambda request: request[0]):
        os.chdir(directory)
        run_job = load_job(paddle)
        for _, lods in requests:
            os.chdir(directory)
            run_job(lods)
            os.chdir(home_directory)  # Windows cannot remove a working directory
            replies.write(b"done\n")
        del run_job  # frees the model before the next one is loaded


if __name__ == "__main__":
    main()

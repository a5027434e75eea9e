"""Run `DIRECTORY/check.py ARGUMENTS` with the mappers imported, which its process for each case would repeat."""

import runpy
import sys

import onnx

from paddlemap import mappers

directory = sys.argv.pop(1)
sys.path.insert(0, directory)
list(mappers.create_registry())
onnx.defs.get_schema("Add")  # registers every schema
runpy.run_path(f"{directory}/check.py", run_name="__main__")

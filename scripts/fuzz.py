"""Export seeded mutations of saved models. Each must give a valid model or a PaddlemapError.

    python scripts/fuzz.py DIRECTORY... [--count 100000] [--seed 0]

The directories are searched for small models. Any other exception is printed once per location, with its index;
`--only N` runs that mutation again and shows the traceback.
"""

from __future__ import annotations

import argparse
import json
import random
import sys
import tempfile
import traceback
import warnings
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import paddlemap

MAX_SEED_BYTES = 40_000
EDGE_CASE_VALUES = [None, True, "", "x", -1, 0, 1, 2, 7, -(2**31), 2**31, 10**12, 2**70, 0.5, 1e308, [], [1], {}]


def mutate_bytes(data: bytes, generator: random.Random) -> bytes:
    offset, length = generator.randrange(len(data)), generator.choice([1, 1, 2, 8, 100])
    start, end = data[:offset], data[offset + length :]
    return generator.choice(
        [
            start,
            start + end,
            start + generator.randbytes(length) + end,
            start + bytes([data[offset] ^ 1 << generator.randrange(8)]) + data[offset + 1 :],
            start + bytes([generator.choice([0, 1, 2, 3, 127])]) + data[offset + 1 :],
            start + data[generator.randrange(len(data)) :][:length] + data[offset:],
        ]
    )


def iterate_slots(tree: Any) -> Iterator[tuple[Any, Any]]:
    for key in tree if isinstance(tree, dict) else range(len(tree)) if isinstance(tree, list) else ():
        if key != "OA":
            yield tree, key
            yield from iterate_slots(tree[key])


def mutate_json(data: bytes, generator: random.Random) -> bytes:
    """Most changed bytes would only break the syntax, so this changes one value."""
    document = json.loads(data)
    all_slots = list(iterate_slots(document))
    # Attributes and shapes get past the reader, and so reach the mappers.
    data_slots = [
        slot
        for container, key in all_slots
        if key == "D"
        for slot in [(container, key), *iterate_slots(container[key])]
    ]
    value_slots = [
        (container, key)
        for container, key in data_slots
        if not isinstance(container[key], str) or container[key][1:2] != "."
    ]
    (container, key), (source_container, source_key) = (
        generator.choice(generator.choice([all_slots, value_slots, value_slots])),
        generator.choice(all_slots),
    )
    if generator.random() < 0.2:
        del container[key]
    else:
        container[key] = generator.choice(
            [*EDGE_CASE_VALUES, *[json.loads(json.dumps(source_container[source_key]))] * 4]
        )
    return json.dumps(document).encode()


def export_mutation(program: Path, generator: random.Random, directory: Path) -> str:
    files = {program.suffix: program.read_bytes()}
    if (weights := program.with_suffix(".pdiparams")).exists():
        files[weights.suffix] = weights.read_bytes()
    suffix = generator.choice([program.suffix, *files])
    mutate = mutate_json if suffix == ".json" and generator.random() < 0.8 else mutate_bytes
    files[suffix] = mutate(files[suffix], generator)
    for stale_file in directory.iterdir():
        stale_file.unlink()
    for suffix, data in files.items():
        (directory / "model").with_suffix(suffix).write_bytes(data)
    try:
        paddlemap.export((directory / "model").with_suffix(program.suffix))  # it runs ONNX's full checker
    except paddlemap.PaddlemapError:
        return "refused"
    return "valid"


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("directories", nargs="+", type=Path)
    parser.add_argument("--count", type=int, default=100_000)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--only", type=int)
    options = parser.parse_args()
    warnings.simplefilter("error", RuntimeWarning)  # numpy's would be printed
    candidates = (path for directory in options.directories for path in sorted(directory.rglob("model.*")))
    programs = [
        path for path in candidates if path.suffix in (".json", ".pdmodel") and path.stat().st_size < MAX_SEED_BYTES
    ]
    result_counts: Counter[str] = Counter()
    with tempfile.TemporaryDirectory() as directory:
        for index in range(options.count) if options.only is None else [options.only]:
            generator = random.Random(f"{options.seed}/{index}")
            program = generator.choice(programs)
            try:
                result_counts[export_mutation(program, generator, Path(directory))] += 1
            except Exception as error:
                if options.only is not None:
                    raise
                frames = [
                    frame for frame in traceback.extract_tb(error.__traceback__) if "-packages" not in frame.filename
                ]
                location = f"{Path(frames[-1].filename).name}:{frames[-1].lineno} {type(error).__name__}"
                result_counts[location] += 1
                if result_counts[location] == 1:
                    print(f"{index} {program.parent.name}: {location}: {str(error)[:150]!r}", flush=True)
    crash_count = result_counts.total() - result_counts["valid"] - result_counts["refused"]
    print(f"{result_counts['valid']} valid, {result_counts['refused']} refused, {crash_count} crashed")
    return int(crash_count > 0)


if __name__ == "__main__":
    sys.exit(main())

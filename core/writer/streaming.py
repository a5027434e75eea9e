"""Stream weights into a file. While one thread writes, another reads or computes the next tensor."""

from __future__ import annotations

import itertools
import threading
from collections import deque
from collections.abc import Iterator, Sequence
from typing import BinaryIO

from paddlemap.core.tensors.dtypes import Array
from paddlemap.core.tensors.weights import Weight, get_raw_bytes

_MIN_THREADED_BYTES = 1 << 24  # below this, two threads mostly wait for each other


def _iterate_chunks(prefix: bytes, data: Array | Weight | None) -> Iterator[bytes | memoryview]:
    yield prefix
    if data is not None:
        yield from data.iterate_chunks() if isinstance(data, Weight) else [get_raw_bytes(data)]


def write_records(file: BinaryIO, records: Sequence[tuple[bytes, Array | Weight | None]]) -> None:
    """Write each record: a byte prefix, then the tensor's data."""
    lengths = [len(prefix) + (0 if data is None else data.nbytes) for prefix, data in records]
    if sum(lengths) < _MIN_THREADED_BYTES or not file.seekable():
        for record in records:
            file.writelines(_iterate_chunks(*record))
        return
    pending = deque(zip(itertools.accumulate(lengths, initial=file.tell()), records))
    failures: list[BaseException] = []
    lock = threading.Lock()

    def write_pending_records() -> None:
        try:
            while not failures:
                with lock:
                    if not pending:
                        return
                    offset, record = pending.popleft()
                for chunk in _iterate_chunks(*record):
                    with lock:
                        file.seek(offset)
                        offset += file.write(chunk)
        except BaseException as failure:  # Ctrl-C too: the other thread must stop before the file is removed
            failures.append(failure)

    worker = threading.Thread(target=write_pending_records)
    worker.start()
    write_pending_records()
    worker.join()
    if failures:
        raise failures[0]

import errno
import fcntl
import itertools
import os
import shutil
import signal
import stat
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import onnx
import pytest

from paddlemap.core.errors import PaddlemapError
from paddlemap.core.files import atomic_write, lock
from paddlemap.core.files.atomic_write import check_output, save_atomically

pytestmark = pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning", "ignore::ResourceWarning")


def save_model(path, content, external=True, producer="paddlemap", **options):
    def write_model(file, data_name):
        weight = onnx.TensorProto(name="w", data_type=onnx.TensorProto.UINT8, dims=[len(content)])
        if data_name:
            weight.data_location = onnx.TensorProto.EXTERNAL
            weight.external_data.add(key="location", value=data_name)
        else:
            weight.raw_data = content
        graph = onnx.helper.make_graph([], "g", [], [], [weight])
        file.write(onnx.helper.make_model(graph, producer_name=producer).SerializeToString())

    return save_atomically(path, write_model, (lambda file: file.write(content)) if external else None, **options)


def read_weight(path):
    return onnx.load(path, format="protobuf").graph.initializer[0].raw_data


def list_directory(path):
    return sorted(os.listdir(path.parent))


@pytest.fixture
def output_path(tmp_path):
    return tmp_path / "new" / "folder" / "m.onnx"


def test_save_removes_replaced_data_file(output_path):
    for value, external, data in [(b"a", True, ["m.onnx.data"]), (b"b", True, ["m.onnx.data"]), (b"c", False, [])]:
        save_model(output_path, value, external)
        assert (read_weight(output_path), list_directory(output_path)) == (value, ["m.onnx", *data])


def test_save_uses_and_validates_data_name(output_path):
    save_model(output_path, b"a", data_name="weights")
    save_model(output_path, b"b", data_name="weights")
    assert list_directory(output_path) == ["m.onnx", "weights"]
    for name in ("../weights", "m.onnx", ""):
        with pytest.raises(PaddlemapError, match="cannot name"):
            save_model(output_path, b"c", data_name=name)


@pytest.mark.parametrize("make_backup", [shutil.copy, os.rename, os.link])
def test_save_keeps_data_referenced_by_another_model(output_path, make_backup):
    save_model(output_path, b"old")
    make_backup(output_path, output_path.with_name("backup.onnx"))
    save_model(output_path, b"new")
    assert (read_weight(output_path.with_name("backup.onnx")), read_weight(output_path)) == (b"old", b"new")


def test_save_keeps_files_of_other_producers(output_path):
    save_model(output_path, b"theirs", producer="another")
    output_path.with_name("m.onnx.1.data").write_bytes(b"notes")
    save_model(output_path, b"a")
    save_model(output_path, b"b", external=False)
    assert list_directory(output_path) == ["m.onnx", "m.onnx.1.data", "m.onnx.data"]


@pytest.mark.parametrize(
    ("error", "raised"), [(OSError(errno.ENOSPC, "No space"), PaddlemapError), (KeyError(), KeyError)]
)
@pytest.mark.parametrize("in_data", [False, True])
def test_failed_save_preserves_old_output(output_path, error, raised, in_data):
    def write_and_fail(file, *_):
        file.write(b"half")
        raise error

    save_model(output_path, b"old")
    with pytest.raises(raised):
        save_atomically(output_path, write_and_fail, write_and_fail if in_data else lambda file: file.write(b"new"))
    assert (read_weight(output_path), list_directory(output_path)) == (b"old", ["m.onnx", "m.onnx.data"])


def fork_process(action):
    """Start `action` in a forked process, and return a function that waits for its exit code."""
    if not (child := os.fork()):
        try:
            action()
            os._exit(0)
        finally:
            os._exit(1)
    return lambda: os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])


def check_interrupted_saves(output_path, signal_number, code):
    os.fsync = lambda _: None  # it is slow, and matters only if the machine stops

    def export_until(line_index):
        lines = itertools.count()

        def trace_line(frame, event, _):
            if frame.f_code.co_filename not in (atomic_write.__file__, lock.__file__):
                return None
            if event == "line" and next(lines) == line_index:
                signal.raise_signal(signal_number)
            return trace_line

        signal.signal(signal.SIGINT, signal.default_int_handler)
        sys.settrace(trace_line)
        save_model(output_path, b"new")

    observed_contents = set()
    for line_index in itertools.count():
        save_model(output_path, b"old")
        assert len(list_directory(output_path)) == 2
        result = fork_process(lambda line_index=line_index: export_until(line_index))()
        if result == 0:
            break
        assert result == code
        observed_contents.add(read_weight(output_path))
    assert observed_contents == {b"old", b"new"}


@pytest.mark.parametrize(("signal_number", "code"), [(signal.SIGKILL, -signal.SIGKILL), (signal.SIGINT, 1)])
def test_save_interrupted_at_any_line_leaves_valid_output(output_path, signal_number, code):
    # In a new interpreter: a fork of the test process, with the runtimes that other tests loaded, can crash.
    subprocess.run([sys.executable, "-P", __file__, output_path, str(int(signal_number)), str(code)], check=True)
    assert read_weight(output_path) == b"new"


def test_concurrent_saves_leave_one_valid_output(output_path):
    def save_repeatedly(value):
        for _ in range(10):
            save_model(output_path, value * 1000)

    children = [fork_process(lambda value=value: save_repeatedly(value)) for value in (b"a", b"b")]
    with ThreadPoolExecutor() as pool:
        list(pool.map(save_repeatedly, (b"c", b"d")))
    assert [wait() for wait in children] == [0, 0]
    assert read_weight(output_path) in [value * 1000 for value in (b"a", b"b", b"c", b"d")]
    assert len(list_directory(output_path)) == 2


def test_save_preserves_permissions(output_path, tmp_path):
    (tmp_path / "ordinary").touch()
    save_model(output_path, b"a")
    assert {path.stat().st_mode for path in output_path.parent.iterdir()} == {(tmp_path / "ordinary").stat().st_mode}
    output_path.chmod(0o600)
    save_model(output_path, b"b")
    assert {stat.S_IMODE(path.stat().st_mode) for path in output_path.parent.iterdir()} == {0o600}


def test_save_follows_symlink(output_path, tmp_path):
    link = tmp_path / "latest.onnx"
    link.symlink_to(output_path)
    save_model(link, b"a")
    assert link.is_symlink()
    assert read_weight(output_path) == b"a"


def test_pipe_is_not_replaced(tmp_path):
    os.mkfifo(pipe := tmp_path / "pipe")
    with open(os.open(pipe, os.O_RDONLY | os.O_NONBLOCK), "rb") as reader:
        save_atomically(pipe, lambda file, _: file.write(b"model"))
        assert reader.read() == b"model"
    with pytest.raises(PaddlemapError, match="regular file"):
        save_model(pipe, b"a")
    assert pipe.is_fifo()


def test_save_rejects_invalid_output_paths(tmp_path):
    (source := tmp_path / "m.json").touch()
    os.link(source, tmp_path / "same")
    check_output(tmp_path / "other", [source, Path("missing")])
    with pytest.raises(PaddlemapError, match="is a directory"):
        check_output(tmp_path, [])
    with pytest.raises(PaddlemapError, match="is the input"):
        check_output(tmp_path / "same", [source])
    with pytest.raises(PaddlemapError, match="Cannot write"):
        save_model(source / "m.onnx", b"a")


def test_data_name_is_stable_when_the_preferred_one_is_taken(output_path):
    output_path.parent.mkdir(parents=True)
    output_path.with_name("m.onnx.data").write_bytes(b"notes")
    assert [save_model(output_path, value).name for value in (b"a", b"b", b"c")] == ["m.onnx.1.data"] * 3
    assert (read_weight(output_path), output_path.with_name("m.onnx.data").read_bytes()) == (b"c", b"notes")


def test_symbolic_link_loads_by_both_paths(output_path, tmp_path):
    link = tmp_path / "latest.onnx"
    link.symlink_to(output_path)
    for value in (b"a", b"b"):
        assert save_model(link, value) == tmp_path / "m.onnx.data"
        assert read_weight(link) == read_weight(output_path) == value
        assert (list_directory(link), list_directory(output_path)) == (
            ["latest.onnx", "m.onnx.data", "new"],
            ["m.onnx", "m.onnx.data"],
        )
    save_model(link, b"c", external=False)
    assert (list_directory(link), list_directory(output_path)) == (["latest.onnx", "new"], ["m.onnx"])


def test_complete_files_are_synced_before_the_rename(output_path, monkeypatch):
    synced_sizes, renamed, replace = {}, [], Path.replace

    def record_fsync(descriptor):
        synced_sizes[os.fstat(descriptor).st_ino] = os.fstat(descriptor).st_size

    def record_replace(source, destination):
        renamed.append((destination.name, synced_sizes.get(source.stat().st_ino) == source.stat().st_size))
        replace(source, destination)

    monkeypatch.setattr(os, "fsync", record_fsync)
    monkeypatch.setattr(Path, "replace", record_replace)
    save_model(output_path, b"a")
    assert renamed == [("m.onnx.data", True), ("m.onnx", True)]
    assert output_path.parent.stat().st_ino in synced_sizes


@pytest.mark.parametrize("code", [errno.ENOLCK, errno.ENOSYS, errno.EOPNOTSUPP])
def test_save_succeeds_without_file_locks(output_path, monkeypatch, code):
    def fail_flock(*_):
        raise OSError(code, os.strerror(code))

    def write_during_another_save(file, _):
        file.write(b"first")
        save_model(output_path, b"other", external=False)

    monkeypatch.setattr(fcntl, "flock", fail_flock)
    for value in (b"a", b"b"):
        save_model(output_path, value)
        assert (read_weight(output_path), list_directory(output_path)) == (value, ["m.onnx", "m.onnx.data"])
    save_atomically(output_path, write_during_another_save)
    assert (output_path.read_bytes(), list_directory(output_path)) == (b"first", ["m.onnx"])


def test_save_replaces_read_only_files_on_windows(output_path, monkeypatch):
    def deny_read_only(operation):
        def run_operation(*paths, **keywords):
            if paths[-1].exists() and not paths[-1].stat().st_mode & stat.S_IWUSR:
                raise PermissionError(errno.EACCES, "Access is denied")
            return operation(*paths, **keywords)

        return run_operation

    monkeypatch.setattr(Path, "unlink", deny_read_only(Path.unlink))
    monkeypatch.setattr(Path, "replace", deny_read_only(Path.replace))
    save_model(output_path, b"a")
    output_path.chmod(0o444)
    with pytest.raises(ZeroDivisionError):
        save_atomically(output_path, lambda *_: 1 / 0)
    save_model(output_path, b"b")
    assert (read_weight(output_path), list_directory(output_path), stat.S_IMODE(output_path.stat().st_mode)) == (
        b"b",
        ["m.onnx", "m.onnx.data"],
        0o444,
    )


if __name__ == "__main__":
    check_interrupted_saves(Path(sys.argv[1]), int(sys.argv[2]), int(sys.argv[3]))

import io
import random
import tarfile
import tempfile
import zipfile

import pytest

from paddlemap.core.errors import PaddlemapError
from paddlemap.core.readers.paddle import archives
from paddlemap.core.readers.paddle.locate import locate_model
from tests.programs import write_bias_model

parametrize_formats = pytest.mark.parametrize("suffix", [".tar", ".tar.gz", ".TGZ", ".tar.xz", ".tar.bz2", ".zip"])


@pytest.fixture(autouse=True)
def assert_no_temporary_files(tmp_path, monkeypatch):
    (tmp_path / "temp").mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path / "temp"))
    yield
    assert not list((tmp_path / "temp").iterdir())


@pytest.fixture
def members(tmp_path):
    directory = write_bias_model(tmp_path / "source" / "inference").parent
    return {f"./inner/{path.name}": path.read_bytes() for path in sorted(directory.iterdir())}


def create_archive(path, members):
    if path.suffix == ".zip":
        with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED) as archive:
            for name, data in members.items():
                archive.writestr(zipfile.ZipInfo(name), data, zipfile.ZIP_DEFLATED)
        return path
    with tarfile.open(path, {".tar": "w", ".xz": "w:xz", ".bz2": "w:bz2"}.get(path.suffix, "w:gz")) as archive:
        for name, data in members.items():
            member = tarfile.TarInfo(name)
            member.size = len(data)
            archive.addfile(member, io.BytesIO(data))
    return path


def assert_rejected(path, message):
    with pytest.raises(PaddlemapError, match=message), locate_model(path):
        pass


@parametrize_formats
def test_extraction_ignores_macos_metadata(tmp_path, members, suffix):
    macos_metadata = {"inner/._inference.pdmodel": b"\0\5", "__MACOSX/inner/other.pdmodel": b"\0\5"}
    with locate_model(create_archive(tmp_path / f"det_v2.0{suffix}", members | macos_metadata)) as files:
        assert files.name == "det_v2.0"
        assert [files.program.read_bytes(), files.params.read_bytes()] == list(members.values())
    assert not files.program.exists()


@parametrize_formats
@pytest.mark.parametrize("name", ["../escaped", "a/../../escaped", "..\\escaped", "{}/escaped"])
def test_extraction_rejects_path_traversal(tmp_path, members, suffix, name):
    assert_rejected(create_archive(tmp_path / f"m{suffix}", members | {name.format(tmp_path): b"x"}), "outside")
    assert not list(tmp_path.rglob("escaped"))


def test_extraction_rejects_external_symlink(tmp_path, members):
    path = create_archive(tmp_path / "m.tar", dict(list(members.items())[:1]))
    with tarfile.open(path, "a") as archive:
        link = tarfile.TarInfo("inner/inference.pdiparams")
        link.type, link.linkname = tarfile.SYMTYPE, str(tmp_path / "source" / "inference.pdiparams")
        archive.addfile(link)
    assert_rejected(path, "inference.pdiparams as a link to .* not a file in the archive")


def add_links(path, links, link_type=tarfile.SYMTYPE):
    with tarfile.open(path, "a") as archive:
        for name, target in links.items():
            link = tarfile.TarInfo(name)
            link.type, link.linkname = link_type, target
            archive.addfile(link)
    return path


@pytest.mark.parametrize(
    ("link_type", "links"),
    [
        (tarfile.LNKTYPE, {"inner/inference.pdiparams": "./blobs/weights"}),
        (tarfile.SYMTYPE, {"inner/inference.pdiparams": "../blobs/weights", "inner/README": "/missing"}),
        (tarfile.SYMTYPE, {"inner/inference.pdiparams": "../alias/weights", "alias": "blobs"}),
    ],
)
def test_links_inside_a_tar_are_followed(tmp_path, members, link_type, links):
    weights = members["blobs/weights"] = members.pop("./inner/inference.pdiparams")
    with locate_model(add_links(create_archive(tmp_path / "m.tar", members), links, link_type)) as files:
        assert files.params.read_bytes() == weights and not files.params.is_symlink()


@pytest.mark.parametrize("target", ["inference.pdiparams", "../../../source/inference.pdiparams", "missing"])
def test_cyclic_escaping_and_dangling_links_are_named(tmp_path, members, target):
    del members["./inner/inference.pdiparams"]
    assert_rejected(
        add_links(create_archive(tmp_path / "m.tar", members), {"inner/inference.pdiparams": target}), "as a link to"
    )


def test_copies_of_link_targets_count_towards_the_limit(tmp_path, monkeypatch):
    monkeypatch.setattr(archives, "FREE_BYTES", 0)
    path = create_archive(tmp_path / "m.tar", {"large": bytes(1 << 16)})
    assert_rejected(add_links(path, {f"link{index}": "large" for index in range(50)}), "unpacks to more than")


@parametrize_formats
def test_extraction_enforces_depth_and_member_limits(tmp_path, members, suffix, monkeypatch):
    assert_rejected(create_archive(tmp_path / f"m{suffix}", {"a/" * 40 + "b": b""}), "limit of 32 directories")
    monkeypatch.setattr(archives, "MAX_MEMBERS", 1)
    assert_rejected(create_archive(tmp_path / f"m{suffix}", members), "limit of 1 members")


@pytest.mark.parametrize("suffix", [".tgz", ".tar.xz", ".tar.bz2", ".zip"])
def test_extraction_enforces_size_limit(tmp_path, suffix, monkeypatch):
    monkeypatch.setattr(archives, "FREE_BYTES", 1 << 16)
    assert_rejected(create_archive(tmp_path / f"m{suffix}", {"zeros": bytes(1 << 20)}), "unpacks to more than")


def test_extraction_rejects_oversized_tar_header(tmp_path):
    assert_rejected(create_archive(tmp_path / "m.tgz", {"n" * (2 << 20): b""}), "a header of")


def test_extraction_rejects_wrong_gzip_checksum(tmp_path, members):
    path = create_archive(tmp_path / "m.tgz", members)
    data = bytearray(path.read_bytes())
    data[-6] ^= 1
    path.write_bytes(data)
    assert_rejected(path, "damaged")


def test_errors_name_the_archive(tmp_path, members):
    path = create_archive(tmp_path / "m.zip", members | {"./inner/inference.pdiparams": b""})
    assert_rejected(path, r"m\.zip.inner.inference\.pdiparams is not .* empty")


@parametrize_formats
def test_corrupt_archive_is_extracted_or_rejected(tmp_path, members, suffix):
    path = create_archive(tmp_path / f"m{suffix}", members)
    original, generator, error_count = path.read_bytes(), random.Random(0), 0
    for _ in range(100):
        data = bytearray(original)
        offset = generator.randrange(min(len(data), 3000))
        data[offset:] = generator.choice([b"", bytes([generator.randrange(256)]) + data[offset + 1 :]])
        path.write_bytes(data)
        try:
            with locate_model(path) as files:
                assert files.program.is_file()
        except PaddlemapError:
            error_count += 1
    assert error_count

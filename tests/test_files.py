"""A file is replaced whole or not at all."""

import errno
import os
import stat
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from mmref.errors import UserError
from mmref.files import write_whole

WRITE = "import sys, pathlib, mmref.files; mmref.files.write_whole(pathlib.Path(sys.argv[1]), b'n' * 200)"
FULL = "import resource; resource.setrlimit(resource.RLIMIT_FSIZE, (100, 100)); "


def python(program, *words, **options):
    return subprocess.run([sys.executable, "-B", "-c", program, *words], stderr=subprocess.PIPE, text=True, **options)


@pytest.mark.parametrize("linked", [False, True])
@pytest.mark.parametrize("size", [50, 150, 300])
def test_a_write_that_fails_leaves_the_old_file(tmp_path, linked, size):
    (path := tmp_path / "file").write_bytes(b"o" * size)
    if linked:
        (tmp_path / "link").hardlink_to(path)
    assert f"cannot write {path}: File too large" in python(FULL + WRITE, path).stderr
    assert [each.read_bytes() for each in tmp_path.iterdir()] == [b"o" * size] * (1 + linked)


def test_a_write_that_fails_leaves_no_new_file(tmp_path):
    assert "File too large" in python(FULL + WRITE, tmp_path / "file").stderr
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("link", [Path.symlink_to, Path.hardlink_to])
@pytest.mark.parametrize("data", [b"", b"new", b"new and longer"])
def test_mode_owner_and_links_are_kept(tmp_path, link, data):
    (path := tmp_path / "file").write_bytes(b"the old")
    path.chmod(0o751)
    os.utime(path, (0, 0))
    if os.geteuid() == 0:
        os.chown(path, 1234, 5678)
    before = path.stat()
    link(tmp_path / "link", path)
    write_whole(tmp_path / "link", data)
    after = path.stat()
    assert [each.read_bytes() for each in tmp_path.iterdir()] == [data, data]
    assert (after.st_mode, after.st_uid, after.st_gid) == (before.st_mode, before.st_uid, before.st_gid)
    assert after.st_mtime > 0


def test_a_new_file_has_the_usual_mode_even_behind_a_link(tmp_path):
    (tmp_path / "usual").touch()
    (tmp_path / "link").symlink_to(name := "n" * 255)
    write_whole(tmp_path / "link", b"new")
    assert (tmp_path / name).stat().st_mode == (tmp_path / "usual").stat().st_mode


def test_a_mounted_file_is_written_in_place(tmp_path, monkeypatch):
    def busy(*_):
        raise OSError(errno.EBUSY, "Device or resource busy")

    (path := tmp_path / "file").write_bytes(b"the old")
    monkeypatch.setattr(Path, "replace", busy)
    write_whole(path, b"new")
    assert [each.read_bytes() for each in tmp_path.iterdir()] == [b"new"]


def test_a_fifo_stays_one(tmp_path):
    os.mkfifo(path := tmp_path / "fifo")
    with ThreadPoolExecutor() as pool:
        writing = pool.submit(write_whole, path, b"n" * 200_000)
        assert path.read_bytes() == b"n" * 200_000
        writing.result()
    assert stat.S_ISFIFO(path.stat().st_mode)


def test_standard_output_is_written_where_it_stands(tmp_path):
    assert python(WRITE, "/dev/stdout", stdout=subprocess.PIPE).stdout == "n" * 200
    (log := tmp_path / "log").write_text("earlier ")
    with log.open("a") as file:
        python(WRITE + "; print(' later')", "/dev/stdout", stdout=file)
    assert log.read_text() == f"earlier {'n' * 200} later\n"


@pytest.mark.parametrize(("name", "cause"), [("missing/file", "No such file"), (".", "Is a directory")])
def test_the_cause_is_named(tmp_path, name, cause):
    with pytest.raises(UserError, match=f"cannot write .*: {cause}"):
        write_whole(tmp_path / name, b"new")

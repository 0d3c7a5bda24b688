"""Reading a user's JSON file, and writing a file so that a failure leaves the old one as it was."""

import errno
import json
import os
import shutil
import stat
import sys
from contextlib import suppress
from pathlib import Path

from mmref.errors import UserError

FILE_BYTES = 2 << 30
# The folder is read-only, the file has another owner, or it is a mount point, as in a container.
NOT_REPLACEABLE = (errno.EACCES, errno.EPERM, errno.EROFS, errno.EBUSY)


def read_text(path: Path) -> str:
    """JSON text in any of the encodings that editors and PowerShell save it in."""
    try:
        with path.open("rb") as file:
            data = file.read(FILE_BYTES + 1) if path.stat().st_size <= FILE_BYTES else None
        if data is None or len(data) > FILE_BYTES:
            raise UserError(f"{path} is larger than {FILE_BYTES >> 20} MiB")
        return data.decode(json.detect_encoding(data))
    except OSError as error:
        raise UserError(f"cannot read {path}: {error.strerror}") from None
    except UnicodeError:
        raise UserError(f"{path} is not UTF-8 text") from None


def write_whole(path: Path, data: bytes) -> None:
    """Replaces the file whole or not at all, keeping its mode, owner and links. A pipe or device is just written to."""
    try:
        _write(path, data)
    except OSError as error:
        raise UserError(f"cannot write {path}: {error.strerror}") from None


def _write(path: Path, data: bytes) -> None:
    try:
        old = path.stat()
    except FileNotFoundError:
        _replace(path.resolve(), data, None)
        return
    if descriptor := standard_stream(old):
        with open(descriptor, "wb", closefd=False) as stream:  # reopening would truncate what `>>` appends to
            stream.write(data)
    elif not stat.S_ISREG(old.st_mode):
        path.write_bytes(data)
    elif old.st_nlink != 1:  # a rename would leave its other names with the old contents
        _overwrite(path, data)
    else:
        os.close(os.open(path, os.O_WRONLY))  # a rename would ignore that the file is read-only
        try:
            _replace(path.resolve(), data, old)
        except OSError as error:
            if error.errno not in NOT_REPLACEABLE:
                raise
            _overwrite(path, data)


def standard_stream(file: os.stat_result) -> int | None:
    """1 if the file is this process's standard output, and 2 if it is its standard error."""
    for descriptor in (1, 2):
        with suppress(OSError):  # it may be closed
            if file.st_ino and os.path.samestat(file, os.fstat(descriptor)):  # Windows gives all devices inode 0
                return descriptor
    return None


def _replace(path: Path, data: bytes, old: os.stat_result | None) -> None:
    draft = path.with_name(f".mmref-{os.urandom(8).hex()}.tmp")
    file = open(draft, "xb", opener=lambda name, flags: os.open(name, flags, 0o600 if old else 0o666))  # noqa: SIM115
    try:
        with file:
            file.write(data)
            file.flush()
            os.fsync(file.fileno())  # some filesystems only now say that they are full
        if old:
            if sys.platform != "win32":
                os.chown(draft, old.st_uid, old.st_gid)
            shutil.copystat(path, draft)  # unlike `copymode`, this keeps access lists too
            os.utime(draft)
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)


def _overwrite(path: Path, data: bytes) -> None:
    """For a file that a rename cannot replace. It grows first, so a full disk shows before any old byte changes."""
    with path.open("r+b", buffering=0) as file:
        before = file.readall()

        def put(content: bytes, position: int) -> None:
            file.seek(position)
            while file.tell() < len(content):
                file.write(memoryview(content)[file.tell() :])
            os.fsync(file.fileno())

        try:
            put(data, len(before))
            put(data, 0)
            file.truncate(len(data))
        except BaseException:
            file.truncate(len(before))
            put(before, 0)
            raise

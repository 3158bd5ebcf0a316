"""The checksum of a results file: a last line, which HDF5 ignores, with the SHA-256 of all the bytes before it.

It is tested before HDF5 reads anything, since a damaged file can crash or hang that library. An empty group marks the
file as one that must end in such a line. An attribute would not do: xarray would copy it into every file that a user
saves from the results.
"""

import functools
import hashlib
from pathlib import Path

import h5py

from rsjax.io.archive import DamagedFileError

_GROUP, _PREFIX = "ends_with_sha256", b"\nrsjax sha256 "
_LINE_BYTES = len(_PREFIX) + 65
_BYTES_AT_ONCE = 2**20
_REMEMBERED_BYTES = 10**8  # A file this large is read through once in a process, while it stays as it is.


def seal(path: Path) -> None:
    """Give a finished file its checksum."""
    with h5py.File(path, "a") as file:
        file.create_group(_GROUP)
    line = _line(path, path.stat().st_size)
    with path.open("ab") as file:
        file.write(line)


def is_sealed(path: Path) -> bool:
    """Whether the file ends with a checksum."""
    return _last_line(path).startswith(_PREFIX)


def check_seal(path: Path) -> None:
    """Refuse a file that fails its checksum or has lost it. One that never had a checksum passes."""
    if is_sealed(path):
        status = path.stat()
        line = _remembered_line if status.st_size > _REMEMBERED_BYTES else _line
        whole = line(path, status.st_size - _LINE_BYTES, status.st_ino, status.st_ctime_ns) == _last_line(path)
    else:
        with h5py.File(path, "r") as file:
            whole = _GROUP not in list(file)
    if not whole:
        raise DamagedFileError(
            f"{path} is damaged, or another program has changed it: it fails its checksum. Running the sweep again "
            "in its folder rebuilds it from the checkpoints."
        )


def _last_line(path: Path) -> bytes:
    with path.open("rb") as file:
        file.seek(max(path.stat().st_size - _LINE_BYTES, 0))
        return file.read()


def _line(path: Path, size: int, *version: int) -> bytes:
    """The checksum of the first `size` bytes. `version` is only a key for the cache."""
    checksum = hashlib.sha256()
    with path.open("rb") as file:
        for done in range(0, size, _BYTES_AT_ONCE):
            checksum.update(file.read(min(_BYTES_AT_ONCE, size - done)))
    return _PREFIX + checksum.hexdigest().encode() + b"\n"


_remembered_line = functools.lru_cache(_line)

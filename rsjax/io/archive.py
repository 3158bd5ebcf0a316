"""The container of every stored policy and checkpoint: an .npz of plain arrays with a versioned JSON header."""

import contextlib
import json
import os
import tokenize
import uuid
import zipfile
import zlib
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from rsjax.core.errors import InputError, TooLargeError
from rsjax.core.memory import format_bytes, memory_budget

_HEADER = "header.json"


class DamagedFileError(InputError):
    """A stored file that is cut short, fails its checksums, or is not of the expected kind."""


@contextlib.contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """A scratch path beside `path`, which replaces it once the block has written it whole. A failure loses nothing."""
    scratch = path.with_name(f".{path.stem}.{uuid.uuid4().hex[:12]}.partial{path.suffix}")
    try:
        yield scratch
        with scratch.open("r+b") as file:
            os.fsync(file.fileno())
        scratch.replace(path)
    finally:
        scratch.unlink(missing_ok=True)


def write_archive(
    path: Path, kind: str, version: int, header: Mapping[str, Any], arrays: Mapping[str, Any], *, compress: bool = False
) -> None:
    """Store `arrays` and a JSON `header`, atomically."""
    method = zipfile.ZIP_DEFLATED if compress else zipfile.ZIP_STORED
    with replacing(path) as scratch, zipfile.ZipFile(scratch, "w", method, compresslevel=1) as archive:
        archive.writestr(_HEADER, json.dumps({"format": kind, "version": version, **header}))
        for name, array in arrays.items():
            with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                np.lib.format.write_array(member, np.asarray(array), allow_pickle=False)


def read_archive(
    path: Path, kind: str, version: int, *, prefix: str = ""
) -> tuple[dict[str, Any], dict[str, np.ndarray]]:
    """The header, and the arrays whose names start with `prefix`, of a file no newer than `version`.

    Unpacked, the file may take at most half of this machine's memory.
    """
    with path.open("rb") as file:
        try:
            with zipfile.ZipFile(file) as archive:
                if (size := sum(member.file_size for member in archive.infolist())) > memory_budget():
                    raise TooLargeError(
                        f"{path} unpacks to {format_bytes(size)}, and the limit is {format_bytes(memory_budget())}, "
                        "half of this machine's memory."
                    )
                header = json.loads(archive.read(_HEADER))
                found, stored = header["format"], int(header["version"])
                arrays = {}
                for name in archive.namelist():
                    if name != _HEADER and name.startswith(prefix):
                        with archive.open(name) as member:
                            arrays[name.removesuffix(".npy")] = np.lib.format.read_array(member, allow_pickle=False)
                            member.read()  # The checksum is tested at the end of the member.
        except TooLargeError:
            raise
        except (
            zipfile.BadZipFile,
            zlib.error,
            KeyError,
            ValueError,
            TypeError,
            EOFError,
            RuntimeError,
            OSError,
            SyntaxError,
            tokenize.TokenError,
        ) as error:
            raise DamagedFileError(f"{path} is damaged, or is not an {kind} file: {error}") from None
    if found != kind:
        raise DamagedFileError(f"{path} is an {found} file, not an {kind} file.")
    if stored > version:
        raise InputError(f"{path} has format version {stored}, and this rsjax reads up to {version}. Upgrade rsjax.")
    return header, arrays

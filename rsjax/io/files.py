"""Reading a file within a size limit, and writing one so that a failure loses nothing."""

import contextlib
import os
import uuid
from collections.abc import Iterator
from pathlib import Path

from rsjax.core import InputError, TooLargeError, format_bytes, memory_budget


def read_bytes(path: Path, *, expansion: int = 40) -> bytes:
    """The content of a file, refused if `expansion` times its size would not fit in memory. 40 suits a table."""
    most = memory_budget() // expansion
    try:
        with path.open("rb") as file:
            if path.stat().st_size > most or len(content := file.read(most + 1)) > most:
                raise TooLargeError(
                    f"{path} is larger than {format_bytes(most)}, the most that can be read with this machine's memory."
                )
    except OSError as error:
        raise InputError(f"{path} cannot be read: {error.strerror}.") from None
    return content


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


@contextlib.contextmanager
def writing(path: str | os.PathLike[str], overwrite: bool) -> Iterator[Path]:
    """The user's `path`, with its folder made, unless a file there would be lost. A failure names the path."""
    path = Path(path)
    if path.name in ("", "..") or os.path.isdir(path):  # noqa: PTH112  `Path.is_dir` raises for a name that is too long.
        raise InputError(f"the file to write is {str(path)!r}, which is a folder or an empty name; give a file's name.")
    if not overwrite and os.path.lexists(path):
        raise InputError(f"{path} exists; choose another name, or pass overwrite=True.")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        yield path
    except OSError as error:
        raise InputError(f"{path} cannot be written: {error.strerror}.") from None

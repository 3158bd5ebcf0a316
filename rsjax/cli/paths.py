"""The files that a configuration names."""

import contextlib
import os
import zipfile
from pathlib import Path

from rsjax.core import InputError, check_memory, memory_budget


def located(name: str, folder: Path) -> Path:
    """The path that a configuration in `folder` means by `name`. A "~" of no known user stays as it is."""
    if "\0" in name:
        raise InputError(f"the path {name!r} holds a null character; remove it.")
    return folder / os.path.expanduser(name)  # noqa: PTH111 (Path.expanduser raises for an unknown user)


def check_unpacked(path: Path, memory: int | str | None) -> None:
    """Refuse an .npz file whose arrays would not fit in `memory`, from its directory alone."""
    # Whatever else is wrong with the file, its reader will say.
    with contextlib.suppress(zipfile.BadZipFile, OSError, UnicodeError, NotImplementedError):
        if not path.is_file():
            return
        with zipfile.ZipFile(path) as archive:
            size = sum(entry.file_size for entry in archive.infolist())
        check_memory(
            f"to unpack, {path}", size, "Use smaller arrays, or give more memory.", budget=memory_budget(memory)
        )

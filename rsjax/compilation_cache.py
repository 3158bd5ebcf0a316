"""Mending JAX's cache of compiled programs. Importing this module does not import JAX.

JAX writes an entry in place, and never replaces one. So an entry that a kill or a full disk has cut short would make
every later run warn and compile again.
"""

import contextlib
import dataclasses
import glob
import re
import warnings
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from rsjax.errors import RsjaxWarning

_COMPLAINT = re.compile(r"Error (reading|writing) persistent compilation cache entry for '(.*?)': (.*)", re.S)


@contextlib.contextmanager
def healing_cache() -> Iterator[None]:
    """Answer JAX's warning about an entry that it cannot read by deleting the entry, which JAX then writes anew."""
    show = warnings.showwarning
    if isinstance(show, _Healer):  # An outer context, or another thread's.
        yield
        return
    warnings.showwarning = _Healer(show)
    try:
        yield
    finally:
        warnings.showwarning = show


@dataclasses.dataclass(frozen=True)
class _Healer:
    show: Callable[..., None]

    def __call__(self, message: Any, category: type[Warning], *place: Any, **more: Any) -> None:
        if complaint := _COMPLAINT.match(str(message)):
            message, category = RsjaxWarning(_mend(*complaint.groups())), RsjaxWarning
        self.show(message, category, *place, **more)


def _mend(action: str, program: str, cause: str) -> str:
    """What to tell the user. JAX names the program and not the entry, so all entries of that name go."""
    import jax

    folder = jax.config.values["jax_compilation_cache_dir"]
    if action == "reading":
        with contextlib.suppress(OSError):
            entries = list(Path(folder).glob(f"{glob.escape(program)}-*-cache"))
            for entry in entries:
                entry.unlink(missing_ok=True)
            if entries:
                return f"a compiled program in {folder} was damaged, and is being replaced. The results are unaffected."
    return f"there was an error in {action} the compiled programs in {folder} ({cause}). The folder can be deleted."

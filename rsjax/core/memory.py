"""Memory budgets: reading them, printing them, and refusing what would exceed them."""

import contextlib
import functools
import math
import re
import sys
from pathlib import Path

import jax
import psutil

from rsjax.core.node import PyTree
from rsjax.errors import InputError, TooLargeError


def memory_budget(memory: int | float | str | None = None) -> int:
    """Bytes allowed by `memory`: a byte count, text such as "2GB", or None for half of this machine's memory."""
    if memory is None:
        return int(min(psutil.virtual_memory().total, _group_limit(Path("/")))) // 2
    with contextlib.suppress(ValueError, OverflowError):
        if (size := int(memory) if type(memory) in (int, float) else _parse_size(str(memory))) > 0:
            return size
    raise InputError(f'memory is {memory!r}; give a positive size such as "500MB" or "2GB".')


def _parse_size(text: str) -> int:
    from pydantic import ByteSize, TypeAdapter

    return int(TypeAdapter(ByteSize).validate_python(text.replace(",", "_")))  # It would stop reading at a comma.


def tree_bytes(tree: PyTree) -> int:
    """The size of a pytree of arrays, or of their shapes."""
    arrays = (leaf for leaf in jax.tree.leaves(tree) if hasattr(leaf, "dtype"))
    return sum(math.prod(array.shape) * getattr(array.dtype, "itemsize", 8) for array in arrays)


def check_memory(what: str, needed: float, advice: str, *, share: float = 1.0, budget: int | None = None) -> None:
    """Refuse `what`, before it is allocated, if it needs more bytes than this share of the budget."""
    if needed > (limit := share * (memory_budget() if budget is None else budget)):
        raise TooLargeError(
            f"{what} would need {format_bytes(needed)}, and the limit is {format_bytes(limit)}. {advice}"
        )


def format_bytes(count: float) -> str:
    """A size as people write it.

    >>> format_bytes(2.5e9)
    '2.5 GB'
    """
    from pydantic import ByteSize

    return ByteSize(min(count, sys.float_info.max)).human_readable(decimal=True, separator=" ")


@functools.cache
def _group_limit(root: Path) -> float:
    """The least limit of this process's control groups and of those above them, on the Linux system under `root`."""
    usual = [("", "/", "/sys/fs/cgroup"), ("memory", "/", "/sys/fs/cgroup/memory")]
    mounts = re.findall(
        r"^\S+ \S+ \S+ (\S+) (\S+) .* - cgroup(2| .*\bmemory\b)", _text(root / "proc/self/mountinfo"), re.M
    )
    groups = re.findall(r"^\d+:([^:]*):(.*)", _text(root / "proc/self/cgroup"), re.M)
    limits = []
    # Version 2 has one hierarchy, which names no controller. A container sees only the part from `top` down.
    for controller, top, point in usual + [("" if kind == "2" else "memory", *where) for *where, kind in mounts]:
        own = [Path(path) for names, path in groups if controller in names.split(",")]
        inside = next((path.relative_to(top) for path in own if path.is_relative_to(top)), Path())
        for folder in (root / point.lstrip("/") / group for group in (inside, *inside.parents)):
            limits += [_text(folder / name).strip() for name in ("memory.max", "memory.high", "memory.limit_in_bytes")]
            limits += re.findall(r"^hierarchical_memory_limit (\d+)", _text(folder / "memory.stat"), re.M)
    return min((int(limit) for limit in limits if limit.isdecimal()), default=math.inf)


def _text(path: Path) -> str:
    try:
        return path.read_text(errors="replace")
    except OSError:
        return ""

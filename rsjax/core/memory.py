"""Memory budgets: reading them, printing them, and refusing what would exceed them."""

import functools
import math
import re
from pathlib import Path

import psutil

from rsjax.errors import InputError, TooLargeError

_UNITS = {"": 1, "k": 10**3, "m": 10**6, "g": 10**9, "t": 10**12}


def memory_budget(memory: int | float | str | None = None) -> int:
    """Bytes allowed by `memory`: a byte count, text such as "2GB", or None for half of this machine's memory."""
    if memory is None:
        return _machine_memory() // 2
    match = re.fullmatch(r"(\d+\.?\d*)\s*(?:([kmgt])(i?))?b?", str(memory).strip().lower())
    if match is None or float(match[1]) <= 0:
        raise InputError(f'memory is {memory!r}; give a positive size such as "500MB" or "2GB".')
    unit = match[2] or ""
    return int(float(match[1]) * (1024 ** list(_UNITS).index(unit) if match[3] else _UNITS[unit]))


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
    for unit in "tgmk":
        if count >= _UNITS[unit]:
            return f"{count / _UNITS[unit]:,.1f} {unit.upper()}B"
    return f"{count:.0f} B"


def _machine_memory() -> int:
    """Physical memory, or the limit of the container or the job if that is lower."""
    return int(min(psutil.virtual_memory().total, _group_limit(Path("/"))))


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
    for controller, top, point in usual + [("" if kind == "2" else "memory", *place) for *place, kind in mounts]:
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

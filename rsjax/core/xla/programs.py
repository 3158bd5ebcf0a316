"""Keeping the compiled programs of a long process within the number of memory mappings that Linux allows.

Each kernel that XLA compiles for the CPU takes mappings of its own, several hundred for one sweep, and JAX keeps every
program. At the limit, usually 65,530, the compiler ends the process with a segmentation fault.
"""

import gc
import math
import sys
import time
from pathlib import Path
from typing import Any

import jax

_SECONDS_BETWEEN_COUNTS = 1.0  # A count takes a microsecond for each mapping.

BRIEF_OPTIONS: dict[str, Any] = {"xla_backend_optimization_level": 0}
"""The compiler's options for a program that runs for a moment. The older code generator takes a third of the time."""
if jax.__version_info__ < (0, 11):
    BRIEF_OPTIONS["xla_cpu_use_fusion_emitters"] = False

_counted_at = -math.inf
_kept = 0
"""The mappings that were left after the last release, which are not those of programs."""


def make_room_to_compile(*caches: dict[Any, Any]) -> None:
    """Empty JAX's caches, and these of the caller's, once programs hold half of the mappings that they could."""
    global _counted_at, _kept
    if sys.platform != "linux" or time.monotonic() - _counted_at < _SECONDS_BETWEEN_COUNTS:
        return
    _counted_at = time.monotonic()
    try:
        crowded = 2 * _mappings() > _kept + _most_mappings()
    except OSError:  # A sandbox may hide /proc.
        return
    if crowded:
        for cache in caches:
            cache.clear()
        jax.clear_caches()
        gc.collect()
        _kept = _mappings()


def _mappings() -> int:
    return Path("/proc/self/maps").read_bytes().count(b"\n")


def _most_mappings() -> int:
    return int(Path("/proc/sys/vm/max_map_count").read_text())

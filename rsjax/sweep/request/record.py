"""Which episodes are recorded.

The automatic grids are nested: a longer sweep's points are among those of a shorter one, as far as that went. A
finished sweep can therefore be extended to exactly the results of an unbroken one.
"""

import itertools
import math
from collections.abc import Mapping
from typing import TypeAlias

import numpy as np

from rsjax.core import InputError, TooLargeError, check_count

Record: TypeAlias = int | str | Mapping[str, int] | None

MOST_POINTS, _MOST_LOG_POINTS = 10**8, 10**6


def recorded_episodes(record: Record, episodes: int, *, default_points: int = 200) -> np.ndarray:
    """The recorded episodes, from 1, ending with the last.

    >>> recorded_episodes(4, 10), recorded_episodes({"log": 5}, 10)
    (array([ 4,  8, 10]), array([ 1,  2,  4,  8, 10]))
    """
    if (stride := _stride(record, episodes, default_points)) is None:
        return _logarithmic(record["log"], episodes)  # type: ignore[index, arg-type]
    points = np.arange(stride, episodes + stride, stride)
    points[-1] = episodes
    return points


def count_recorded(record: Record, episodes: int, *, default_points: int = 200) -> int:
    """How many episodes are recorded. Too many are refused before any is listed."""
    stride = _stride(record, episodes, default_points)
    count = len(recorded_episodes(record, episodes)) if stride is None else -(-episodes // stride)
    if count > MOST_POINTS:
        raise TooLargeError(
            f"record is {record!r}, which records {count:,} episodes of each run, and the limit is {MOST_POINTS:,}. "
            "Give a longer stride, or a number of points as {log = 200}."
        )
    return count


def _stride(record: Record, episodes: int, default_points: int) -> int | None:
    """The episodes between records, or None if they are spaced logarithmically."""
    if isinstance(record, Mapping) and set(record) == {"log"}:
        if episodes <= check_count("record.log", record["log"], at_least=2):
            return 1
        check_count("record.log", record["log"], at_least=2, at_most=_MOST_LOG_POINTS)
        return None
    if record is None:
        strides = (digit * 10**power for power in itertools.count() for digit in (1, 5))
        return next(stride for stride in strides if episodes <= stride * default_points)
    if isinstance(record, str) and record == "all":
        return 1
    if np.iterable(record):
        raise InputError(f'record is {record!r}; give a stride, "all", or a number of points as {{log = 200}}.')
    return check_count("record", record)


def _logarithmic(most: int, episodes: int) -> np.ndarray:
    """At most `most` points, at whole powers of 2^spacing for a spacing that is itself a power of two."""
    for power in itertools.count(-most.bit_length()):
        exponents = np.arange(0, math.log2(episodes), 2.0**power)
        points = np.unique(np.append(np.round(np.exp2(exponents)).astype(np.int64), episodes))
        if len(points) <= most:
            break
    return points

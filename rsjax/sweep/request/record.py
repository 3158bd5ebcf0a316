"""Which episodes are recorded.

The automatic grids are nested: a longer sweep's points are among those of a shorter one, as far as that went. A
finished sweep can therefore be extended to exactly the results of an unbroken one.
"""

import itertools
import math
from collections.abc import Mapping
from typing import TypeAlias

import numpy as np

from rsjax.core import InputError, check_count

Record: TypeAlias = int | str | Mapping[str, int] | None


def recorded_episodes(record: Record, episodes: int, *, default_points: int = 200) -> np.ndarray:
    """The recorded episodes, from 1, ending with the last.

    >>> recorded_episodes(4, 10), recorded_episodes({"log": 5}, 10)
    (array([ 4,  8, 10]), array([ 1,  2,  4,  8, 10]))
    """
    if isinstance(record, Mapping) and set(record) == {"log"}:
        return _logarithmic(check_count("record.log", record["log"], at_least=2), episodes)
    if record is None:
        strides = (digit * 10**power for power in itertools.count() for digit in (1, 5))
        stride = next(stride for stride in strides if episodes <= stride * default_points)
    elif record == "all":
        stride = 1
    elif isinstance(record, str | Mapping):
        raise InputError(f'record is {record!r}; give a stride, "all", or a number of points as {{log = 200}}.')
    else:
        stride = check_count("record", record)
    return np.append(np.arange(stride, episodes, stride), episodes)


def _logarithmic(most: int, episodes: int) -> np.ndarray:
    """At most `most` points, at whole powers of 2^spacing for a spacing that is itself a power of two."""
    if episodes <= most:
        return np.arange(1, episodes + 1)
    for power in itertools.count(-most.bit_length()):
        exponents = np.arange(0, math.log2(episodes), 2.0**power)
        points = np.unique(np.append(np.round(np.exp2(exponents)).astype(np.int64), episodes))
        if len(points) <= most:
            break
    return points

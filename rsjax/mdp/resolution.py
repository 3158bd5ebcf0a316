"""Choosing a lattice: the rewards' common step where that is affordable, and else a step to round them to."""

import math
from collections.abc import Sequence
from fractions import Fraction
from typing import Any, NamedTuple

import numpy as np

from rsjax.core import TooLargeError, check_number
from rsjax.mdp.lattice import Lattice

NOISE = 1e-11  # A reward this near a lattice point, relative to the largest reward, is on it.
MOST_ATOMS = 2**30
_LARGEST_DENOMINATOR = 10**6
# What the automatic lattice may cost a planner: multiply-adds, and entries of the policy's table.
_EXACT_WORK, _ROUNDED_WORK, _TABLE_ENTRIES, _MOST_ROUNDED_ATOMS = 2e11, 1e10, 2e9, 200_000


class AtomLimits(NamedTuple):
    """The most returns that are affordable on an exact lattice, and the number to aim at when rewards are rounded."""

    exact: int
    rounded: int


def choose_lattice(sources: Sequence[Any], resolution: float | None, limits: AtomLimits | None = None) -> Lattice:
    """One lattice for the rewards of all `sources`, which are MDPs or hypothesis classes of one horizon.

    Without a `resolution`, it takes the rewards' common step if that gives fewer than ``limits.exact`` returns.
    Otherwise it rounds them to the finest step of the form 1, 2 or 5 times a power of ten that gives about
    ``limits.rounded`` at most. The default limits are those of a planner on the first source.
    """
    rewards = [np.concatenate(step) for step in zip(*(source._possible_rewards() for source in sources), strict=True)]
    if resolution is not None:
        check_number("resolution", resolution, above=0)
        return _round_to(rewards, float(resolution), float(resolution))
    limits = limits or planner_limits(sources[0], rewards)
    width, step = sum(float(np.ptp(values)) for values in rewards), common_step(np.concatenate(rewards))
    if step is None or width / step >= limits.exact:
        step = round_up(width / limits.rounded) if width > 0 else round_up(1e-12 * max(abs(r[0]) for r in rewards))
    return _round_to(rewards, step, None)


def finest_chosen(sources: Sequence[Any]) -> float | None:
    """The finest resolution that a user gave any of `sources`, or None. A shared lattice keeps it."""
    return min((source.lattice.resolution for source in sources if source.lattice.resolution), default=None)


def planner_limits(mdp: Any, rewards: Sequence[np.ndarray], most: int = MOST_ATOMS) -> AtomLimits:
    """The returns, up to `most`, on which one recursion over an MDP of this size is affordable."""
    ranges = np.array([np.ptp(values) for values in rewards])
    # The recursion's window at a step is the range that remains: this is their sum, in whole lattices.
    windows = max(1.0, float(ranges[::-1].cumsum().sum() / ranges.sum())) if ranges.any() else 1.0
    work = windows * mdp.probability[0].size + mdp.horizon * mdp.num_states * mdp.num_outcomes
    fitting = _TABLE_ENTRIES / (mdp.num_states * (windows + 64))
    affordable = max(100, int(min(_ROUNDED_WORK / work, fitting / 8, _MOST_ROUNDED_ATOMS)))
    return AtomLimits(min(max(affordable, int(min(_EXACT_WORK / work, fitting))), most), min(affordable, most))


def common_step(values: np.ndarray) -> float | None:
    """The largest number of which every value is a whole multiple up to float noise, or None.

    >>> common_step(np.array([0.1 + 0.2, 0.5, -1.0]))
    0.1
    """
    largest = float(np.abs(values).max())
    if largest == 0:
        return 1.0
    ratios, parts = np.unique(values) / largest, 1
    while (off := np.abs(ratios * parts - np.round(ratios * parts)) > NOISE * parts).any():
        finer = math.lcm(parts, Fraction(ratios[off][0]).limit_denominator(_LARGEST_DENOMINATOR).denominator)
        if finer == parts or finer > _LARGEST_DENOMINATOR:
            return None
        parts = finer
    return _tidy(largest / parts)


def round_up(value: float) -> float:
    """The least number of the form 1, 2 or 5 times a power of ten that is at least `value`."""
    exponent = math.floor(math.log10(value))
    return next(step for digit in (1, 2, 5, 10) if (step := float(f"{digit}e{exponent}")) >= value)


def _tidy(step: float) -> float:
    """`step` without float noise, where it is a short decimal."""
    short = float(f"{step:.8g}")
    return short if abs(short - step) <= 1e-12 * step else step


def _round_to(rewards: Sequence[np.ndarray], step: float, resolution: float | None) -> Lattice:
    largest = max(float(np.abs(values).max()) for values in rewards)
    width = sum(float(np.ptp(values)) for values in rewards)
    if width / step > MOST_ATOMS or largest / step > 2**53:
        raise TooLargeError(
            f"resolution {step:g} gives {max(width, largest) / step:.3g} possible returns, and the limit is "
            f"{MOST_ATOMS:,}. Use a coarser resolution, such as {round_up(max(width, largest) / 1e5):g}."
        )
    units = [np.round(values / step).astype(np.int64) for values in rewards]
    factor = int(np.gcd.reduce(np.concatenate(units))) or 1
    errors = [values - step * whole for values, whole in zip(rewards, units, strict=True)]
    exact = max(np.abs(error).max() for error in errors) <= min(2 * NOISE * largest, 1e-4 * step)
    below, above = sum(min(error.min(), 0) for error in errors), sum(max(error.max(), 0) for error in errors)
    return Lattice(
        step=_tidy(step * factor),
        low=tuple(int(whole.min()) // factor for whole in units),
        high=tuple(int(whole.max()) // factor for whole in units),
        error=(0.0, 0.0) if exact else (float(below), float(above)),
        resolution=resolution,
    )

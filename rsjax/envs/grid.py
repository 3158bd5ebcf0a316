"""The optimum of a problem with continuous states, by dynamic programming on a grid."""

import functools
import math
from typing import ClassVar, NamedTuple

import jax
import numpy as np
import scipy

from rsjax.core import InputError, PyTree, Scalar, TooLargeError, check_memory, check_number, is_traced
from rsjax.core.user_code import is_built_in
from rsjax.mdp import MDP, Environment
from rsjax.risk import RiskMeasure, form_of, parse

REACH = 4.5  # Standard deviations that a grid covers: 7 parts in a million lie beyond.
_MOST_SECONDS = 10  # By the grid's own estimate, so that the machine's speed does not decide what a sweep records.

State = tuple[jax.Array, ...]  # The step, and then whatever else a built-in environment carries.
Transition = tuple[jax.Array, State, jax.Array, jax.Array]  # The answer of `Environment.step`.


class Utility(NamedTuple):
    """A utility of the return less a threshold, and the evenly spaced positions at which a recursion keeps its values.

    A position is the reward so far less the threshold. The utility is min(x, 0) if `capped`, and otherwise x.
    """

    positions: np.ndarray
    step: float
    capped: bool

    def of(self, rewards: Scalar) -> np.ndarray:
        """The utility of ending with each of these rewards, at each position on a new last axis."""
        ends = np.asarray(rewards, np.float32)[..., None] + self.positions.astype(np.float32)
        return np.minimum(ends, 0) if self.capped else ends

    def extended(self, values: np.ndarray, count: int) -> np.ndarray:
        """Expected utilities, with `count` more positions at each end."""
        ramp = self.step * np.arange(1, count + 1, dtype=values.dtype)
        return np.concatenate([values[..., :1] - ramp[::-1], values, values[..., -1:] + ramp * (not self.capped)], -1)


class GridSize(NamedTuple):
    """What a recursion needs."""

    positions: tuple[float, float, float]  # The first, the last and their step.
    memory: float  # In bytes.
    seconds: float  # Roughly, on one core.


class GridEnvironment(Environment):
    """A built-in environment whose states are few enough to put on a grid."""

    _spacings: ClassVar[tuple[float, float]]  # A coarse grid and a fine one.

    def optimum(self, risk: RiskMeasure | str, spacing: float | None = None) -> float:
        """The best mean or CVaR that any policy reaches, from a grid. It is an estimate, and not a bound.

        Args:
            risk: `Mean` or a `CVaR`, or its SPEC.
            spacing: The distance between the grid's points, at most 1: in standard deviations of one step's noise or,
                in the maze, in cells. By default two grids are solved, and their values are extrapolated to spacing 0.
        """
        risk = parse(risk)
        if (tau := _tau_of(risk)) is None:
            raise InputError(f"the grid gives the optimum of the mean or of one CVaR, and the measure is {risk!r}.")
        if is_traced(self) or any(map(np.ndim, jax.tree.leaves(self))):
            raise InputError("optimum needs one environment with plain numbers; call it outside jax.jit and jax.vmap.")
        if spacing is None:
            # The error is about proportional to the square of the spacing.
            fine, coarse = (self.optimum(risk, spacing) for spacing in reversed(self._spacings))
            return fine + (fine - coarse) / ((self._spacings[0] / self._spacings[1]) ** 2 - 1)
        check_number("spacing", spacing, at_least=1e-6, at_most=1)
        check_memory(f"a grid of spacing {spacing:g}", self._size(spacing).memory, "Use a wider spacing.")
        fields, structure = jax.tree.flatten(self)
        positions, values = _solved(structure, tuple(map(float, fields)), spacing, tau < 1)
        return float(np.max(values / tau - positions))

    def _size(self, spacing: float) -> GridSize:
        raise NotImplementedError

    def _best(self, utility: Utility, spacing: float) -> np.ndarray:
        """The greatest expected utility from the start, at each position."""
        raise NotImplementedError


def reference_of(env: MDP | Environment, risk: RiskMeasure) -> float | None:
    """The optimum against which a sweep sets its scores, if `env` has a grid that is quick to solve for `risk`."""
    # A subclass may have changed the rules that the grid assumes.
    if not isinstance(env, GridEnvironment) or not is_built_in(type(env)) or not _tau_of(risk):
        return None
    try:
        return env.optimum(risk) if env._size(env._spacings[1]).seconds <= _MOST_SECONDS else None
    except TooLargeError:
        return None


def _tau_of(risk: RiskMeasure) -> float | None:
    """The tau of one CVaR, 1 for the mean, and None for any other measure."""
    if (form := form_of(risk)).is_cvar and not is_traced(risk) and not (tau := np.asarray(form.tau)).ndim:
        return float(tau)
    return 1.0 if form.is_mean else None


@functools.lru_cache(maxsize=64)
def _solved(structure: PyTree, fields: tuple[float, ...], spacing: float, capped: bool) -> tuple[np.ndarray, ...]:
    """The positions, and the best expected utility at each. One recursion serves every tau below 1."""
    env = jax.tree.unflatten(structure, fields)
    first, last, step = env._size(spacing).positions
    positions = step * np.arange(math.floor(first / step), math.ceil(last / step) + 1) if capped else np.zeros(1)
    return positions, env._best(Utility(positions, step, capped), spacing).astype(float)


def cells(centres: np.ndarray, width: float) -> np.ndarray:
    """The standard normal's mass in the cell about each centre, with the tails in the outer cells of the last axis."""
    inner = scipy.special.ndtr(centres[..., :-1] + width / 2)
    return np.diff(inner, prepend=0, append=1)


def normal_moves(points: np.ndarray, means: np.ndarray, deviation: float) -> np.ndarray:
    """[means, points], normal distributions on evenly spaced points, less the variance that rounding adds."""
    tick = points[1] - points[0]
    narrowed = math.sqrt(deviation**2 - tick**2 / 12)
    moves = cells((points - means[:, None]) / narrowed, tick / narrowed)
    return np.where(moves > 1e-12, moves, 0).astype(np.float32)  # Subnormal numbers are slow.

"""Problems with no table, given as pure functions."""

import math
from typing import TYPE_CHECKING, Any

import jax
import numpy as np

from rsjax.core import InputError, Node, check_number, is_traced

_LEAST_GRID_POINTS, _MOST_GRID_POINTS = 50, 1024


class Environment(Node):
    """An episodic problem given by pure `reset` and `step` functions, in the style of gymnax.

    Its fields are gymnax's ``params``. A subclass also gives, as static fields or class attributes, `horizon`,
    `num_actions` and `return_range`. The runner ends every episode at the horizon, so `step` reports only true
    termination. After termination the observation stays as it is and every reward is 0.

    It may give `reward_range`, the least and the greatest reward of one step, of which either may be infinite. If both
    are finite, `return_range` may be left out. It may also give `resolution`, the spacing of the grid on which
    Linear-CVaR keeps the reward so far. By default that is the largest power of 2 that divides the range of returns
    into at least 50 parts, unless that puts a return more than 1,024 points from 0.
    """

    if TYPE_CHECKING:  # Not fields here, so that a subclass may give them in either way.

        @property
        def horizon(self) -> int:
            """The number of steps."""

        @property
        def num_actions(self) -> int:
            """Actions are the indices below this."""

        @property
        def return_range(self) -> tuple[float, float]:
            """The least and greatest return that a learner needs to represent."""

    def reset(self, key: jax.Array) -> tuple[jax.Array, Any]:
        """The first observation (a float vector) and state (any pytree)."""
        raise NotImplementedError

    def step(self, key: jax.Array, state: Any, action: jax.Array) -> tuple[jax.Array, Any, jax.Array, jax.Array]:
        """The next observation, the next state, the reward, and whether the episode has terminated."""
        raise NotImplementedError


def reward_range_of(env: Environment) -> tuple[float, float]:
    """The environment's bounds on one reward, which are infinite if it gives none."""
    return _bounds(env, "reward_range", getattr(env, "reward_range", None), (-math.inf, math.inf))


def return_range_of(env: Environment, stated: Any = None) -> tuple[float, float]:
    """The range that the problem has `stated`, or else the environment's, or else the one that its rewards imply."""
    given: Any = stated or getattr(env, "return_range", None)
    if given is None:
        low, high = reward_range_of(env)
        if math.isfinite(high - low):
            return env.horizon * min(low, 0.0), env.horizon * max(high, 0.0)
    if np.shape(given) != (2,) or not given[0] < given[1]:
        otherwise = ", or a finite reward_range" * (given is None)
        raise InputError(f"{type(env).__name__}.return_range is {given}; give (lowest, highest) returns{otherwise}.")
    return tuple(given)


def resolution_of(env: Environment, return_range: tuple[float, float]) -> float:
    """The environment's resolution, or the default for this range of returns."""
    name, given = type(env).__name__, getattr(env, "resolution", None)
    low, high = _bounds(env, "return_range", return_range, return_range)
    if not math.isfinite(high - low):
        raise InputError(f"{name}.return_range is {return_range}; a learner with features needs finite bounds.")
    if given is None:
        finest = math.ceil(math.log2((max(high, 0) - min(low, 0)) / _MOST_GRID_POINTS))
        return 2.0 ** max(math.floor(math.log2((high - low) / _LEAST_GRID_POINTS)), finest)
    if is_traced(given):
        raise InputError(f"{name}.resolution is traced; make it a class attribute, or declare it with rsjax.static.")
    check_number(f"{name}.resolution", given, above=0)
    return float(given)


def _bounds(env: Environment, name: str, given: Any, default: tuple[float, float]) -> tuple[float, float]:
    try:
        low, high = map(float, default if given is None else given)
    except (TypeError, ValueError):
        low = high = math.nan
    if not low <= high:
        raise InputError(f"{type(env).__name__}.{name} is {given}; give (lowest, highest) as two plain numbers.")
    return low, high

"""What a solver is, what it is asked, and what it hands back. Everything here is in reward units."""

import dataclasses
import functools
import time
from collections.abc import Iterable
from typing import ClassVar, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from tqdm.auto import tqdm

from rsjax.bellman.solvers.chains import iterate_policies, surely_ending
from rsjax.core import BRIEF_WORK, Index, InputError, check_number, jit, memory_budget
from rsjax.core.numerics import at_step, backward, digest, first_maximum, once_on_host
from rsjax.core.user_code import unkeyed
from rsjax.mdp import MDP, Distribution, EndlessPolicy, Policy, TablePolicy, action_dtype
from rsjax.mdp.reach import own_rewards, without_penalties
from rsjax.operators.host_push import TrueDistribution, push_points
from rsjax.risk import RiskMeasure, form_of
from rsjax.risk.base import current_value

DEFAULT_SHARE, DEFAULT_SECONDS = 0.02, 120.0
CLOSED = 1e-9  # A bracket this narrow, beside its value, is rounding noise, and the answer is exact.


@dataclasses.dataclass(frozen=True)
class Accuracy:
    """How narrow a bracket is wanted, and the time and memory that may be spent on it."""

    absolute: float
    share: float
    deadline: float
    memory: int
    progress: bool | None

    @classmethod
    def of(
        cls,
        tolerance: float | str | None = None,
        seconds: float = DEFAULT_SECONDS,
        memory: int | str | None = None,
        progress: bool | None = None,
    ) -> Self:
        """Check the arguments of `rsjax.solve`, and start the clock."""
        check_number("seconds", seconds, above=0)
        relative = tolerance is None or (isinstance(tolerance, str) and tolerance.strip().endswith("%"))
        try:
            number = 100 * DEFAULT_SHARE if tolerance is None else float(str(tolerance).strip().removesuffix("%"))
        except ValueError:
            number = np.nan
        if not 0 < number < np.inf:
            raise InputError(f'tolerance is {tolerance!r}; give a positive width, such as 5, or a share, such as "1%".')
        widths = (0.0, number / 100) if relative else (number, 0.0)
        return cls(*widths, time.monotonic() + seconds, memory_budget(memory), progress)

    def width(self, value: float, distribution: TrueDistribution) -> float:
        """The widest bracket that will do."""
        return self.absolute + self.share * scale_of(value, distribution)

    def limit(self, seconds: float, size: float) -> str | None:
        """What rules out work that takes this many seconds and bytes, if anything does."""
        return "memory" if size > self.memory else "time" if time.monotonic() + seconds > self.deadline else None

    def steps(self, steps: Iterable[int], what: str) -> Iterable[int]:
        """`steps`, with a progress bar if they take long. By default it shows in a terminal or a notebook."""
        hidden = None if self.progress is None else not self.progress
        return tqdm(steps, what, leave=False, unit="step", delay=0 if self.progress else 1, disable=hidden)


@dataclasses.dataclass
class Found:
    """A policy, its value, and a bracket that holds its true value and the optimum. An unknown bound is infinite."""

    mdp: MDP
    policy: Policy
    value: float
    lower: float
    upper: float
    method: str = ""  # By default, the solver's.
    limit: str | None = None  # "time", "memory" or "method", if that kept the bracket wider than was asked.
    to_go: np.ndarray | None = None  # With no horizon, an estimate of the mean return from each state.

    @functools.cached_property
    def distribution(self) -> TrueDistribution:
        """The distribution of the policy's return. Unless the solver has given it, it is found when first read."""
        return push_points(self.mdp, self.policy, to_go=self.to_go)

    @functools.cached_property
    def mean(self) -> float:
        """The mean of the policy's return, without rounding."""
        return float(self.distribution.atoms @ self.distribution.probs)

    def having(self, distribution: TrueDistribution, mean: float | None = None) -> Self:
        """This answer, once it has been given its distribution, and its mean if that is known better."""
        self.distribution = distribution
        if mean is not None:
            self.mean = mean
        return self

    @classmethod
    def exact(cls, mdp: MDP, policy: Policy, risk: RiskMeasure) -> Self:
        """The answer for a policy that is known to be optimal, and whose returns are few enough to list."""
        found = cls(mdp, policy, np.nan, np.nan, np.nan)
        return found.exactly(value_of(risk, found.distribution))

    def exactly(self, value: float) -> Self:
        """This answer, once its bracket has been closed at `value`."""
        self.value = self.lower = self.upper = value
        return self

    def check(self, risk: RiskMeasure) -> None:
        """Raise if the value lies outside its own bracket or the mass is not 1. Only a bug can cause either."""
        atoms, probs = self.distribution[:2]
        noise = 1e-7 * (abs(self.value) + np.abs(atoms) @ probs)
        if not self.lower - noise <= self.value <= self.upper + noise:
            fault = f"the value {self.value:.10g} lies outside its own bounds, {self.lower:.10g} and {self.upper:.10g}"
        elif not abs(probs.sum() - 1) <= 1e-4 * min(self.mdp.horizon, 10):
            fault = f"the probabilities of the return sum to {probs.sum():.10g}"
        else:
            return
        raise ArithmeticError(
            f"for {risk.spec}, {fault}. If the measure, its planner or the MDP's arrays are your own, check them. "
            "Otherwise this is a bug in rsjax: please report it."
        )


@dataclasses.dataclass
class Request:
    """An MDP in NumPy, a measure and an accuracy. What several solvers need is computed here, once."""

    mdp: MDP
    risk: RiskMeasure
    accuracy: Accuracy
    quick: bool = False  # Whether the user stated a tolerance, and so would rather not wait long for an exact answer.
    complete: bool = True  # Whether the MDP still has every action that the measure may need.

    @classmethod
    def of(
        cls, mdp: MDP, risk: RiskMeasure, accuracy: Accuracy, resolution: float | None = None, quick: bool = False
    ) -> Self:
        """The request without the actions that a huge penalty forbids, and at the user's resolution."""
        monotone = mdp.infinite_horizon or form_of(risk).is_monotone(mdp.lattice.lowest, mdp.lattice.highest)
        lighter = without_penalties(mdp) if monotone or not mdp.lattice.exact else mdp
        rounded = lighter if resolution is None else lighter.with_resolution(resolution)
        return cls(rounded, risk, accuracy, quick, monotone or lighter is mdp)

    @functools.cached_property
    def ending(self) -> MDP:
        """The MDP that solvers work on. With no horizon and no discount, it lacks the actions that may never end."""
        return surely_ending(self.mdp)

    @functools.cached_property
    def neutral(self) -> "Neutral":
        """The risk-neutral solution."""
        with unkeyed():
            return Neutral.of(self.ending)


class Solver:
    """One method of solving, at work on one request.

    A subclass gives `method`, `accepts` and `find`, and is listed in `rsjax.bellman.solvers.SOLVERS`. `TwoReturns` is
    a short example. `score` and a sweep's referee ask the solvers too.

    Attributes:
        mdp: The request's, without any actions that may never end. If ``mdp.lattice.automatic`` is false, the user has
            set a resolution, and a method that works on the true rewards must not accept. Under `score` it has one
            action in each state, and no `shift`.
    """

    method: ClassVar[str]  # How the policy is found, in words.

    def __init__(self, request: Request) -> None:
        self.request, self.mdp, self.accuracy = request, request.ending, request.accuracy
        self.risk, self.form = request.risk, form_of(request.risk)

    def accepts(self) -> bool:
        """Whether the method applies. Every solver is asked, so this should be quick."""
        raise NotImplementedError

    def cost(self) -> float:
        """The share of the affordable time or memory that it needs. Above 1, a later solver is preferred."""
        return 0.0

    def find(self) -> Found:
        """An answer that is as narrow as `accuracy` asks, or whose `limit` says what prevented that."""
        raise NotImplementedError

    def solve(self) -> Found:
        """The answer of `find`, checked. It keeps its `limit` only if its bracket is too wide."""
        found = self.find()
        if not self.request.complete:  # A removed action may be better.
            found.upper = np.inf
        found.check(self.risk)
        found.method = found.method or self.method
        if found.upper - found.lower <= self.accuracy.width(found.value, found.distribution):
            found.limit = None
        return found

    def score(self, distribution: TrueDistribution) -> Found:
        """The value of the only policy that the MDP allows, given a rough distribution of its return."""
        return self.solve()

    def optimum(self) -> Found:
        """Like `solve`, where only the optimum matters. The bracket then need not hold the policy's own value."""
        return self.solve()


class Neutral(NamedTuple):
    """The best mean on the true rewards, in the money of each step. With no horizon, each array has one row.

    Budgets are counted from it, and no answer may be worse than its policy.
    """

    value: np.ndarray  # [H + 1, S].
    action: np.ndarray  # [H, S].
    variance: np.ndarray  # [H + 1, S], of the return under these actions.
    mean: float  # From the start.

    @classmethod
    def of(cls, mdp: MDP) -> Self:
        """By backward induction, or with no horizon by policy iteration."""
        if mdp.infinite_horizon:
            value, action, variance = (array[None] for array in iterate_policies(mdp))
        else:
            value, action, variance = once_on_host(_backward)(mdp._with(shift=None))
            value, variance = (np.vstack([array, np.zeros(mdp.num_states)]) for array in (value, variance))
        return cls(value, action, variance, float(mdp.start @ value[0]))

    def answer(self, mdp: MDP) -> Found:
        """The answer for a measure whose optimum is the best mean."""
        found = Found(mdp, policy_of(mdp, self.action), self.mean, self.mean, self.mean, to_go=self.value[0])
        found.mean = self.mean
        return found


@jit(brief=lambda mdp: mdp.probability[0].size * mdp.horizon <= BRIEF_WORK)
def _backward(mdp: MDP) -> tuple[jax.Array, jax.Array, jax.Array]:
    def back_up(later: tuple[jax.Array, jax.Array], step: Index, _: range) -> tuple[tuple, tuple]:
        to, probs = at_step(mdp.next_state, step), at_step(mdp.probability, step)
        totals = own_rewards(mdp, step) + mdp.discount * later[0][to]
        q = jnp.where(at_step(mdp.allowed, step), (probs * totals).sum(-1), -jnp.inf)
        value, action = first_maximum(q, axis=1, scale=0.0)
        taken = jnp.arange(mdp.num_states), action
        totals = own_rewards(mdp, step)[taken] + mdp.discount * later[0][to[taken]]
        squares = (totals - value[:, None]) ** 2 + mdp.discount**2 * later[1][to[taken]]
        variance = jnp.where(probs[taken] > 0, probs[taken] * squares, 0).sum(-1)
        return (value, variance), (value, action.astype(action_dtype(mdp.num_actions)), variance)

    return backward(back_up, (jnp.zeros(mdp.num_states),) * 2, [range(mdp.horizon)])[1][0]


def policy_of(mdp: MDP, actions: np.ndarray) -> TablePolicy | EndlessPolicy:
    """The Markov policy with these [steps, S] actions: an `EndlessPolicy`, or with a horizon a table of one block."""
    actions = actions.astype(action_dtype(mdp.num_actions))
    if mdp.infinite_horizon:
        return EndlessPolicy(actions, mdp.num_actions)
    return TablePolicy((actions[:, :, None],), np.zeros(len(actions), np.int32), mdp.num_actions)


def value_of(risk: RiskMeasure, distribution: TrueDistribution) -> float:
    """The measure of a distribution."""
    atoms, probs = distribution[:2]
    padding = -len(atoms) % (1 << max(len(atoms).bit_length() - 1, 8))  # Few lengths, so few compilations.
    origin = np.clip(0, *atoms[probs > 0][[0, -1]]) * risk.monetary  # A large constant then costs no digits.
    padded = Distribution(np.pad(atoms - origin, (0, padding), "edge"), np.pad(probs, (0, padding)))
    return float(origin + current_value(risk, padded))


def noise_of(value: float, distribution: TrueDistribution, share: float = CLOSED) -> float:
    """The difference from `value` that is only rounding. A constant that is added to every return hardly widens it."""
    return share * min(abs(value), float(np.ptp(distribution.atoms[distribution.probs > 0]))) + 1e-14 * abs(value)


def scale_of(value: float, distribution: TrueDistribution) -> float:
    """The size of the value or, if larger, the return's spread."""
    return max(abs(value), spread_of(value, distribution))


def spread_of(value: float, distribution: TrueDistribution) -> float:
    """The range from the return's 5% to its 95% quantile.

    A huge prize does not excuse a wide bracket, so the spread counts for at most 20 times its lower half.
    """
    low, middle, high = (quantile(distribution, share) for share in (0.05, 0.5, 0.95))
    return min(high - low, 20 * max(abs(value), middle - low) or np.inf)


def quantile(distribution: TrueDistribution, share: float) -> float:
    """The least return at or below which this share of the mass lies."""
    atoms, probs = distribution[:2]
    return float(atoms[min(int(np.searchsorted(probs.cumsum(), share)), len(atoms) - 1)])


def name_of(mdp: MDP) -> str:
    """A hash of the true problem, whatever its lattice."""
    parts = jax.tree.leaves(mdp._with(shift=None))
    return digest(*(np.ascontiguousarray(part).tobytes() for part in (*parts, mdp.horizon, mdp.discount)))

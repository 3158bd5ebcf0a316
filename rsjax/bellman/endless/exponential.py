"""Entropic risk and EVaR with no horizon.

Under a discount γ the aversion at step h is in effect a·γ^h, so the best policy becomes the risk-neutral one. It is
planned for as many steps as matter. With no discount it is stationary, and the risk may be infinite.
"""

import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from scipy.optimize import minimize_scalar

from rsjax.bellman.accuracy import CLOSED, Accuracy
from rsjax.bellman.endless.chains import matrix_of, solve_chain
from rsjax.bellman.endless.structure import free_components, reachable, towards_the_end
from rsjax.bellman.neutral import Neutral
from rsjax.bellman.planners import planner_for
from rsjax.core import Array, InputError
from rsjax.core.numerics import once_on_host
from rsjax.mdp import MDP, step_tables
from rsjax.mdp.horizon import MOST_STEPS
from rsjax.risk import Entropic, EVaR
from rsjax.risk.entropic import certainty_equivalent

_SWEEP_WORK, _FEWEST_SWEEPS, _MOST_AVERSIONS = 3e8, 2000, 200


class Rules(NamedTuple):
    """A Markov policy whose last rule serves for ever, its value, and bounds on that and on the optimum."""

    actions: np.ndarray
    value: float
    lower: float
    upper: float


def plan_exponential(mdp: MDP, neutral: Neutral, risk: Entropic | EVaR, width: float, accuracy: Accuracy) -> Rules:
    """The best policy for entropic risk or EVaR. `width` is the widest bracket that will do."""
    if mdp.discount < 1:
        return _discounted(mdp, neutral, risk, width)
    with jax.enable_x64(True):
        solver = _Undiscounted(mdp, neutral, accuracy)
        if isinstance(risk, EVaR):
            found = solver.evar(-math.log(risk.tau), width)
        else:
            found = solver.entropic(float(risk.aversion), neutral.value[0], -math.inf)[0]
    if not math.isfinite(found.value):
        raise InputError(
            f"with no horizon and no discount, {risk.spec} is infinite for every policy found: long episodes are too "
            "likely for it. Use an aversion nearer to 0, a horizon or a discount."
        )
    return found


def _discounted(mdp: MDP, neutral: Neutral, risk: Entropic | EVaR, width: float) -> Rules:
    values, rule, possible = neutral.value[0], neutral.action[0], mdp.probability[0] > 0
    shaped = mdp.reward[0] + mdp.discount * values[mdp.next_state[0]] - values[:, None, None]
    best = np.where(mdp.allowed[0], np.max(shaped, -1, initial=-np.inf, where=possible), -np.inf)
    taken = np.arange(mdp.num_states), rule
    # From any state, no policy gets more than this above the best mean, and the risk-neutral one no less below it.
    reach = max(best.max(), -shaped[taken][possible[taken]].min(), 1e-300) / (1 - mdp.discount)
    fine, enough = (math.log(share * width / reach + 1e-300) / math.log(mdp.discount) for share in (1e-8, 0.01))
    steps = int(np.clip(max(enough, min(fine, 1e6 / mdp.probability.size)), 1, MOST_STEPS))
    short = mdp._with(horizon=steps, terminal_reward=values, allowed=(best >= -2 * reach)[None], shift=None)
    found = once_on_host(planner_for(risk).plan)(short, risk, rounded=False)  # type: ignore[call-arg]
    actions = np.array([*(table[:, 0] for table in step_tables(found.policy)), rule])
    changes = np.flatnonzero((actions != rule).any(1))
    error = reach * mdp.discount**steps
    value, upper = float(found.value), float(found.upper)
    return Rules(actions[: changes.max(initial=-1) + 2], value, value - error, upper + error)


class _Undiscounted:
    """Value iteration from the best mean. For an averse agent each iterate is an upper bound."""

    def __init__(self, mdp: MDP, neutral: Neutral, accuracy: Accuracy) -> None:
        self.mdp, self.neutral, self.accuracy = mdp, neutral, accuracy
        self.component, self.inside = free_components(mdp, neutral.value[0])
        self.tables = mdp.next_state[0], mdp.probability[0], mdp.reward[0], mdp.allowed[0] & ~self.inside
        self.most_sweeps = int(np.clip(_SWEEP_WORK / mdp.probability.size, _FEWEST_SWEEPS, MOST_STEPS))

    def entropic(self, aversion: float, values: np.ndarray, floor: float) -> tuple[Rules, np.ndarray]:
        """The best rule, and the last iterate. It gives up once the optimum is known to be below `floor`."""
        mdp, sweeps, means = self.mdp, 16, self.neutral.value[0]
        while True:
            before = values
            values, q = map(np.asarray, _sweep(*self.tables, self.component, means, values, aversion, sweeps))
            rule = towards_the_end(
                mdp, (q >= (values - 1e-12 * (np.abs(values) + np.abs(means)))[:, None]) | self.inside
            )
            value, upper = self._value(rule, aversion, values), float(_at_start(values, mdp.start, aversion))
            noise = CLOSED * max(abs(upper), 1e-6 * np.abs(values) @ mdp.start)
            closed = abs(upper - value) <= noise and (aversion > 0 or np.abs(values - before).max() <= noise)
            if closed or upper < floor or (sweeps := 2 * sweeps) > self.most_sweeps or self.accuracy.limit(0, 0):
                break
        if (
            value == -math.inf and aversion > 0 and upper >= floor
        ):  # A loop that costs little is still the greedy choice.
            losses = np.where(self.inside, 0, values[:, None] - q)
            slacks = np.quantile(losses[np.isfinite(losses)], np.linspace(0, 1, 21), method="higher")
            rules = [self.neutral.action[0], *(towards_the_end(mdp, losses <= max(slack, 0)) for slack in slacks)]
            value, rule = max(((self._value(rule, aversion, values), rule) for rule in rules), key=lambda pair: pair[0])
        upper = value if closed else max(upper, value) if aversion > 0 else math.inf
        return Rules(np.where(rule < 0, mdp.allowed[0].argmax(1), rule)[None], value, value, upper), values

    def evar(self, divergence: float, width: float) -> Rules:
        """The maximum over t of (the best entropic risk at aversion 1 / t) − t · divergence.

        Entropic risk rises with t up to the mean, so over a cell (s, t] this is at most that risk at t, less
        s · divergence. The cell with the highest bound is split.
        """
        neutral, mean, starts = self.neutral, self.neutral.mean(self.mdp), self.mdp.start > 0
        deviation = np.sqrt(neutral.variance[0, starts].max()) + np.abs(neutral.value[0, starts] - mean).max()
        first = float(deviation if 0 < deviation < math.inf else abs(mean) or 1) / math.sqrt(2 * divergence)
        cells = [(0.0, math.inf, mean, neutral.value[0])]  # s, t, and the bound on the risk at t with its iterate.
        value, best = -math.inf, (neutral.action, first, neutral.value[0])
        for _ in self.accuracy.steps(range(_MOST_AVERSIONS), "aversions"):
            low, high, bound, values = cells.pop(int(np.argmax([cell[2] - cell[0] * divergence for cell in cells])))
            upper = bound - low * divergence
            if upper - value <= width / 50 or (self.accuracy.limit(0, 0) and value > -math.inf):
                break
            cut = max(4 * low, first) if high == math.inf else math.sqrt(low * high) or high / 4
            found, iterate = self.entropic(1 / cut, values, value)
            cells += [(low, cut, found.upper, iterate), (cut, high, bound, values)]
            if found.value - cut * divergence > value:
                value, best = found.value - cut * divergence, (found.actions, cut, iterate)
        (rule,), cut, iterate = best
        with np.errstate(invalid="ignore"):
            loss = lambda t: min(t * divergence - self._value(rule, 1 / t, iterate), 1e300)  # noqa: E731
            value = max(value, -minimize_scalar(loss, bounds=(cut / 1.5, 1.5 * cut), options={"xatol": 1e-7 * cut}).fun)
        return Rules(rule[None], value, value, max(upper, value))

    def _value(self, rule: np.ndarray, aversion: float, guess: np.ndarray) -> float:
        """The entropic risk of a rule, by one linear solve for exp(−aversion · (V − guess)) − 1."""
        mdp, taken = self.mdp, (np.arange(self.mdp.num_states), rule)
        visited = reachable(mdp, rule[:, None] == np.arange(mdp.num_actions)) & ~mdp.terminal
        to, probs, rewards = (table[taken] for table in self.tables[:3])
        exponent = np.where(visited[:, None] & (probs > 0), -aversion * (rewards + guess[to] - guess[:, None]), 0)
        if (rule[visited] >= 0).all() and exponent.max() < 700:
            matrix = matrix_of(mdp, np.where(visited, rule, -1), probs * np.exp(exponent))
            excess = solve_chain(matrix, (probs * np.expm1(exponent)).sum(-1))
            if (excess > 1e-9 - 1).all():  # A sum that diverges has no positive solution.
                return float(_at_start(guess - np.log1p(excess) / aversion, mdp.start, aversion))
        return -math.inf


_at_start = jax.jit(certainty_equivalent)


@jax.jit
def _sweep(
    to: Array,
    probs: Array,
    rewards: Array,
    exits: Array,
    component: Array,
    means: Array,
    values: Array,
    aversion: float,
    count: int,
) -> tuple[jax.Array, jax.Array]:
    """V and Q after `count` sweeps. States that can circle at no cost share their best way out."""

    alone = jnp.bincount(component, length=len(means))[component] == 1

    def sweep(_: jax.Array, last: tuple[Array, Array]) -> tuple[jax.Array, jax.Array]:
        q = jnp.where(exits, certainty_equivalent(rewards + last[0][to], probs, aversion), -jnp.inf)
        return jnp.where(
            alone, q.max(1), means + jax.ops.segment_max(q.max(1) - means, component, len(means))[component]
        ), q

    return jax.lax.fori_loop(0, count, sweep, (values, jnp.zeros(exits.shape)))

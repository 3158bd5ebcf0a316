"""The best mean on the true rewards, with bounds that have been checked. It works on compressed rows."""

import dataclasses
import functools
import math
import time
from typing import NamedTuple, Self

import numpy as np

from rsjax.bellman.solvers import chains
from rsjax.bellman.solvers.sweeps import back_up
from rsjax.bellman.solvers.totals import EPS, Chain, Values
from rsjax.core import Array, InputError, check_memory
from rsjax.mdp import MDP, action_dtype
from rsjax.mdp.rows import Rows

CLOSED = 1e-9  # A bracket this narrow, beside its value, is rounding noise, and the answer is exact.
_MANY_STATES = 1000  # From here on, sweeps are tried before linear algebra.
_MOST_SWEEPS, _MOST_LOOKAHEAD, _MOST_POLICIES, _MOST_CHECKS = 2000, 100, 500, 3
_FEW_STATES, _RARE = 100, 1e-5  # A model this small, with an outcome this rare, is solved in decimals at once.


@dataclasses.dataclass
class Neutral:
    """The best mean, in the money of each step. With no horizon, each array has one row.

    Budgets are counted from it, and no answer may be worse than its policy.
    """

    mdp: MDP
    action: np.ndarray  # [H, S].
    mean: float  # From the start.
    lower: float  # The optimum and the policy's own mean lie between these two.
    upper: float
    digits: Values | None = None  # The values of policy iteration, in full.

    @classmethod
    def of(cls, mdp: MDP, deadline: float = math.inf, memory: int | None = None) -> Self:
        """By backward induction, or with no horizon by policy iteration. The `deadline` may leave a bracket."""
        rows, kind = mdp._rows, np.dtype(action_dtype(mdp.num_actions))
        steps = 1 if mdp.infinite_horizon else mdp.horizon
        size = (40 + 160 * mdp.infinite_horizon) * mdp.num_states + (32 + 48 * mdp.infinite_horizon) * len(rows.to)
        what = f"the best mean of {mdp.num_states:,} states and {len(rows.to):,} outcomes"
        check_memory(what, size + kind.itemsize * steps * mdp.num_states, "Allow more memory.", budget=memory)
        action = np.empty((steps, mdp.num_states), kind)
        if not mdp.infinite_horizon:
            return cls(mdp, action, *_closed(*_backward(mdp, rows, action, deadline), 0.0))
        best = None
        if mdp.discount < 1:
            best = _by_sweeps(mdp, rows, deadline) if mdp.num_states > _MANY_STATES else None
        if best is None or (best.upper - best.lower > best.closed and time.monotonic() < deadline):
            best = Improvement(rows, mdp.terminal, mdp.discount, deadline).solve(mdp.start, best and best.rule)
        action[0] = rows.action[np.where(best.rule < 0, rows.first_row[:-1], best.rule)]
        found = cls(mdp, action, *_closed(float(mdp.start @ best.values), best.lower, best.upper, best.closed))
        found.value, found.digits = best.values[None], best.digits
        return found

    @property
    def to_go(self) -> Self | None:
        """With no horizon, what stands in for the rest of an episode that is too long to follow."""
        return self if self.mdp.infinite_horizon else None

    @functools.cached_property
    def value(self) -> np.ndarray:
        """[H + 1, S]. The last step's includes the terminal reward, and the row after it is 0."""
        _backward(self.mdp, self.mdp._rows, self.action.copy(), math.inf, values := self._table())
        return values

    @functools.cached_property
    def variance(self) -> np.ndarray:
        """[H + 1, S], of the return under these actions."""
        mdp, rows, states = self.mdp, self.mdp._rows, np.arange(self.mdp.num_states)

        def squares(rows: Rows, now: np.ndarray, later: np.ndarray) -> np.ndarray:
            with np.errstate(over="ignore", invalid="ignore"):
                return rows.mean((rows.reward + mdp.discount * later[rows.to] - now[rows.source]) ** 2)

        if mdp.infinite_horizon:
            each = squares(rows, *self.value[[0, 0]])
            variance = self.total(np.minimum(each, 1e250), mdp.discount**2)
            return np.where(each[rows.find(states, self.action[0])].max() < 1e250, variance, np.inf)[None]
        variance = self._table()
        for step in reversed(range(mdp.horizon)):
            taken = (table := rows.at(step)).take(table.find(states, self.action[step]))
            later = self.value[step + 1] if step < mdp.horizon - 1 else mdp._at_horizon
            variance[step] = squares(taken, self.value[step], later) + mdp.discount**2 * (
                taken.matrix @ variance[step + 1]
            )
        return variance

    def at_least(self, tau: float, weight: float) -> float:
        """Scarf's bound on its policy's mean-CVaR. It is the best there is where episodes are too long to follow."""
        mdp, first = self.mdp, self.mdp.start > 0
        with np.errstate(over="ignore"):
            variance = mdp.start[first] @ (self.variance[0, first] + (self.value[0, first] - self.mean) ** 2)
        loss = math.sqrt(max(variance, 0) * (1 - tau) / tau) * (1 + CLOSED)
        never_negative = mdp._rows.reward.min() >= 0 and mdp._at_horizon.min() >= 0
        return self.lower - weight * (min(loss, self.lower) if never_negative else loss)

    def total(self, gain: np.ndarray, discount: float | None = None) -> np.ndarray:
        """With no horizon, the expected sum of the [R] `gain` from each state."""
        rows = self.mdp._rows
        rule = np.where(self.mdp.terminal, -1, rows.find(np.arange(rows.num_states), self.action[0]))
        return Chain(rows, rule, discount or self.mdp.discount).total(gain, 1e-12 * np.abs(gain)).floats

    def _table(self) -> np.ndarray:
        shape = self.mdp.horizon + 1, self.mdp.num_states
        check_memory("a value for every step and state", 8 * math.prod(shape), "Use fewer steps or states.")
        return np.zeros(shape)


def _closed(value: float, lower: float, upper: float, closed: float) -> tuple[float, float, float]:
    return (value,) * 3 if upper - lower <= max(closed, CLOSED * abs(value)) else (value, lower, upper)


def _backward(
    mdp: MDP, rows: Rows, action: np.ndarray, deadline: float, kept: np.ndarray | None = None
) -> tuple[float, float, float]:
    """Fill in the [H, S] `action`, and the `kept` values. Return the mean and its bracket.

    In a stationary MDP, a step that changes every value by between l and u bounds the change of each earlier step by
    the same, discounted, both for the optimum and for repeating its rule. So it may stop once l and u agree.
    """
    later, rule = mdp._at_horizon, np.zeros(mdp.num_states, np.int32)
    for step in reversed(range(mdp.horizon)):
        table = rows.at(step)
        values = back_up(table, table.mean_reward, mdp.discount, later, rule)
        action[step] = table.action.take(rule)
        if kept is not None:
            kept[step] = values
        elif step % 4 == 1 and table is rows and mdp.num_states > _MANY_STATES:
            change, weight = values - later, (mdp.discount ** np.arange(1, step + 1)).sum()
            lower, upper = (float(mdp.start @ values + weight * end) for end in (change.min(), change.max()))
            if upper - lower <= 1e-3 * CLOSED * abs(lower) or time.monotonic() > deadline:
                action[:step] = action[step]
                return (lower + upper) / 2, lower, upper
        later = values
    return (float(mdp.start @ later),) * 3


class Best(NamedTuple):
    """A stationary rule, its [S] values, and bounds at the start on those and on the optimum."""

    rule: np.ndarray
    values: np.ndarray
    lower: float
    upper: float
    error: np.ndarray | float  # The most by which any state's optimum differs from its value.
    closed: float  # The width at which that bracket counts as exact.
    digits: Values | None = None


def _closed_width(mean: float, gains: np.ndarray) -> float:
    """Where the mean is 0 by cancellation, a typical step's reward stands in for it."""
    sizes = np.abs(gains[:: len(gains) // 1000 + 1])
    return CLOSED * max(abs(mean), 1e-3 * float(np.median(sizes)) if len(sizes) else 0.0)


def _by_sweeps(mdp: MDP, rows: Rows, deadline: float) -> Best:
    """Modified policy iteration under a discount, with MacQueen's bounds. It gives up on a chain that mixes slowly."""
    later, rule, weight = (
        np.zeros(mdp.num_states),
        np.zeros(mdp.num_states, np.int32),
        mdp.discount / (1 - mdp.discount),
    )
    gain, sweeps, before = rows.mean_reward, 0, rule.copy()
    while True:
        values = back_up(rows, gain, mdp.discount, later, rule)
        change, mean = values - later, float(mdp.start @ values)
        low, high = weight * change.min(), weight * change.max()
        noise = (1 + weight) * (EPS * (4 + math.sqrt(rows.widest)) + 2e-14) * np.abs(values).max()
        closed = _closed_width(mean + (low + high) / 2, gain)
        aim = max(closed / 4, 2 * noise)
        if high - low <= aim or (sweeps := sweeps + 4) > _MOST_SWEEPS or time.monotonic() > deadline:
            values = np.where(mdp.terminal, 0, values + (low + high) / 2)
            return Best(
                np.where(mdp.terminal, -1, rule),
                values,
                mean + low - noise,
                mean + high + noise,
                high - low + noise,
                closed,
            )
        # The fewer the actions that have changed, the further it pays to evaluate this rule.
        aim, before = max(aim / 2, (high - low) * np.mean(rule != before) / 4), rule.copy()
        chain, paid = rows.matrix[rule], gain[rule]
        for _ in range(100):
            sweeps, later, values = sweeps + 1, values, paid + mdp.discount * (chain @ values)
            if sweeps % 2 and (weight * np.ptp(values - later) <= aim or time.monotonic() > deadline):
                break
        later = values


class Improvement:
    """Policy iteration. With no discount it starts from a rule that surely ends, and every later one does too."""

    def __init__(self, rows: Rows, terminal: Array, discount: float, deadline: float = math.inf) -> None:
        self.rows, self.terminal, self.discount, self.deadline = rows, np.asarray(terminal), discount, deadline
        self.live, self.chain = ~self.terminal[rows.state], Chain(rows, np.full(len(terminal), -1), discount)
        if len(terminal) <= _FEW_STATES and rows.probability.min() < _RARE:
            self.chain.method = Chain.ELIMINATE
        self.doubt = (
            EPS * rows.widths * np.abs(rows.mean(np.abs(rows.reward)) - np.abs(rows.mean_reward))
        )  # Of a row's mean.
        nearest = chains.search(chains.graph_of(rows, rows.spread(self.live)).T, terminal)
        order = np.append(nearest, np.flatnonzero(~chains.mask_of(nearest, len(terminal)))[::-1])
        self.order = order[~terminal[order]].astype(np.int32)

    def solve(self, start: Array, rule: np.ndarray | None = None) -> Best:
        """The best rule from this first one, and its bounds.

        A gain of ε a step is worth ε times the number of steps, under whichever policy makes that largest. So the
        bound on the optimum comes from a second problem, whose rewards are the advantages plus their rounding errors.
        If that leaves a gap, its best rule is better than the first.
        """
        rows, gain, best = self.rows, self.rows.mean_reward, None
        if rule is None and self.discount == 1:
            rule = chains.towards_the_end(rows, self.live, self.terminal)
        rule = np.where(self.terminal, -1, rows.best(gain) if rule is None else rule).astype(np.int32)
        for _ in range(_MOST_CHECKS):
            rule, values, _ = self._iterate(gain, rule, None)
            if not np.isfinite(values.floats).all():
                break
            advantage, noise = values.advantage(rows, gain, self.discount)
            noise, mean = noise + self.doubt, float(start @ values.floats)
            error = self._total(rule, np.abs(advantage) + 2 * noise, noise / 2).floats
            closed = _closed_width(mean, gain[rule[rule >= 0]])
            better, above = self._most_gain(rule, values.floats, advantage, noise, closed)
            lower, upper = (
                np.nan_to_num(mean - start @ error, nan=-math.inf),
                mean + float(start[start > 0] @ above[start > 0]),
            )
            upper = min(math.inf, upper, best.upper if best else math.inf)
            best = (
                best._replace(upper=upper)
                if best and best.lower > lower + closed
                else Best(rule, values.floats, float(lower), upper, above + error, closed, values)
            )
            if (above + error <= closed + CLOSED * np.abs(values.floats)).all() or time.monotonic() > self.deadline:
                break
            if np.array_equal(better, rule):
                self.chain = Chain(rows, rule, self.discount, Chain.ELIMINATE, self.deadline)
            rule = better
        if best is None:
            advice = "allow more seconds" if time.monotonic() > self.deadline else "give a horizon or a discount"
            raise InputError(f"episodes last too long for their total to be computed; {advice}.")
        return best

    def _most_gain(
        self, rule: np.ndarray, values: np.ndarray, advantage: np.ndarray, noise: np.ndarray, closed: float
    ) -> tuple[np.ndarray, np.ndarray]:
        """The rule that gains most over `values`, and a bound on any policy's gain from each state."""
        rows, most = self.rows, self._at_most(advantage + noise)
        if most.max() > closed / 4:  # Where many states are worth the same, rounded values make them agree exactly.
            digits, exponent = np.frexp(values)
            rounded = np.ldexp(np.round(digits * 2.0**40), exponent - 40)
            excess = sum(Values(rounded, 0 * rounded).advantage(rows, rows.mean_reward, self.discount))
            most = np.minimum(most, self._at_most(excess + self.doubt) + np.abs(rounded - values))
        if (most <= closed / 4 + 1e-11 * np.abs(values)).all():
            return rule, most
        # A cycle whose mean is 0 to within rounding gains nothing, however long it is followed.
        tied = self.live & (advantage >= -4 * noise - 1e-12 * np.abs(values[rows.state])) & (self.discount == 1)
        better, above, settled = self._iterate(
            advantage + 3 * noise * ~chains.end_components(rows, tied)[1], rule, noise
        )
        return better, np.maximum(above.floats, 0) if settled else most

    def _at_most(self, excess: np.ndarray) -> np.ndarray:
        """[S], a quick bound on any policy's total `excess`: its largest ratio to a row's chance of ending."""
        leak, gaining = (
            1 - self.discount + self.discount * self.rows.mean(self.terminal[self.rows.to]),
            self.live & (excess > 0),
        )
        with np.errstate(divide="ignore", over="ignore"):
            return np.where(self.terminal, 0, (excess[gaining] / leak[gaining]).max(initial=0))

    def _total(self, rule: np.ndarray, gain: np.ndarray, slack: np.ndarray | None) -> Values:
        if not np.array_equal(rule, self.chain.rule):
            self.chain = Chain(self.rows, rule, self.discount, self.chain.method, self.deadline)
        return self.chain.total(gain, slack)

    def _iterate(self, gain: np.ndarray, rule: np.ndarray, slack: np.ndarray | None) -> tuple[np.ndarray, Values, bool]:
        """A rule, its values, and whether no row gains more than its `slack`: by default, a share of the value."""
        rows, values = self.rows, self._total(rule, gain, slack)
        for _ in range(_MOST_POLICIES):
            if not np.isfinite(values.floats).all():
                break
            advantage, noise = values.advantage(rows, gain, self.discount)
            advantage -= noise + (1e-13 * np.abs(values.floats[rows.state]) if slack is None else slack)
            advantage[rule[rule >= 0]] = 0
            if not (advantage[self.live] > 0).any() or np.array_equal(
                better := self._looking_ahead(advantage, rule), rule
            ):
                return rule, values, True
            if (
                time.monotonic() > self.deadline
                or not np.isfinite((new := self._total(better, gain, slack)).floats).all()
            ):
                break
            rule, values = better, new
        return rule, values, False

    def _looking_ahead(self, advantage: np.ndarray, rule: np.ndarray) -> np.ndarray:
        """A better rule, from a few sweeps of value iteration on the advantages."""
        better, gains, quiet = rule.copy(), np.zeros(len(rule)), 0
        for _ in range(_MOST_LOOKAHEAD):
            before, gains = better.copy(), back_up(self.rows, advantage, self.discount, gains, better, order=self.order)
            if (quiet := (quiet + 1) * np.array_equal(before, better)) > 3:
                break
        if self.discount < 1:
            return better
        taken = chains.mask_of(better, len(advantage))
        return np.where(chains.reachable(self.rows, taken, self.terminal, backwards=True), better, rule)


def refuse_paying_cycles(mdp: MDP) -> None:
    """Let every state stop at will. Policy iteration then gives up stopping only for a cycle with a positive mean."""
    rows, rule = mdp._rows, np.full(mdp.num_states, -1)
    if rows.mean_reward.max() <= 0:
        return
    inside = chains.end_components(rows, np.ones(len(rows.state), bool))[1]
    sizes = rows.mean(np.abs(rows.reward))
    while (inside & (rows.mean_reward > 0)).any():
        values = Chain(rows, rule, 1.0).total(rows.mean_reward)
        advantage, noise = values.advantage(rows, rows.mean_reward, 1.0)
        advantage = np.where(inside, advantage - noise - 1e-11 * (sizes + np.abs(values.floats[rows.state])), -np.inf)
        if not (gains := advantage[best := rows.best(advantage)] > 0).any():
            return
        rule = np.where(gains, best, rule)
        if (circling := chains.end_components(rows, chains.mask_of(rule, len(inside)))[1]).any():
            states = chains.named(mdp, chains.mask_of(rows.state[circling], len(rule)))
            what = "pays" if mdp.labels.sense == "reward" else "has a negative cost"
            raise InputError(
                f"with no horizon and no discount the total is unbounded: a cycle through {states} {what}. "
                "Give a horizon or a discount."
            )

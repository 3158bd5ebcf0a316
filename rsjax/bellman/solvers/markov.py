"""The solvers that find a Markov policy on the true rewards, mainly for the mean, entropic risk and EVaR."""

import math
from typing import TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
import scipy

from rsjax.bellman.planners import markov_planner
from rsjax.bellman.planners.entropic import EntropicPlanner, EVaRPlanner
from rsjax.bellman.solvers.base import CLOSED, Found, Solver, policy_of, value_of
from rsjax.bellman.solvers.chains import free_components, is_certain, matrix_of, reachable, solve_chain, towards_the_end
from rsjax.bellman.solvers.lattice import on_affordable_lattice, on_lattice
from rsjax.core import Array, InputError, jit
from rsjax.core.numerics import once_on_host
from rsjax.mdp import TablePolicy
from rsjax.mdp.model import MOST_STEPS
from rsjax.mdp.reach import exact_step, is_resolved, reachable_returns
from rsjax.operators.host_push import TrueDistribution
from rsjax.risk.entropic import certainty_equivalent

_MANY_OUTCOMES = 1e7  # Over the whole horizon. From here on it pays to look for the shortcut of `TwoReturns`.
_FINE_SHARE, _ENOUGH_SHARE, _FINE_WORK = 1e-8, 0.01, 1e6  # Of the width: the error if that is cheap, and at most.
_SWEEP_WORK, _FIRST_SWEEPS, _FEWEST_SWEEPS = 3e8, 16, 2000
_MOST_AVERSIONS, _EVAR_SHARE = 200, 0.02  # The search for EVaR stops at this share of the width that is wanted.

Rule: TypeAlias = np.ndarray  # [S] actions.


class Markov(Solver):
    """The mean, entropic risk or EVaR with a horizon. Only the distribution of the return may be on the lattice."""

    @property
    def planner(self) -> EntropicPlanner:
        return markov_planner(self.risk) or (EntropicPlanner() if self.form.tau is None else EVaRPlanner())

    def accepts(self) -> bool:
        return not self.mdp.infinite_horizon and markov_planner(self.risk) is not None

    def find(self) -> Found:
        mdp = on_affordable_lattice(self.request) if is_resolved(self.mdp) else self.mdp
        plan = once_on_host(self.planner.plan)(mdp._with(shift=None), self.risk, rounded=False)
        value = float(plan.value)
        found = Found(mdp, plan.policy, value, value, float(plan.upper), self.planner.method, "method")
        if is_resolved(mdp):
            pushed = on_lattice(mdp, plan.policy, self.risk, value)
            found.having(pushed.distribution, pushed.mean)
        return found

    def score(self, distribution: TrueDistribution) -> Found:
        mdp = self.mdp
        only = TablePolicy.markov(np.broadcast_to(mdp.allowed.argmax(-1), (mdp.horizon, mdp.num_states)))
        value = float(once_on_host(self.planner.score)(mdp, only, self.risk, rounded=False))
        return Found(mdp, only, value, value, value).having(distribution)


class TwoReturns(Solver):
    """If an episode can only succeed or fail, the best mean is best for every monotone measure."""

    method = "a recursion over states, since there are only two returns"

    def accepts(self) -> bool:
        mdp = self.mdp
        if mdp.infinite_horizon or mdp.shift is None or not mdp.lattice.automatic or markov_planner(self.risk):
            return False
        worthwhile = mdp.horizon * mdp.probability[0].size > _MANY_OUTCOMES or not is_resolved(mdp)
        if not worthwhile or (step := exact_step(mdp)) is None:
            return False
        only_two = np.ptp(reachable_returns(mdp)) < 1.5 * step
        return only_two and self.form.is_monotone(mdp.lattice.lowest, mdp.lattice.highest)

    def find(self) -> Found:
        found = self.request.neutral.answer(self.mdp)
        return found.exactly(value_of(self.risk, found.distribution))


class PolicyIteration(Solver):
    """With no horizon: the mean, and a measure that is averse to risk where the best mean can be had with none."""

    method = "policy iteration"

    def accepts(self) -> bool:
        if not self.mdp.infinite_horizon or not ((tail := self.form.single_tail()) or self.form.is_exponential):
            return False
        if self.form.aversion == 0 or self.form.tau == 1 or (tail and not tail.weight):
            return True
        neutral = self.request.neutral
        return bool((self.form.aversion or 0) >= 0) and is_certain(self.mdp, neutral.value[0], neutral.action[0])

    def find(self) -> Found:
        return self.request.neutral.answer(self.mdp)


class _Exponential(Markov):
    """Entropic risk or EVaR with no horizon. A subclass finds a policy whose last rule serves for ever."""

    def accepts(self) -> bool:
        listed = self.mdp.discount < 1 and markov_planner(self.risk) is not None  # `Discounted` needs no more.
        return self.mdp.infinite_horizon and (self.form.is_exponential or listed)

    def find(self) -> Found:
        self.neutral = self.request.neutral
        plain = self.neutral.answer(self.mdp)
        actions, value, lower, upper = self._plan(self.accuracy.width(plain.mean, plain.distribution) or CLOSED)
        policy = policy_of(self.mdp, actions)
        found = Found(self.mdp, policy, value, lower, upper, self.planner.method, to_go=plain.to_go)
        if np.array_equal(actions, self.neutral.action):
            found.having(plain.distribution, plain.mean)
        if found.distribution.exact and found.upper > found.lower:
            found.value = found.lower = value_of(self.risk, found.distribution)
        found.limit = self.accuracy.limit(0, 0) or "method"
        return found

    def score(self, distribution: TrueDistribution) -> Found:
        return self.solve()

    def _plan(self, width: float) -> tuple[np.ndarray, float, float, float]:
        """The best [steps, S] actions, their value and its bracket. `width` is the widest bracket that will do."""
        raise NotImplementedError


class Discounted(_Exponential):
    """The aversion at step h is in effect a·γ^h, so only the first steps differ from the risk-neutral policy."""

    def accepts(self) -> bool:
        return super().accepts() and self.mdp.discount < 1

    def _plan(self, width: float) -> tuple[np.ndarray, float, float, float]:
        mdp, values, rule = self.mdp, self.neutral.value[0], self.neutral.action[0]
        possible, taken = mdp.probability[0] > 0, (np.arange(mdp.num_states), rule)
        shaped = mdp.reward[0] + mdp.discount * values[mdp.next_state[0]] - values[:, None, None]
        best = np.where(mdp.allowed[0], np.max(shaped, -1, initial=-np.inf, where=possible), -np.inf)
        # From any state, no policy gets more than this above the best mean, and the risk-neutral one no less below it.
        reach = max(best.max(), -shaped[taken][possible[taken]].min(), 1e-300) / (1 - mdp.discount)
        fine, enough = (
            math.log(share * width / reach + 1e-300, mdp.discount) for share in (_FINE_SHARE, _ENOUGH_SHARE)
        )
        steps = int(np.clip(max(enough, min(fine, _FINE_WORK / mdp.probability.size)), 1, MOST_STEPS))
        short = mdp._with(horizon=steps, terminal_reward=values, allowed=(best >= -2 * reach)[None], shift=None)
        plan = once_on_host(self.planner.plan)(short, self.risk, rounded=False)
        actions = np.vstack([plan.policy._markov_rules(), rule])
        last = np.flatnonzero((actions != rule).any(1)).max(initial=-1)
        value, error = float(plan.value), reach * mdp.discount**steps
        return actions[: last + 2], value, value - error, float(plan.upper) + error


class Undiscounted(_Exponential):
    """Value iteration from the best mean. For an averse agent each iterate is an upper bound."""

    def accepts(self) -> bool:
        return super().accepts() and self.mdp.discount == 1

    def _plan(self, width: float) -> tuple[np.ndarray, float, float, float]:
        mdp, means = self.mdp, self.neutral.value[0]
        self.component, self.inside = free_components(mdp, means)
        self.tables = mdp.next_state[0], mdp.probability[0], mdp.reward[0], mdp.allowed[0] & ~self.inside
        self.most_sweeps = int(np.clip(_SWEEP_WORK / mdp.probability.size, _FEWEST_SWEEPS, MOST_STEPS))
        with jax.enable_x64(True):
            if self.form.tau is not None:
                rule, value, upper = self._evar(-math.log(self.form.tau), width)
            else:
                rule, value, upper, _ = self._entropic(float(self.form.aversion or 0), means, -math.inf)
        if not math.isfinite(value):
            raise InputError(
                f"with no horizon and no discount, {self.risk.spec} is infinite for every policy found: long episodes "
                "are too likely for it. Use an aversion nearer to 0, a horizon or a discount."
            )
        return rule[None], value, value, upper

    def _entropic(self, aversion: float, values: np.ndarray, floor: float) -> tuple[Rule, float, float, np.ndarray]:
        """The best rule, its value, a bound on the optimum and the last iterate. It gives up below `floor`."""
        mdp, sweeps, means = self.mdp, _FIRST_SWEEPS, self.neutral.value[0]
        while True:
            before = values
            values, q = map(np.asarray, _sweep(self.tables, self.component, means, values, aversion, sweeps))
            rule = towards_the_end(
                mdp, (q >= (values - 1e-12 * (np.abs(values) + np.abs(means)))[:, None]) | self.inside
            )
            value, upper = self._value(rule, aversion, values), float(_at_start(values, mdp.start, aversion))
            noise = CLOSED * max(abs(upper), 1e-6 * np.abs(values) @ mdp.start)
            closed = abs(upper - value) <= noise and (aversion > 0 or np.abs(values - before).max() <= noise)
            if closed or upper < floor or (sweeps := 2 * sweeps) > self.most_sweeps or self.accuracy.limit(0, 0):
                break
        if value == -math.inf and aversion > 0 and upper >= floor:  # A loop that costs little is still greedy.
            losses = np.where(self.inside, 0, values[:, None] - q)
            slacks = np.quantile(losses[np.isfinite(losses)], np.linspace(0, 1, 21), method="higher")
            rules = [self.neutral.action[0], *(towards_the_end(mdp, losses <= max(slack, 0)) for slack in slacks)]
            value, rule = max(((self._value(rule, aversion, values), rule) for rule in rules), key=lambda pair: pair[0])
        upper = value if closed else max(upper, value) if aversion > 0 else math.inf
        return np.where(rule < 0, mdp.allowed[0].argmax(1), rule), value, upper, values

    def _evar(self, divergence: float, width: float) -> tuple[Rule, float, float]:
        """The maximum over t of (the best entropic risk at aversion 1 / t) − t · divergence.

        Entropic risk rises with t up to the mean, so over a cell (s, t] this is at most that risk at t, less
        s · divergence. The cell with the highest bound is split.
        """
        neutral, mean, starts = self.neutral, self.neutral.mean, self.mdp.start > 0
        deviation = np.sqrt(neutral.variance[0, starts].max()) + np.abs(neutral.value[0, starts] - mean).max()
        first = float(deviation if 0 < deviation < math.inf else abs(mean) or 1) / math.sqrt(2 * divergence)
        cells = [(0.0, math.inf, mean, neutral.value[0])]  # s, t, and the bound on the risk at t with its iterate.
        value, best = -math.inf, (neutral.action[0], first, neutral.value[0])
        for _ in self.accuracy.steps(range(_MOST_AVERSIONS), "aversions"):
            low, high, bound, values = cells.pop(int(np.argmax([cell[2] - cell[0] * divergence for cell in cells])))
            upper = bound - low * divergence
            if upper - value <= _EVAR_SHARE * width or (self.accuracy.limit(0, 0) and value > -math.inf):
                break
            cut = max(4 * low, first) if high == math.inf else math.sqrt(low * high) or high / 4
            rule, entropic, at_most, iterate = self._entropic(1 / cut, values, value)
            cells += [(low, cut, at_most, iterate), (cut, high, bound, values)]
            if entropic - cut * divergence > value:
                value, best = entropic - cut * divergence, (rule, cut, iterate)
        rule, cut, iterate = best
        with np.errstate(invalid="ignore"):
            loss = lambda t: min(t * divergence - self._value(rule, 1 / t, iterate), 1e300)  # noqa: E731
            least = scipy.optimize.minimize_scalar(loss, bounds=(cut / 1.5, 1.5 * cut), options={"xatol": 1e-7 * cut})
        value = max(value, -least.fun)
        return rule, value, max(upper, value)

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


_at_start = jit(certainty_equivalent)


@jit
def _sweep(
    tables: tuple[Array, ...], component: Array, means: Array, values: Array, aversion: float, count: int
) -> tuple[jax.Array, jax.Array]:
    """V and Q after `count` sweeps. States that can circle at no cost share their best way out."""
    to, probs, rewards, exits = tables
    alone = jnp.bincount(component, length=len(means))[component] == 1

    def sweep(_: jax.Array, last: tuple[Array, Array]) -> tuple[jax.Array, jax.Array]:
        q = jnp.where(exits, certainty_equivalent(rewards + last[0][to], probs, aversion), -jnp.inf)
        shared = means + jax.ops.segment_max(q.max(1) - means, component, len(means))[component]
        return jnp.where(alone, q.max(1), shared), q

    return jax.lax.fori_loop(0, count, sweep, (values, jnp.zeros(exits.shape)))

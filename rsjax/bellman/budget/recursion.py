"""One pass of the shortfall recursion over a grid of budgets: a policy, and a bracket on its value and the optimum.

With b the threshold and W the least expected shortfall below it, the optimal CVaR is the maximum of b − W(b) / tau.
The upper rows of `backup` bound W for one policy, and so give a lower bound on its CVaR. The lower rows bound W for
every policy. A weight on the mean is a charge on each action for the mean that it gives up.
"""

import functools
import math
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from rsjax.bellman.accuracy import CLOSED, Accuracy
from rsjax.bellman.budget.backup import Cells, Form, Move, lower_step, upper_step
from rsjax.bellman.endless.chains import total_of
from rsjax.bellman.endless.structure import free_components
from rsjax.bellman.neutral import Neutral
from rsjax.core import Array
from rsjax.core.numerics import at_step_on_host
from rsjax.mdp import MDP, BudgetPolicy
from rsjax.mdp.horizon import MOST_STEPS
from rsjax.mdp.policies.budget import Runs

STEP_WORK = 1e6  # What a step costs whatever its size, in outcomes times grid points.
_MUCH_WORK = 2e9  # After this much work, an iteration with no horizon stops at the tolerance.


class BudgetGrid(NamedTuple):
    """The budgets ``spacing * (first + i)`` for i below `points`, counted from each state's centre."""

    spacing: float
    first: int
    points: int
    aligned: bool  # Whether every reward is a multiple of the spacing, with no discount.


class Objective(NamedTuple):
    """`weight` times the CVaR at `tau`, plus the rest times the mean."""

    tau: float
    weight: float


class Bracket(NamedTuple):
    """A policy, a lower bound on its value, and an upper bound on the optimum."""

    policy: BudgetPolicy
    lower: float
    upper: float
    shortfall: tuple[np.ndarray, np.ndarray]  # Thresholds, and a bound on the least shortfall below each.


class Pass:
    """The recursion on one grid. It needs float64. `nudge` is a weight on the mean that decides between ties."""

    def __init__(
        self, mdp: MDP, neutral: Neutral, objective: Objective, grid: BudgetGrid, nudge: float, accuracy: Accuracy
    ) -> None:
        self.mdp, self.neutral, self.objective, self.grid, self.accuracy = mdp, neutral, objective, grid, accuracy
        self.form, self.budgets = Form(mdp.discount, grid.aligned), grid.first + np.arange(grid.points, dtype=float)
        price = objective.tau / objective.weight
        self.charges = (1 - objective.weight) * price, (1 - objective.weight + nudge) * price
        self.label, self.steps = f"{grid.points:,} budgets", 0
        self.tables = [jnp.asarray(table[0]) for table in (mdp.next_state, mdp.probability, mdp.reward)]

    def bracket(self) -> Bracket:
        """Run the recursion for both bounds."""
        with ThreadPoolExecutor(1) as self.beside:
            return self._for_ever() if self.mdp.endless else self._to_the_horizon()

    def noise_margin(self) -> float:
        """The most by which interpolation can lower the optimum.

        Interpolation is rounding at random without bias. Its errors add up to a martingale, whose CVaR is at least
        −σ√(2 log(1 / tau)) by Hoeffding's lemma, and CVaR is superadditive.
        """
        squares = (self.mdp.discount ** (2 * np.arange(self.steps))).sum() * (1 + (self.mdp.discount < 1))
        return self.grid.spacing / 2 * math.sqrt(-2 * squares * math.log(self.objective.tau))

    def interpolated_upper(self) -> float:
        """Another upper bound on the optimum, after `bracket`. It is the better one if the return has heavy atoms."""
        rows: Array = self._jensen(self.steps)
        for step in self.accuracy.steps(range(self.steps)[::-1], self.label):
            rows = self._lower(rows, self._move(step, self.charges[0]), 0.0)
        return self._upper(rows) + self.noise_margin()

    def _to_the_horizon(self) -> Bracket:
        # Where what is left has faded to a fraction of a cell, the risk-neutral policy takes over.
        spreads = np.sqrt(self.neutral.variance.max(1)) * self.mdp.discount ** np.arange(self.mdp.horizon + 1)
        matters = ~(spreads <= (self.mdp.discount < 1) * self.grid.spacing / 2)
        self.steps = last = int(np.flatnonzero(matters).max(initial=0)) + 1
        lower, beyond = self._jensen(last), self.budgets - self._mean(last)[:, None]
        deviation = np.sqrt(self.neutral.variance[last])[:, None] / self.grid.spacing
        upper: Array = (beyond + np.hypot(beyond, deviation)) / 2  # Scarf's bound, from the mean and the variance.
        runs = [Runs.of(rule[:, None]) for rule in self.neutral.action[last:][::-1]]
        for step in self.accuracy.steps(range(last)[::-1], self.label):
            lower, upper, cells = self._both(lower, upper, [self._move(step, charge) for charge in self.charges])
            runs.append(Runs.of(np.asarray(cells.action)))
        return self._bracket(runs[::-1], upper, self._upper(lower))

    def _both(self, lower: Array, upper: Array, moves: list[Move], kept: Cells | None = None) -> tuple[Any, Any, Cells]:
        """One step of each bound, on two threads."""
        lowered = self.beside.submit(self._lower, lower, moves[0])
        upper, cells = jax.block_until_ready(upper_step(self.form, self.budgets, upper, moves[1], kept))
        return lowered.result(), upper, cells

    def _for_ever(self) -> Bracket:
        """Iterate from below and from above. Each iterate is a bound, so this stops when they stop closing in."""
        mdp, rule = self.mdp, self.neutral.action[0]
        moves = [self._move(0, charge) for charge in self.charges]
        # Under the risk-neutral policy the shortfall is at most x⁺ plus the sum of all the shaped losses.
        losses = np.asarray(moves[1].probability * jnp.maximum(-moves[1].shaped, 0)).sum(-1)
        upper: Any = np.maximum(self.budgets, 0) + total_of(mdp, rule, losses)[:, None] * (1 + 1e-9)
        ends = (upper, upper) if self.form.aligned else (upper[:, :-1], upper[:, 1:])
        cells = Cells(np.broadcast_to(rule[:, None], ends[0].shape).astype(np.int32), *ends)  # type: ignore[arg-type]
        work = STEP_WORK + mdp.probability.size * self.grid.points
        fewest = 2 * total_of(mdp, rule, np.ones_like(losses)) @ mdp.start
        lower, bound, gaps, stride = self._jensen(0), math.inf, [math.inf] * 2, max(4, int(fewest) // 4)
        for self.steps in self.accuracy.steps(range(1, MOST_STEPS), self.label):  # noqa: B020
            lower, upper, cells = self._both(lower, upper, moves, cells)
            if self.steps % stride == 0 or self.accuracy.limit(0, 0):
                bound = min(bound, self._upper(lower))
                gaps.append(gap := bound - self._best(upper)[0])
                earlier, last = gaps[-3] - gaps[-2], gaps[-2] - gap
                # A geometric series with these two terms has last² / (earlier − last) to go.
                slowing = 0 < last < earlier < math.inf and last / (earlier - last) <= 0.1 * gap / last
                settled = self.steps >= fewest and (slowing or last <= 1e-6 * gap)
                wanted = self.accuracy.absolute + self.accuracy.share * abs(bound)
                enough = wanted / 2 if self.steps * work > _MUCH_WORK else CLOSED * abs(bound) / 4
                if settled or gap <= enough or self.accuracy.limit(0, 0):
                    break
        return self._bracket([Runs.of(np.asarray(cells.action))], upper, bound)

    def _bracket(self, runs: list[Runs], rows: Array, upper: float) -> Bracket:
        mdp, grid = self.mdp, self.grid
        lower, threshold = self._best(rows)
        edge = grid.spacing * (self._centre(slice(len(runs))) + grid.first - grid.aligned / 2)
        sizes = {"width": grid.spacing, "cells": grid.points - (not grid.aligned), "num_actions": mdp.num_actions}
        policy = BudgetPolicy._of(runs, edge, threshold=threshold, discount=mdp.discount, horizon=mdp.horizon, **sizes)
        return Bracket(policy, lower - self._rounding(rows), upper, self._shortfall(rows))

    def _rounding(self, rows: Array) -> float:
        """What floats can lose in the value of these rows. It matters if the mean, or a row, dwarfs that value."""
        starts = np.asarray(self.mdp.start) > 0
        cells = self.grid.points + np.abs(np.asarray(rows)[starts]).max() * math.sqrt(self.grid.points)
        return float(
            2e-15 * (np.abs(self.neutral.value[0, starts]).max() + self.grid.spacing * cells) / self.objective.tau
        )

    def _upper(self, rows: Array) -> float:
        """The bound on the optimum that the first step's lower rows give."""
        return self._best(rows)[0] + self._rounding(rows)

    def _centre(self, step: Any) -> np.ndarray:
        """In cells. Where it can be it is a whole number, so that only a reward can fall between two points."""
        best = self.neutral.value[0 if self.mdp.endless and isinstance(step, int) else step] / self.grid.spacing
        whole = self.grid.aligned or (self.mdp.discount == 1 and not self.mdp.endless)
        return np.floor(best + 0.4321) if whole else best  # Not at a half, where equal means could round apart.

    def _mean(self, step: int) -> np.ndarray:
        return at_step_on_host(self.neutral.value, step) / self.grid.spacing - self._centre(step)

    def _jensen(self, step: int) -> np.ndarray:
        """(x − best mean)⁺, or as much of it as straight lines between the points can hold."""
        beyond = self.budgets - self._mean(step)[:, None]
        return np.where(beyond > (0 if self.grid.aligned else -1), beyond, 0)

    def _move(self, step: int, charge: float) -> Move:
        mdp = self.mdp
        tables: Any = self.tables
        if not mdp.stationary or (step == mdp.horizon - 1 and mdp.terminal_reward is not None):
            tables = [*(at_step_on_host(t, step) for t in (mdp.next_state, mdp.probability)), mdp._rewards_at(step)]
        states = np.array([self._centre(step), self._mean(step), self._centre(step + 1), self._mean(step + 1)])
        return _shaped(*tables, at_step_on_host(mdp.allowed, step), states, mdp.discount, self.grid.spacing, charge)

    @functools.cached_property
    def _free(self) -> tuple[np.ndarray, np.ndarray] | None:
        found = free_components(self.mdp, self.neutral.value[0]) if self.mdp.endless else None
        return found if found is not None and found[1].any() else None

    def _lower(self, rows: Array, move: Move, allowance: float = 1.0) -> jax.Array:
        component = None
        with jax.enable_x64(True):  # A thread does not inherit this.
            if self._free is not None:  # Circling at no cost would hold the lower rows down for ever.
                component, inside = self._free  # A circle is as good as its best way out.
                move = move._replace(charge=jnp.where(inside, jnp.inf, move.charge))
            return lower_step(self.form, self.budgets, rows, move, allowance, component).block_until_ready()

    def _shortfall(self, rows: Array) -> tuple[np.ndarray, np.ndarray]:
        """The thresholds at which the start's shortfall bends, and its values there, from the first step's rows."""
        states = np.flatnonzero(self.mdp.start)
        share, rows = np.asarray(self.mdp.start)[states], np.asarray(rows)[states]
        bends = np.diff(np.diff(rows, axis=1), axis=1, prepend=0, append=1) * share[:, None]
        places = (self._centre(0)[states, None] + self.budgets).ravel()
        order = np.argsort(places, kind="stable")
        places, slopes = places[order], bends.ravel()[order].cumsum()
        shortfall = share @ rows[:, 0] + np.append(0, (slopes[:-1] * np.diff(places)).cumsum())
        return self.grid.spacing * places, self.grid.spacing * shortfall

    def _best(self, rows: Array) -> tuple[float, float]:
        """The best value over all thresholds, and that threshold."""
        (tau, weight), (thresholds, shortfall) = self.objective, self._shortfall(rows)
        values = weight * (thresholds - shortfall / tau) + (1 - weight) * self.neutral.mean(self.mdp)
        return float(values.max()), float(thresholds[values.argmax()])


@jax.jit
def _shaped(
    to: Array,
    probs: Array,
    rewards: Array,
    allowed: Array,
    states: Array,
    discount: float,
    spacing: float,
    price: float,
) -> Move:
    """The outcomes of a step with shaped rewards. `states` holds the centre and the mean, now and one step later."""
    centre, mean, next_centre, next_mean = states
    shaped = jnp.clip(rewards / spacing + discount * next_centre[to] - centre[:, None, None], -1e280, 1e280)
    given_up = jnp.maximum(mean[:, None] - (probs * (shaped + discount * next_mean[to])).sum(-1), 0)
    return Move(to, probs, shaped, jnp.where(allowed, price * given_up, jnp.inf), mean)

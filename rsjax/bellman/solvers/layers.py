"""Solving exactly for CVaR or mean-CVaR where the rewards are whole multiples of a unit, and are not discounted.

With W_k the least expected excess of the total cost over an allowance k, the least CVaR is min_k k + W_k / tau, and

    W_k(s) = min_a Σ p(s′, c | s, a) · W_{k − c}(s′),     W_k(s) = (least mean from s) − k  for k < 0.

So each layer k needs one pass over the outcomes, and no k above the best answer so far can win. A weight on the mean is
a charge on each action for the mean that it gives up.
"""

import functools
import math
from typing import cast

import numpy as np

from rsjax.bellman.planners import planner_for
from rsjax.bellman.solvers import sweeps
from rsjax.bellman.solvers.base import GRACE, Found, Request, Solver, name_of, policy_of
from rsjax.bellman.solvers.layering import BYTES_AN_OUTCOME, Layering, chunks, steps_in_reach
from rsjax.bellman.solvers.means import CLOSED, Improvement
from rsjax.bellman.solvers.totals import Chain, Values
from rsjax.core import check_memory
from rsjax.core.user_code import is_built_in
from rsjax.mdp import BudgetPolicy, Policy, action_dtype
from rsjax.mdp.reach import exact_step
from rsjax.mdp.rows import Rows, offsets
from rsjax.risk.forms import Tail

_NUDGE = CLOSED / 100  # The weight on the mean that decides between ties.
_ROUNDING = 4e-15  # What one layer can add to the relative error.
_MOST_LAYERS, _FEW_LAYERS, _MANY_UNITS = 2**31 - 2, 1000, 100  # No grid is cheaper than a few layers.
_SECONDS_AN_OUTCOME, _TWIN_SLOWDOWN, _QUICK_SECONDS = 2e-9, 20, 5


class Layers(Solver):
    """The policy is the list of the budgets at which each state's action changes."""

    method = "a recursion over whole budgets, one layer for each"

    def __init__(self, request: Request) -> None:
        super().__init__(request)
        self.tail = cast(Tail, self.form.single_tail())

    def accepts(self) -> bool:
        """With a horizon, a small MDP is left to the lattice, whose tiles are faster there."""
        mdp = self.request.given
        suits = mdp.discount == 1 and mdp._is_unrounded and (mdp.infinite_horizon or mdp._is_large)
        return bool(
            suits and self.tail and self.tail.weight and is_built_in(type(planner_for(self.risk))) and self.unit
        )

    @functools.cached_property
    def unit(self) -> float | None:
        return exact_step(self.request.ending)

    @functools.cached_property
    def layering(self) -> Layering | None:
        """None if the graph does not fit in memory, or cannot be layered."""
        size = 0
        for _, table, taken in steps_in_reach(self.request.ending):
            if (size := size + BYTES_AN_OUTCOME * int(table.widths[taken].sum())) > self.accuracy.memory:
                return None
        self.memory = self.accuracy.memory - size / 2
        return Layering.of(self.request.ending, cast(float, self.unit), self.request.neutral.mean)

    def cost(self) -> float:
        """A bracket from the grids of budgets is better than layers that cannot finish."""
        if (layering := self.layering) is None:
            return math.inf
        layers = 2 * (layering.sign * self.request.neutral.mean / layering.unit - layering.least[-1])
        moves = layering.graph.move
        size = 16 * len(layering.place) * min(layers, moves.max())
        seconds = layers * (len(moves) + 10) * _SECONDS_AN_OUTCOME * (1 if sweeps.has_kernels() else _TWIN_SLOWDOWN)
        # Where a typical step spans many layers, as with costs in cents, a grid needs far fewer points.
        hurried = self.request.quick or (moves.any() and np.median(moves[moves > 0]) > _MANY_UNITS)
        left = max(min(self.accuracy.seconds, _QUICK_SECONDS if hurried else math.inf), GRACE)
        return max(seconds / left * (layers > _FEW_LAYERS), layers / _MOST_LAYERS, size / self.memory)

    def find(self) -> Found:
        mdp, neutral, layering = self.request.ending, self.request.neutral, cast(Layering, self.layering)
        (tau, weight), graph, sign, unit = self.tail, layering.graph, layering.sign, layering.unit
        rows, means = graph.rows, layering.of_nodes(neutral.value) / unit
        rule = rows.find(np.arange(rows.num_states), layering.of_nodes(neutral.action)).astype(np.int32)
        # A free cycle that is rarely left pays any error in a row's loss very often, so this needs every digit.
        digits = neutral.digits or Values(neutral.value, 0 * neutral.value)
        digits = Values._make(None if part is None else layering.of_nodes(part) for part in digits)
        loss = np.maximum(-sum(digits.advantage(rows, unit * rows.mean_reward, 1.0)) / unit, 0) * ~graph.inside
        means[-1] = neutral.mean / unit
        loss[rule], beyond = 0, np.maximum(sign * means - layering.least, 0)
        goal = sweeps.Shortfall(loss, beyond if sign < 0 else None, (1 - weight + _NUDGE) * tau / weight, 1e-3 * tau)

        def worth(layer: np.ndarray | float, shortfall: np.ndarray | float) -> np.ndarray:
            threshold = sign * (layer + layering.least[-1])
            return np.asarray(weight * unit * (threshold - shortfall / tau) + (1 - weight) * neutral.mean)

        ring, changes, done, error, limit = np.zeros((2, len(rule), 2)), [], 0, 0.0, "time"
        best, deepest = (-math.inf, 0, 0.0, 0.0), int(graph.move.max()) + 1
        for size in self.accuracy.steps(chunks(self.accuracy.deadline), "layers"):
            if (depth := min(deepest, 2 * (done + size))) > len(ring) < done + size:
                if (needed := ring[0].nbytes * (depth + len(ring))) > self.memory and done:
                    limit = "memory"
                    break
                check_memory("the first layers", needed, "Allow more memory.", budget=int(self.memory))
                ring = np.concatenate([ring, np.zeros((depth - len(ring), *ring.shape[1:]))])
            record, changed = sweeps.solve_layers(graph, goal, ring, rule, range(done, min(done + size, _MOST_LAYERS)))
            record, changed = (
                (record, changed)
                if len(record)
                else _solve_slowly(graph, goal, ring, rule, done, self.accuracy.deadline)
            )
            layer, error = done + np.arange(len(record)), error + record[:, 2].sum()
            top = (values := worth(layer, record[:, 0])).argmax()
            best, done = max(best, (values[top], layer[top], *record[top, :2])), done + len(record)
            changes.append(changed)
            # A later excess is at least 0. A later shortfall is at least this one, and at least Jensen's bound.
            last = record[-1, 0]
            ceiling = worth(done, 0.0) if sign < 0 else worth(far := max(done, beyond[-1] + last), far - beyond[-1])
            if ceiling <= best[0] or done == _MOST_LAYERS:
                limit = "method"
                break

        value, threshold, shortfall, lost = best
        error = unit * weight / tau * (shortfall + goal.negligible) * min(error + _ROUNDING * done, 1e300)
        error += (neutral.upper - neutral.lower) / tau + _NUDGE * abs(neutral.mean - value)
        lower, upper = float(value - error), float(min(max(value, float(ceiling)) + error, neutral.upper))
        policy = self._policy(np.concatenate(changes), int(threshold))
        found = Found(mdp, policy, float(value + _NUDGE * unit * lost), lower, upper, limit=limit, to_go=neutral.to_go)
        found.mean = neutral.mean - unit * lost
        if upper - lower <= CLOSED * max(abs(value), unit, abs(neutral.mean - value) / 10):
            found.exactly(found.value)
        elif ceiling > value:  # The policy's own best threshold has not been reached.
            if (sure := neutral.at_least(tau, weight)) > lower:
                found = self.request.neutral_answer()
                found.value, found.lower, found.upper, found.limit = sure, sure, upper, limit
            found.estimate(self.risk, self.accuracy)
        return found.certified(name_of(self.request.given), self.risk)

    def _policy(self, changes: np.ndarray, threshold: int) -> Policy:
        """The risk-neutral actions below layer 0, and the changes from there up to the `threshold`."""
        mdp, plain, layering = self.request.ending, self.request.neutral.action, cast(Layering, self.layering)
        layer, node, row = changes[changes[:, 0] <= threshold].T
        if not len(layer):
            return policy_of(mdp, plain)
        place = np.append(np.arange(plain.size), layering.place[node])
        order, sign, unit = np.argsort(place, kind="stable"), layering.sign, layering.unit
        action = np.append(plain, layering.graph.rows.action[row]).astype(action_dtype(mdp.num_actions))[order]
        place, cell = place[order], np.append(np.zeros(plain.size, int), layer + 1)[order]
        least = np.zeros(plain.size + 1)
        least[layering.place] = layering.least
        edge = least[:-1] - 1.5
        if sign < 0:  # The budget falls as the allowance grows, so a run begins where the next allowance's ends.
            cell = np.where((following := np.append(cell[1:], 0)) > 0, threshold + 2 - following, 0)
            order, edge = np.lexsort((cell, place)), -(least[:-1] + threshold + 0.5)
            cell, action = cell[order], action[order]
        runs = offsets(np.bincount(place)), cell.astype(np.int32), action
        budget = sign * unit * (threshold + layering.least[-1]) + 0.0
        edge = unit * edge.reshape(plain.shape)
        return BudgetPolicy(budget, edge, *runs, unit, threshold + 2, 1.0, mdp.horizon, mdp.num_actions)


def _solve_slowly(
    graph: sweeps.Graph, goal: sweeps.Shortfall, ring: np.ndarray, rule: np.ndarray, layer: int, deadline: float
) -> tuple[np.ndarray, np.ndarray]:
    """`solve_layers` for one layer whose free cycles are rarely left, as a problem of the best mean of its own."""
    rows, now, free = graph.rows, ring[layer % len(ring)], (graph.move == 0) & (graph.rows.to > 0)
    now[:], now[0, 0] = 0, layer * (goal.mean is None)
    known = goal.after(graph, ring, layer) + rows.spread(goal.loss)[:, None] * np.array([goal.price, 1])
    own = Rows.of(len(rule), rows.state, rows.action, rows.widths, rows.to * free, rows.probability, -known[:, 0])
    search = Improvement(own, np.arange(len(rule)) == 0, 1.0, deadline + 1)
    best = search.solve(1.0 * (np.arange(len(rule)) == len(rule) - 1), rule)
    now[1:, 0] = np.maximum(-best.values[1:], 0)
    if goal.loss.any():
        now[:, 1] = Chain(own, best.rule, 1.0, search.chain.method).total(own.mean(known[:, 1])).floats
    node = np.flatnonzero(best.rule != rule)[1:]
    rule[node] = best.rule[node]
    gap = (best.error / (now[:, 0] + goal.negligible)).max()
    return np.append(now[-1], gap)[None], np.stack([0 * node + layer, node, rule[node]], 1)

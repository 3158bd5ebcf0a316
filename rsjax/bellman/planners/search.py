"""Searches over thresholds, for spectral measures and optimised certainty equivalents.

Both kinds of measure are a maximum, over thresholds, of an expected utility. For fixed thresholds one recursion finds
the best policy. The objective is not concave in the thresholds, so a bound has to cover all of them.

The bounds share one argument. For the optimal policy alone, the objective is concave in each threshold. If a cell
holds that policy's best thresholds, the tangent at the cell's lower end rises, so its height at the upper end is at
least the optimum. That height is an expected utility, and one recursion maximises it over policies. Its excess is
quadratic in the cell's size, so bisection closes the gap quickly.
"""

import heapq
import itertools
from collections.abc import Generator, Iterable
from typing import Any, Protocol

import numpy as np

from rsjax.bellman.penalties.responses import Response, Search, SearchResult, run_searches
from rsjax.bellman.penalties.tiles import is_large
from rsjax.bellman.planners.base import Plan, Planner
from rsjax.bellman.resources import pass_work, recursion_bytes
from rsjax.core.numerics import as_stack, member
from rsjax.mdp import MDP, Lattice

_NOISE = 1e-12  # Values that differ by this share of the largest return are equal.
_CELLS_A_ROUND = 2
_SEARCH_WORK, _FEWEST_RESPONSES, _MOST_RESPONSES = 6e10, 24, 4000
_STEP_WORK, _UNTILED_SLOWDOWN = 1e6, 4
_SEARCH_VECTORS = 32  # A search keeps at most this many further vectors over the returns.


class SearchPlanner(Planner):
    """A planner that asks for many best responses: optimal policies for a penalty. A subclass gives the search."""

    _affordable_work = (3e9, 3e8)

    def plan(self, mdp: MDP, risk: Any) -> Plan:
        return member(self._plan_stack(as_stack(mdp), risk), 0)

    def memory(self, mdp: MDP, risk: Any, policies: int = 1) -> int:
        return recursion_bytes(mdp, None, policies + 1) + 8 * _SEARCH_VECTORS * mdp.lattice.size

    def _searches(self, models: MDP, risk: Any, budget: int) -> list[Search]:
        """A search for each model of a stack, which may ask for `budget` responses."""
        raise NotImplementedError

    def _plan_stack(self, models: MDP, risk: Any) -> Plan:
        searches = self._searches(models, risk, search_budget(member(models, 0)))
        value, upper, policy = run_searches(models, risk, searches)
        return Plan(value, value, upper, policy)


def search_budget(mdp: MDP) -> int:
    """How many recursions a search may ask for. It counts work, not time, so results are reproducible."""
    work = _STEP_WORK * mdp.horizon + pass_work(mdp) * (1 if is_large(mdp) else _UNTILED_SLOWDOWN)
    return int(np.clip(_SEARCH_WORK / work, _FEWEST_RESPONSES, _MOST_RESPONSES))


class Incumbent:
    """The best response so far, and how many more a search may ask for."""

    def __init__(self, lattice: Lattice, budget: int) -> None:
        self.penalty, self.value, self.budget = np.zeros(lattice.size), -np.inf, budget
        self.noise = _NOISE * max(abs(lattice.lowest), abs(lattice.highest))

    def ask(self, penalties: list[np.ndarray]) -> Generator[list[np.ndarray], list[Response], list[Response]]:
        responses = yield penalties
        self.budget -= len(penalties)
        for penalty, response in zip(penalties, responses, strict=True):
            if response.value > self.value + self.noise:
                self.penalty, self.value = penalty, float(response.value)
        return responses

    def found(self, upper: float) -> SearchResult:
        return SearchResult(self.penalty, self.value, upper if upper > self.value + 4 * self.noise else self.value)


class _Cells(Protocol):
    """A way to cut the thresholds into cells."""

    def tangent(self, cell: Any) -> tuple[np.ndarray, float]:
        """A penalty and a constant: the cell's bound is the constant less the least expected penalty."""

    def split(self, cell: Any, value: float) -> Iterable[Any]:
        """Smaller cells that hold every point of this one that could beat `value`."""


def branch_and_bound(best: Incumbent, cells: _Cells, root: Any, upper: float, gap: float) -> Search:
    """Split the cells with the highest bounds until none is more than `gap` above the best value."""
    order = itertools.count()
    queue, settled = [(-upper, next(order), root)], -np.inf
    while queue and best.budget > 0 and -queue[0][0] > best.value + gap:
        children: list[tuple[Any, float, np.ndarray, float]] = []
        while queue and len(children) < 2 * _CELLS_A_ROUND and -queue[0][0] > best.value + gap:
            ceiling, _, cell = heapq.heappop(queue)
            children += [(child, -ceiling, *cells.tangent(child)) for child in cells.split(cell, best.value)]
        responses = (yield from best.ask([child[2] for child in children])) if children else []
        for (cell, ceiling, _, constant), response in zip(children, responses, strict=True):
            bound = min(ceiling, constant - float(response.expected))
            if bound > best.value + gap:
                heapq.heappush(queue, (-bound, next(order), cell))
            else:
                settled = max(settled, bound)
    return best.found(max(settled, -queue[0][0]) if queue else settled)

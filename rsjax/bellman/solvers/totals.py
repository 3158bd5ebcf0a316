"""The expected total of a Markov chain, right however rarely the chain ends.

Forming I − P subtracts nearly equal numbers, and so does r + Pv − v. Here the diagonal of I − P is the sum of a state's
ways out, and an action's advantage is r + Σ p·(v′ − v). The values have enough digits for those differences: 32 by
iterative refinement, and where that fails, 120 by eliminating states (Grassmann, Taksar and Heyman, 1985).
"""

import decimal
import heapq
import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from decimal import Decimal
from typing import NamedTuple, TypeAlias

import numpy as np
import scipy

from rsjax.bellman.solvers.chains import components, mask_of, search
from rsjax.mdp.rows import Rows

EPS = float(np.finfo(float).eps)
_MOST_DIRECT_STATES, _MOST_ITERATIONS, _MOST_REFINEMENTS = 1000, 150, 12
_DIGITS, _MOST_ELIMINATED = decimal.Context(120), 2e7

_Inverse: TypeAlias = Callable[[np.ndarray], list[np.ndarray]]  # Roughly (I − P)⁻¹ times a vector, as a sum of terms.


class Values(NamedTuple):
    """The value of each state: `floats` plus a tiny `rest`, or else `decimals`."""

    floats: np.ndarray
    rest: np.ndarray
    decimals: np.ndarray | None = None

    def plus(self, term: np.ndarray) -> "Values":
        """The sum with a vector of floats, to 32 digits."""
        total = self.floats + term
        part = total - self.floats
        rest = self.rest + ((self.floats - (total - part)) + (term - part))
        return Values(floats := total + rest, rest - (floats - total))

    def advantage(self, rows: Rows, gain: np.ndarray, discount: float) -> tuple[np.ndarray, np.ndarray]:
        """[R]: what each row gains over its state's value, and the most by which rounding can change that."""
        if self.decimals is None:
            rise, digits = np.add(*(part[rows.to] - part[rows.source] for part in self[:2])), 1e-27
        else:
            rise, digits = (self.decimals[rows.to] - self.decimals[rows.source]).astype(float), 1e-100
        own = self.floats[rows.state]
        size = np.abs(gain) + rows.mean(np.abs(rise)) + (1 - discount) * np.abs(own)
        # States that agree in all their digits are worth the same.
        uneven = (gain != 0) | (size > digits * np.abs(own))
        advantage = gain + discount * rows.mean(rise) - (1 - discount) * own
        return uneven * advantage, uneven * size * EPS * (4 + rows.widths)


class Chain:
    """The chain of one rule, which must surely end if there is no discount.

    Attributes:
        method: The index of the first method that has not failed: iteration, factorisation or elimination.
        growth: By how much the weights of each row exceed 1, if they are not probabilities.
    """

    ITERATE, FACTORISE, ELIMINATE = range(3)

    def __init__(
        self,
        rows: Rows,
        rule: np.ndarray,
        discount: float,
        method: int = ITERATE,
        deadline: float = np.inf,
        growth: np.ndarray | None = None,
    ) -> None:
        self.rule, self.discount, self.deadline, count = rule, discount, deadline, len(rule)
        self.method, self.rows = max(method, int(count <= _MOST_DIRECT_STATES)), rows.take(rule[rule >= 0])
        source, to, weight = self.rows.source, self.rows.to, discount * self.rows.probability
        self.leak = np.where(rule < 0, 1, 1 - discount + np.bincount(source, weight * (rule[to] < 0), count))
        self.growth = 0.0 if growth is None else growth[rule[rule >= 0]]
        self.leak[rule >= 0] -= self.growth
        moves = (rule[to] >= 0) & (to != source)
        self.moves = scipy.sparse.csr_array((weight[moves], (source[moves], to[moves])), (count, count))
        self._inverse: _Inverse | None = None
        self._steps: list[tuple[int, Decimal, dict[int, Decimal], dict[int, Decimal]]] | None = None

    def total(self, gain: np.ndarray, slack: np.ndarray | None = None) -> Values:
        """The expected sum of the [R] `gain`, NaN if no method finds it. Each step's error may be its `slack`."""
        taken = self.rule[self.rule >= 0]
        with np.errstate(all="ignore"):
            while self.method < self.ELIMINATE:
                if values := self._refined(gain[taken], 0.0 if slack is None else slack[taken]):
                    return values
                self.method, self._inverse = self.method + 1 + (time.monotonic() > self.deadline), None
        with decimal.localcontext(_DIGITS):
            return self._exactly(np.where(self.rule >= 0, gain[self.rule], 0))

    def _refined(self, gain: np.ndarray, slack: np.ndarray | float) -> Values | None:
        """Values whose residual is only rounding, or None."""
        values, last = Values(*np.zeros((2, len(self.rule)))), np.inf
        for _ in range(_MOST_REFINEMENTS if len(gain) else 0):
            residual, noise = values.advantage(
                self.rows, gain + self.growth * (own := values.floats[self.rows.state]), self.discount
            )
            noise += slack + 4 * EPS * np.abs(gain) + 1e-30 * (np.abs(own) + np.median(np.abs(own)))
            if (np.abs(residual) <= noise).all():
                return values
            wanted = np.zeros(len(self.rule))
            wanted[self.rows.state] = np.where(np.abs(residual) <= noise / 8, 0, residual)
            try:
                self._inverse = self._inverse or (self._iteration, self._factors)[self.method]()
            except RuntimeError:  # To a float's precision it is singular.
                return None
            terms = [term * np.abs(wanted).max() for term in self._inverse(wanted / np.abs(wanted).max())]
            if not np.abs(terms).max() < last:
                return None
            last = np.abs(terms).max()
            for term in terms:
                values = values.plus(term * (self.rule >= 0))
        return None if len(gain) else values

    def _system(self) -> "scipy.sparse.csr_array":
        return scipy.sparse.diags_array(self.leak + self.moves.sum(1), format="csr") - self.moves

    def _factors(self) -> _Inverse:
        """Without pivoting, a huge penalty in one state stays out of the digits of the others."""
        factors = scipy.sparse.linalg.splu(self._system().tocsc(), diag_pivot_thresh=0, options={"SymmetricMode": True})
        return lambda wanted: [factors.solve(wanted)]

    def _iteration(self) -> _Inverse:
        """BiCGSTAB, whose preconditioner is exact where there are no cycles. A chain that mixes fast needs no more.

        If every step is unlikely to end it, the values' common part is an unknown of its own.
        """
        order = search(self.moves.T, self.leak > 1.001 * self.leak.min())  # The nearest to an exit come first.
        order = np.append(order, np.flatnonzero(~mask_of(order, len(self.rule))))
        order = order[np.argsort(components(self.moves)[order], kind="stable")]
        system, live, back = self._system()[order][:, order], self.rule[order] >= 0, np.argsort(order)
        sweep = scipy.sparse.linalg.splu(
            scipy.sparse.tril(system, format="csc"), "NATURAL", 0, relax=1, panel_size=1
        ).solve
        leak = self.leak[order] * live
        common = live / leak.sum() * (leak.max() < 0.1)

        def product(vector: np.ndarray) -> np.ndarray:
            return system @ (swept := sweep(vector)) + leak * (common @ swept)

        def inverse(wanted: np.ndarray) -> list[np.ndarray]:
            operator, wanted = scipy.sparse.linalg.LinearOperator(system.shape, product, dtype=float), wanted[order]
            for found in _bicgstab(operator, wanted):
                if np.linalg.norm(product(found) - wanted) < 1e-3 * np.linalg.norm(wanted):
                    return [(swept := sweep(found))[back], np.full(len(live), common @ swept)]
                if time.monotonic() > self.deadline:
                    break
            return [np.nan * wanted]

        return inverse

    def _exactly(self, gain: np.ndarray) -> Values:
        self._steps = self._eliminated() if self._steps is None else self._steps
        values = list(map(Decimal, gain.tolist() if self._steps else gain * np.nan))
        for state, _, shares, _ in self._steps:
            for other, share in shares.items():
                values[other] += share * values[state]
        for state, total, _, onward in reversed(self._steps):
            values[state] = (values[state] + sum(weight * values[to] for to, weight in onward.items())) / total
        return Values(np.array(values, float), 0 * gain, np.array(values))

    def _eliminated(self) -> list[tuple[int, Decimal, dict[int, Decimal], dict[int, Decimal]]]:
        """Each state in turn, the least connected first: its ways out in all, who shares in it, and where it leads.

        The list is empty if that takes too long.
        """
        leak, moves, work, steps = list(map(Decimal, self.leak.tolist())), self.moves.tocoo(), 0, []
        onward: dict[int, dict[int, Decimal]] = {state: defaultdict(Decimal) for state in range(len(leak))}
        into: list[set[int]] = [set() for _ in leak]
        for state, to, weight in zip(moves.row.tolist(), moves.col.tolist(), moves.data.tolist(), strict=True):
            onward[state][to] += Decimal(weight)
            into[to].add(state)
        queue = [(0, state) for state in range(len(leak))]
        while queue:
            listed, state = heapq.heappop(queue)
            if (fill := len(onward[state]) * len(into[state])) > listed:
                heapq.heappush(queue, (fill, state))
                continue
            total = leak[state] + sum((out := onward.pop(state)).values())
            if (
                not total
                or (work := work + fill + 5) > _MOST_ELIMINATED
                or (work > 1e6 and time.monotonic() > self.deadline)
            ):
                return []
            shares = {other: onward[other].pop(state) / total for other in into[state]}
            for other, share in shares.items():
                leak[other] += share * leak[state]
                for to in out.keys() - {other}:
                    onward[other][to] += share * out[to]
            for to in out:
                into[to] |= shares.keys()
                into[to] -= {state, to}
            steps.append((state, total, shares, out))
        return steps


def _bicgstab(operator: "scipy.sparse.linalg.LinearOperator", wanted: np.ndarray) -> Iterator[np.ndarray]:
    """A few tries, each from where the last has ended. It can break down, as it does on some sparse vectors."""
    found = wanted
    for _ in range(3):
        yield (
            found := scipy.sparse.linalg.bicgstab(operator, wanted, found, rtol=1e-10, maxiter=_MOST_ITERATIONS // 3)[0]
        )

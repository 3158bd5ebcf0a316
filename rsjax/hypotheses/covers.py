"""Distances, packings and covers of a finite set of members (Definitions A.1 and A.2).

Here `members` is an array [members, cells, outcomes], with one distribution at each cell. The distance between two
members is ℓ₁ over the outcomes, at its largest over the cells.
"""

import dataclasses
import math
from collections.abc import Callable
from decimal import Decimal
from typing import ClassVar, NamedTuple

import numpy as np
import scipy

from rsjax.core import TooLargeError

TIE = 1e-9  # Two distances that differ by less than this share count as equal, so that rounding decides nothing.
NOISE = 1e-12  # A difference of probabilities below this is rounding error.

# A search is limited by counted work and not by the clock, so that its answer is the same on every machine.
_WORK, _WORK_OF_A_CALL, _WORK_OF_CHORDS = 4e8, 3e3, 2e9
_MOST_EXACT, _MOST_BRACKETS, _MOST_NODES = 128, 4096, 100
_MOST_DIGITS = 4000  # Python refuses to print a longer number.

Group = Callable[[np.ndarray, float], tuple[np.ndarray, float]]
"""From members and ε to a mask of those that are covered together with the first one, and the work that it took."""


class Bounds(NamedTuple):
    """A lower and an upper bound on a whole number.

    Attributes:
        lower: The number is at least this.
        upper: The number is at most this.
    """

    lower: int
    upper: int

    @property
    def exact(self) -> bool:
        """Whether the two bounds meet."""
        return self.lower == self.upper


def largest(parts: list[Bounds]) -> Bounds:
    """Bounds on the largest of several counts, which is 0 if there are none."""
    return Bounds(*map(max, zip((0, 0), *parts, strict=True)))


def bounds_of_logs(log_lower: float, log_upper: float) -> Bounds:
    """The whole numbers between two logarithms that have rounding errors."""
    if (digits := log_upper / math.log(10)) > _MOST_DIGITS:
        raise TooLargeError(
            f"the upper bound has {digits:,.0f} digits, and the limit is {_MOST_DIGITS:,}. The class's log_bracketing "
            "gives a logarithm."
        )
    lower, upper = (Decimal(end + sign * 1e-14 * (1 + end)).exp() for end, sign in ((log_lower, -1), (log_upper, 1)))
    return Bounds(math.ceil(lower), max(math.ceil(lower), math.floor(upper)))


@dataclasses.dataclass(frozen=True)
class Cover:
    """A kind of set, of size ε, with which a class is covered."""

    epsilon: float
    reach: ClassVar[int]  # Two members of one set are at most this many times ε apart.

    @property
    def across(self) -> float:
        """The diameter of one set."""
        return self.reach * self.epsilon

    def of_members(self, members: np.ndarray) -> Bounds:
        """The fewest sets that hold every member: between a packing and a greedy cover, and exact for few members."""
        members, limit = varying(members), self.epsilon * (1 + TIE)
        known = Bounds(packing(members, self.across), sum(_sweep(members, limit, self._group, self.reach)))
        if known.exact or len(members) > _MOST_EXACT or (groups := self._every_group(members, limit)) is None:
            return known
        ones, covered = np.ones(len(groups)), scipy.optimize.LinearConstraint(groups.T, lb=1)
        found = scipy.optimize.milp(ones, integrality=ones, constraints=covered, options={"node_limit": _MOST_NODES})
        if found.x is None:
            return known
        return Bounds(max(known.lower, math.ceil(found.mip_dual_bound - 1e-6)), min(known.upper, round(found.fun)))

    def of_product(self, steps: list[np.ndarray]) -> Bounds:
        """A product of covers is a cover. And each point of the other steps' packings needs a cover of one step."""
        found, packed = list(map(self.of_members, steps)), [packing(members, self.across) for members in steps]
        lower = max(each.lower * math.prod(packed) // own for each, own in zip(found, packed, strict=True))
        return Bounds(lower, math.prod(each.upper for each in found))

    def of_interval(self, length: float) -> int:
        """The fewest sets that hold a segment of this length."""
        return max(math.ceil(length / self.across * (1 - TIE)), 1)

    def log_of_mixtures(self, bases: np.ndarray) -> tuple[float, float]:
        """The logarithms of the bounds for every mixture of these members: a volume below, and a grid above."""
        widths = np.array(chords(bases := varying(bases)))
        if len(bases) <= 2 or not bases.size:
            return (math.log(self.of_interval(2 * widths.sum())),) * 2
        # The predictions at r inputs fill a volume of at least Πwᵢ/r!, and those of one set fit in a cube.
        lower = np.log(2 * widths / self.across / np.arange(1, len(widths) + 1)).cumsum().max(initial=0)
        return lower, type(self)(self.across / self._spread(bases)).log_of_simplex(len(bases))

    def log_of_simplex(self, bases: int) -> float:
        """The logarithm of the size of a grid of weights that covers the mixtures of any `bases` distributions."""
        raise NotImplementedError

    def of_returns(self, probs: np.ndarray) -> np.ndarray:
        """Return distributions [members, cells, returns] as members, in the distance that the theorems take."""
        raise NotImplementedError

    def _spread(self, bases: np.ndarray) -> float:
        """The ratio of `across` to the ε of the grid that mixtures of these bases need. Near ones need a coarse one."""
        raise NotImplementedError

    def _group(self, members: np.ndarray, limit: float) -> tuple[np.ndarray, float]:
        """A `Group`."""
        raise NotImplementedError

    def _every_group(self, members: np.ndarray, limit: float) -> np.ndarray | None:
        """[groups, members]: the groups among which a least cover can choose. None if there are too many."""
        raise NotImplementedError


class Balls(Cover):
    """Balls of radius ε around members."""

    reach = 2

    def log_of_simplex(self, bases: int) -> float:
        return math.log(math.comb(math.ceil(bases / 2 / self.epsilon) + bases - 1, bases - 1))

    def of_returns(self, probs: np.ndarray) -> np.ndarray:
        return probs.cumsum(-1).reshape(len(probs), -1, 1)

    def _spread(self, bases: np.ndarray) -> float:
        return min(2 * distances(bases, bases.mean(0)).max(), 2)

    def _group(self, members: np.ndarray, limit: float) -> tuple[np.ndarray, float]:
        """The ball around the last member that is near the first. On a line no choice is better."""
        centre = np.flatnonzero(distances(members, members[0]) <= limit)[-1]
        return distances(members, members[centre]) <= limit, 2 * members.size

    def _every_group(self, members: np.ndarray, limit: float) -> np.ndarray | None:
        if len(members) * members.size > _WORK:
            return None
        return np.stack([distances(members, centre) <= limit for centre in members])


class Brackets(Cover):
    """Brackets [l, u] with ‖u − l‖ ≤ ε."""

    reach = 1

    def log_of_simplex(self, bases: int) -> float:
        return math.log(math.comb(math.ceil(bases / self.epsilon) + bases, bases))

    def of_returns(self, probs: np.ndarray) -> np.ndarray:
        return probs

    def _spread(self, bases: np.ndarray) -> float:
        return distances(bases, bases.min(0)).max()

    def _group(self, members: np.ndarray, limit: float) -> tuple[np.ndarray, float]:
        """A bracket that grows from the first member, by each member in turn that keeps it narrow enough."""
        low, high, held = members[0], members[0], distances(members, members[0]) <= limit
        near = np.flatnonzero(held)[1:]
        for index in near:
            wider = np.minimum(low, members[index]), np.maximum(high, members[index])
            held[index] = distances(*wider) <= limit
            low, high = wider if held[index] else (low, high)
        return held, 2 * members.size + _WORK_OF_A_CALL * len(near)

    def _every_group(self, members: np.ndarray, limit: float) -> np.ndarray | None:
        """Every group that fits one bracket and that no later member can join."""
        waiting, groups = [[index] for index in range(len(members))], []
        for _ in range(min(_MOST_BRACKETS, int(_WORK / members.size))):
            group = waiting.pop()
            later = members[group[-1] + 1 :]
            widths = distances(np.maximum(later, members[group].max(0)), np.minimum(later, members[group].min(0)))
            joining = group[-1] + 1 + np.flatnonzero(widths <= limit)
            waiting += [[*group, int(index)] for index in joining]
            if not len(joining):
                groups.append(np.isin(np.arange(len(members)), group))
            if not waiting:
                return np.stack(groups)
        return None


def packing(members: np.ndarray, apart: float) -> int:
    """The size of a set of members that are all more than `apart` from each other."""

    def around_first(near: np.ndarray, limit: float) -> tuple[np.ndarray, float]:
        return distances(near, near[0]) <= limit, near.size

    return _sweep(varying(members), apart * (1 + TIE), around_first, 1)[0]


def _sweep(members: np.ndarray, limit: float, group: Group, reach: int) -> tuple[int, int]:
    """Cover the members from one end of the class on. Gives the groups, and the members left when the work ran out."""
    keys = _from_one_end(members)
    order = np.argsort(keys, kind="stable")
    members, keys = members[order], keys[order]
    ends = np.searchsorted(keys, keys + reach * limit * (1 + TIE), side="right")  # By the triangle inequality.
    left, count, work = np.ones(len(members), bool), 0, _WORK
    for first in range(len(members)):
        if left[first] and work >= 0:
            near = first + np.flatnonzero(left[first : ends[first]])
            covered, spent = group(members[near], limit)
            left[near[covered]], count, work = False, count + 1, work - spent - _WORK_OF_A_CALL
    return count, int(left.sum())


def chords(bases: np.ndarray) -> list[float]:
    """The widths w₁, w₂, … of segments within the mixtures of these members, which give lower bounds.

    There are inputs (cell, F) such that, along segment i, the prediction E[F | cell] at input i changes by wᵢ and those
    at the earlier inputs do not change. Each segment is the longest of those that were tried.
    """
    count, widths = len(bases), []
    first, second = np.triu_indices(count, 1)
    pairs = some(len(first), _WORK_OF_CHORDS / max(count * bases.size, 1))
    moves = np.eye(count)[first[pairs]] - np.eye(count)[second[pairs]]
    fixed = np.ones((1, count))  # The weights' sum, and then each chosen input's predictions.
    while bases.size and len(fixed) < count:
        basis = np.linalg.qr(fixed.T).Q
        moves = moves - moves @ basis @ basis.T
        moves = moves[np.abs(moves).sum(1) > 1e-6]
        moves *= 2 / np.abs(moves).sum(1, keepdims=True)  # The longest difference of two weights in that direction.
        lengths = np.array([np.abs(np.tensordot(move, bases, 1)).sum(-1) / 2 for move in moves])
        if not lengths.size or lengths.max() <= TIE:
            break
        move, cell = np.unravel_index(lengths.argmax(), lengths.shape)
        widths.append(float(lengths[move, cell]))
        fixed = np.vstack([fixed, bases[:, cell] @ (moves[move] @ bases[:, cell] > 0)])
    return widths


def distances(members: np.ndarray, other: np.ndarray | float) -> np.ndarray:
    """Each member's distance from `other`."""
    return np.abs(members - other).sum(-1).max(-1, initial=0)


def diameter(members: np.ndarray) -> float:
    """The distance of a pair of members that are far apart, which is the largest one if they lie on a line."""
    return float(_from_one_end(members).max())


def _from_one_end(members: np.ndarray) -> np.ndarray:
    return distances(members, members[distances(members, members[0]).argmax()])


def varying(members: np.ndarray, noise: float = 0) -> np.ndarray:
    """The members without the cells at which they all agree."""
    return members[:, np.ptp(members, axis=0).max(-1) > noise]


def distinct(rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The distinct entries along the first axis, up to float noise and in their first order, and each one's index."""
    seen: dict[bytes, int] = {}
    index = np.array([seen.setdefault(row.tobytes(), len(seen)) for row in np.round(rows, 12) + 0.0], np.int32)
    return rows[np.unique(index, return_index=True)[1]], index


def some(count: int, most: float) -> np.ndarray:
    """The indices below `count`, or `most` of them: the first half in a row and the rest drawn with a fixed seed."""
    if count <= (most := max(int(most), 2)):
        return np.arange(count)
    rest = np.random.default_rng(0).choice(count - most // 2, most - most // 2, replace=False)
    return np.concatenate([np.arange(most // 2), most // 2 + np.sort(rest)])

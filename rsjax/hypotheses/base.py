"""What the three kinds of class share: their size limit, and one lattice with the problem that carries them."""

import math
from collections.abc import Iterable, Sequence
from typing import Any, ClassVar, Self

import numpy as np

from rsjax.core import InputError, Node, Scalar, TooLargeError, check_memory, is_traced
from rsjax.core.checks import short_list
from rsjax.mdp import MDP, Lattice, Problem
from rsjax.mdp.resolution import AtomLimits, choose_lattice, covering_lattice, finest_chosen, reward_ends
from rsjax.mdp.unrounded import LEARNERS_RETURNS, MOST_EXACT_RETURNS

MOST_MEMBERS = 100_000  # The most models, policies, or return laws of one step, that a class may hold.
MEMORY_SHARE = 1 / 4  # The share of the memory budget that one table may take, since making it takes copies.
SAME = 1e-5  # Two laws this near each other count as equal when a class is compared with the truth.

# Every member is planned or stored over the whole lattice, so a class affords fewer returns than one MDP does.
_LIMITS = AtomLimits(exact=MOST_EXACT_RETURNS, rounded=LEARNERS_RETURNS)
_DECIMALS = 12


class HypothesisClass(Node):
    """A set of candidates that a `Problem` carries for its learners."""

    slot: ClassVar[str]  # The field of `Problem` that holds this kind of class.

    def replace(self, **changes: Any) -> Self:
        """Refused: the fields of a class are made from each other, so build another class."""
        for name in changes:
            raise InputError(f"{name} is tied to the other fields; build another class with {type(self).__name__}.of.")
        return self

    @property
    def _sizes(self) -> tuple[int, int, int]:
        """(H, S, A)."""
        raise NotImplementedError

    def _fits(self, lattice: Lattice) -> bool:
        """Whether the class's lattice has the points of `lattice`, whatever was rounded to reach them."""
        own = self.lattice  # type: ignore[attr-defined]
        return (own.step, own.low, own.high) == (lattice.step, lattice.low, lattice.high)

    def _on_lattice(self, lattice: Lattice) -> Self:
        """The same class on a lattice that covers its rewards."""
        raise NotImplementedError

    def _check(self, mdp: MDP) -> None:
        """Refuse an MDP that the class cannot describe."""
        sizes = (mdp.horizon, mdp.num_states, mdp.num_actions)
        if self._sizes != sizes:
            raise InputError(
                f"{self.slot} is for (steps, states, actions) = {self._sizes}, and the MDP has {sizes}; "
                "build the class with the problem's horizon, states and actions."
            )

    @staticmethod
    def _reconcile(problem: Problem) -> dict[str, Any]:
        """The fields of `problem` that have to change for its MDP and its classes to share one lattice.

        The truth may pay rewards that no member of a class pays, and the other way round. `Problem` calls this.
        """
        mdp = problem.mdp
        if not isinstance(mdp, MDP):
            raise InputError(f"a hypothesis class needs a tabular MDP, and {type(mdp).__name__} has no table.")
        parts = {
            slot: part for slot in ("models", "values", "policies") if (part := getattr(problem, slot)) is not None
        }
        for slot, part in parts.items():
            if getattr(part, "slot", None) != slot:
                wanted = {"models": "ModelClass", "values": "ValueClass", "policies": "PolicyClass"}[slot]
                raise InputError(f"{slot} is a {type(part).__name__}; give a rsjax.hypotheses.{wanted}.")
        traced = is_traced(mdp, parts)
        for part in () if traced else parts.values():
            part._check(mdp)
        if all(part._fits(mdp.lattice) for part in parts.values()):
            return {}
        if traced:
            raise InputError("the MDP and its classes are on different lattices; build the Problem before tracing it.")
        paying = [part for slot, part in parts.items() if slot != "policies"]
        lattice = shared_lattice([mdp, *paying]) if paying else mdp.lattice
        return {"mdp": mdp._on_lattice(lattice)} | {slot: part._on_lattice(lattice) for slot, part in parts.items()}


class Models(HypothesisClass):
    """A class of models: a finite list, every mixture of some bases, or a parametric family."""

    slot: ClassVar[str] = "models"

    def _misfit(self, mdp: MDP) -> float:
        """The total variation from `mdp` to the nearest member, at its largest over (h, s, a)."""
        raise NotImplementedError

    def _as_mixture(self) -> Self:
        """The class itself if it is a `LinearMixture`. Any other kind is refused."""
        raise InputError(
            f"least squares on an infinite class needs hypotheses.linear_mixture, and the problem has {self!r}. "
            'Use estimator="mle".'
        )

    def _largest_log_det(self, samples: Scalar) -> Scalar:
        """The most that log det Λ of a ridge regression on the members' weights can be. It is 0 if they have none."""
        return 0.0


def shared_lattice(sources: Sequence[Any], resolution: float | None = None) -> Lattice:
    """One lattice for these MDPs and classes. Without a `resolution`, the finest one that a user chose is kept."""
    lattice = choose_lattice(sources, finest_chosen(sources) if resolution is None else resolution, _LIMITS)
    return (
        covering_lattice(reward_ends(sources), _LIMITS.rounded) if lattice.automatic and not lattice.exact else lattice
    )


def move_levels(table: np.ndarray, step: int, old: Lattice, new: Lattice) -> np.ndarray:
    """A table [members, S, levels, ...] of one step on another lattice. A new level copies the nearest old one."""
    if table.shape[2] == 1:
        return table
    nearest = np.round(new.so_far(step) / old.step).astype(np.int64) - old.base[step]
    return table[:, :, np.clip(nearest, 0, table.shape[2] - 1)]


def drop_levels(table: np.ndarray) -> np.ndarray:
    """A table [members, S, levels, ...] with one level, if no member depends on the reward so far."""
    return table[:, :, :1] if (table == table[:, :, :1]).all() else table


def distinct(rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The distinct entries along the first axis, up to float noise and in their first order, and each one's place."""
    seen: dict[bytes, int] = {}
    places = np.array([seen.setdefault(row.tobytes(), len(seen)) for row in np.round(rows, _DECIMALS) + 0.0], np.int32)
    return rows[np.unique(places, return_index=True)[1]], places


def check_size(what: str, members: int, bytes_each: float, advice: str) -> None:
    """Refuse a class that cannot be enumerated, before anything is built."""
    if members >= 10**18:
        check_power(what, math.log10(members), advice)
    if members > MOST_MEMBERS:
        raise TooLargeError(f"the class would have {members:,} {what}, and the limit is {MOST_MEMBERS:,}. {advice}")
    check_memory(f"{members:,} {what}", members * bytes_each, advice, share=MEMORY_SHARE)


def check_power(what: str, digits: float, advice: str) -> None:
    """`check_size` for a class of 10^digits members, a number that may be too large to work out."""
    if digits >= 12:
        raise TooLargeError(
            f"the class would have about 10^{int(digits)} {what}, and the limit is {MOST_MEMBERS:,}. {advice}"
        )
    check_size(what, round(10**digits), 0, advice)


def listed(name: str, items: Any, kind: type) -> list[Any]:
    """`items` as a list with at least one entry, each of them a `kind`."""
    if isinstance(items, str) or not isinstance(items, Iterable):
        raise InputError(f"{name} is a {type(items).__name__}; give a list of {kind.__name__} objects.")
    items = [
        item.mdp if isinstance(item, Problem) else item for item in short_list(name, items, MOST_MEMBERS, "Give fewer.")
    ]
    if not items:
        raise InputError(f"{name} is empty; give at least one {kind.__name__}.")
    for index, item in enumerate(items):
        if not isinstance(item, kind):
            raise InputError(f"{name}[{index}] is a {type(item).__name__}; every entry must be a {kind.__name__}.")
    return items

"""What the three kinds of class share: their size limit, and one lattice with the problem that carries them."""

from collections.abc import Iterable, Sequence
from typing import Any, ClassVar, Self

import numpy as np

from rsjax.core.checks import is_traced
from rsjax.core.errors import InputError, TooLargeError
from rsjax.core.memory import format_bytes, memory_budget
from rsjax.core.node import Node
from rsjax.mdp import MDP, Lattice, Problem
from rsjax.mdp.lattice import fit_lattice

MOST_MEMBERS = 100_000
"""The most models, policies, or return laws of one step, that a class may hold."""
SAME = 1e-5
"""Two laws this near each other count as equal when a class is compared with the truth."""

# Every member is planned or stored over the whole lattice, so a class affords fewer returns than one MDP does.
_EXACT_ATOMS, _ROUNDED_ATOMS = 20_000, 1_000
_DECIMALS = 12


class HypothesisClass(Node):
    """A finite set of candidates that a `Problem` carries for its learners."""

    slot: ClassVar[str]
    """The field of `Problem` that holds this kind of class."""

    @property
    def sizes(self) -> tuple[int, int, int]:
        """(H, S, A)."""
        raise NotImplementedError

    def fits(self, lattice: Lattice) -> bool:
        """Whether the class's levels and returns are those of `lattice`."""
        raise NotImplementedError

    def on_lattice(self, lattice: Lattice) -> Self:
        """The same class on a lattice that covers its `payments`."""
        raise NotImplementedError

    def payments(self) -> list["Payments"]:
        """The rewards that a shared lattice has to cover."""
        return []

    def check(self, mdp: MDP) -> None:
        """Refuse an MDP that the class cannot describe."""
        sizes = (mdp.horizon, mdp.num_states, mdp.num_actions)
        if self.sizes != sizes:
            raise InputError(
                f"{self.slot} is for (steps, states, actions) = {self.sizes}, and the MDP has {sizes}; "
                "build the class with the problem's horizon, states and actions."
            )

    @staticmethod
    def reconcile(problem: Problem) -> dict[str, Any]:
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
            part.check(mdp)
        if all(part.fits(mdp.lattice) for part in parts.values()):
            return {}
        if traced:
            raise InputError("the MDP and its classes are on different lattices; build the Problem before tracing it.")
        needs = [need for part in parts.values() for need in part.payments()]
        lattice = shared_lattice([payments_of(mdp), *needs]) if needs else mdp.lattice
        return {"mdp": mdp.on_lattice(lattice)} | {slot: part.on_lattice(lattice) for slot, part in parts.items()}


Payments = tuple[Lattice, list[np.ndarray]]
"""The lattice that something is on, and the discounted rewards that each of its steps can pay."""


def payments_of(mdp: MDP) -> Payments:
    """What an MDP, or a stack of them, can pay."""
    rewards, used = (np.moveaxis(np.asarray(table), -4, 0) for table in (mdp.reward, mdp.probability))
    rows = [np.unique(reward[probability > 0]) for reward, probability in zip(rewards, used, strict=True)]
    return mdp.lattice, [mdp.discount**step * rows[step % len(rows)] for step in range(mdp.horizon)]


def shared_lattice(needs: Sequence[Payments], resolution: float | None = None) -> Lattice:
    """One lattice for all of `needs`. Without a `resolution`, the finest one that a user chose is kept."""
    if resolution is None:
        resolution = min((lattice.resolution for lattice, _ in needs if lattice.resolution), default=None)
    rewards = [np.concatenate(step) for step in zip(*(paid for _, paid in needs), strict=True)]
    return fit_lattice(rewards, resolution=resolution, exact_atoms=_EXACT_ATOMS, rounded_atoms=_ROUNDED_ATOMS)


def same_points(first: Lattice, second: Lattice) -> bool:
    """Whether two lattices have the same points, whatever was rounded to reach them."""
    return (first.step, first.low, first.high) == (second.step, second.low, second.high)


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
    if members > MOST_MEMBERS:
        digits = int(int(members).bit_length() * np.log10(2))
        count = f"{members:,}" if digits < 18 else f"about 10^{digits}"
        raise TooLargeError(f"the class would have {count} {what}, and the limit is {MOST_MEMBERS:,}. {advice}")
    check_memory(f"{members:,} {what}", members * bytes_each, advice)


def check_memory(what: str, needed: float, advice: str) -> None:
    """Refuse tables that would not fit in memory with the copies that making them takes."""
    if needed > (limit := memory_budget() / 4):
        raise TooLargeError(f"{what} need {format_bytes(needed)}, and the limit is {format_bytes(limit)}. {advice}")


def listed(name: str, items: Any, kind: type) -> list[Any]:
    """`items` as a list with at least one entry, each of them a `kind`."""
    if isinstance(items, str) or not isinstance(items, Iterable):
        raise InputError(f"{name} is a {type(items).__name__}; give a list of {kind.__name__} objects.")
    items = [item.mdp if isinstance(item, Problem) else item for item in items]
    if not items:
        raise InputError(f"{name} is empty; give at least one {kind.__name__}.")
    for index, item in enumerate(items):
        if not isinstance(item, kind):
            raise InputError(f"{name}[{index}] is a {type(item).__name__}; every entry must be a {kind.__name__}.")
    return items

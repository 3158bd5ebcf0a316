"""What every class of models can answer, and the finite one: a stack of MDPs on one lattice (Assumption 6.1)."""

import math
from collections.abc import Callable, Iterable, Iterator
from typing import ClassVar, Self

import jax
import jax.numpy as jnp
import numpy as np

from rsjax.core import Array, Index, InputError, Node, Scalar, check_memory, jit
from rsjax.core.numerics import member, once_on_host, total
from rsjax.core.xla.tuning import materialise
from rsjax.hypotheses import eluder
from rsjax.hypotheses.base import MEMORY_SHARE, HypothesisClass, check_size, check_table, list_of, shared_lattice
from rsjax.hypotheses.covers import Bounds, Cover
from rsjax.mdp import MDP, Lattice, Trajectory, Visits, stack
from rsjax.mdp.unrounded import on_its_lattice, pays_true_rewards
from rsjax.operators.statistics.finite import repeated
from rsjax.operators.statistics.transitions import Transitions

BY_OUTCOME = ("next_state", "probability", "reward", "shift")  # The tables [T, S, A, O] of an MDP.
_MOST_UNROLLED_ROWS = 8
_LEAST_LOG = -1000.0  # It stands for log 0 when the likeliest model is sought.


class Models(HypothesisClass):
    """A class of models: a finite list, every mixture of some bases, or a parametric family."""

    slot: ClassVar[str] = "models"

    @property
    def _given(self) -> MDP:
        """A stack of members with their true rewards, which between them allow every outcome that any member does."""
        raise NotImplementedError

    def _misfit(self, mdp: MDP) -> float:
        """The total variation from `mdp` to the nearest member, at its largest over (h, s, a)."""
        raise NotImplementedError

    def _some_members(self, most: int) -> "ModelClass":
        """All the members of a finite class, or up to `most` that are spread over an infinite one."""
        raise NotImplementedError

    @property
    def lattice(self) -> Lattice:
        """The lattice of every model."""
        return self._given.lattice

    @property
    def _sizes(self) -> tuple[int, int, int]:
        return self._given.horizon, self._given.num_states, self._given.num_actions

    def _possible_rewards(self) -> Iterator[np.ndarray]:
        return self._given._possible_rewards()

    def _check(self, mdp: MDP) -> None:
        super()._check(mdp)
        first = member(self._given, 0)
        _check_known_parts(first, mdp, "the model class", "the problem")
        if first.discount != mdp.discount and not self._fits(mdp.lattice):
            raise InputError(
                f"discount is {first.discount:g} in the model class and {mdp.discount:g} in the problem; give both the "
                "same one."
            )

    def _as_mixture(self) -> Self:
        """The class itself if it is a `LinearMixture`. Any other kind is refused."""
        raise InputError(
            f"least squares on an infinite class needs hypotheses.linear_mixture, and the problem has {self!r}. "
            'Use estimator="mle".'
        )

    def _largest_log_det(self, samples: Scalar) -> Scalar:
        """The most that log det Λ of a ridge regression on the members' weights can be. It is 0 if they have none."""
        return 0.0


class TrueOutcomes(Node):
    """A class's `outcomes` and `log_probs`, with the index of a true reward in place of each shift."""

    rewards: Array  # [R], every reward that some model pays, before the discount, ascending.
    outcomes: Array
    log_probs: Array

    def locate(self, seen: Transitions, within: float) -> tuple[tuple[Index, ...], Array]:
        """As in a `ModelClass`, by the nearest reward. An outcome with none `within` reach is not listed."""
        rewards, paid = jnp.asarray(self.rewards), jnp.asarray(seen.paid)
        index = jnp.searchsorted((rewards[1:] + rewards[:-1]) / 2, paid).astype(jnp.int32)
        codes = seen.next_state * len(rewards) + index
        return _locate(self.outcomes, seen, jnp.where(jnp.abs(rewards[index] - paid) <= within, codes, -2))


class ModelClass(Models):
    """N candidate MDPs that share their states, actions, start and lattice, and differ in outcomes.

    Build one with `ModelClass.of` or a ``*_models`` function. ``models[i]`` is an MDP and ``len(models)`` is N.

    Attributes:
        mdps: The models as one MDP with a leading axis, for `jax.vmap`. Its rewards are on the lattice. Unless a
            resolution was given, a reward between two points is split between them, so that it keeps its mean.
        outcomes: [T, S, A, U], every outcome that some model allows, as ``next_state * span + shift``; -1 pads.
        log_probs: [T, S, A, U + 1, N]. The last row is for an outcome that no model allows.
        unrounded: The models as they were given, if they have a discount or rewards off the lattice. Else None.
        true_outcomes: The likelihoods of the true rewards, if the lattice does not stand for them. Else None.
    """

    mdps: MDP
    outcomes: Array
    log_probs: Array
    unrounded: MDP | None = None
    true_outcomes: TrueOutcomes | None = None

    @classmethod
    def of(cls, mdps: Iterable[MDP], *, resolution: float | None = None) -> Self:
        """The class of these MDPs.

        Without a `resolution` it keeps one that was given to the MDPs, or takes the common step of their rewards if
        that gives fewer than 20,000 returns, or else a lattice of about 1,000 returns beside the true rewards.

        >>> from rsjax.mdp import from_arrays
        >>> ModelClass.of([from_arrays([[[1.0]]], [[reward]], horizon=2) for reward in (0, 1)])
        ModelClass(2 models, Lattice(3 returns from 0 to 2 by 1, exact))
        """
        members = list_of("mdps", mdps, MDP)
        check_model_count(len(members), members[0].shift.size)
        stacked = stack(members, resolution=resolution)
        for index, mdp in enumerate(members):
            _check_known_parts(mdp, members[0], f"model {index}", "model 0")
        return cls._of_stack(stacked, shared_lattice([stacked], resolution))

    @classmethod
    def _of_stack(cls, stacked: MDP, lattice: Lattice | None = None) -> Self:
        """The class of a stack of MDPs, by default on a lattice that suits a class."""
        count, lattice = len(stacked.start), lattice or shared_lattice([stacked])
        given, true_outcomes = _merge(stacked)._on_lattice(lattice), None
        rounded = on_its_lattice(given)
        mdps, unrounded = _split(rounded, count), None if rounded is given else _split(given, count)
        if pays_true_rewards(given):  # Rewards that float32 cannot tell apart are one.
            rewards, index = np.unique(np.asarray(stacked.reward, np.float32), return_inverse=True)
            true_outcomes = TrueOutcomes(rewards.astype(np.float64), *_outcome_table(stacked, index, len(rewards)))
        return cls(mdps, *_outcome_table(mdps, mdps.shift, lattice.span), unrounded, true_outcomes)

    def __len__(self) -> int:
        return self.log_probs.shape[-1]

    def __getitem__(self, index: int) -> MDP:
        return jax.tree.map(lambda leaf: np.asarray(leaf[index]), self._given)

    def __iter__(self) -> Iterator[MDP]:
        return (self[index] for index in range(len(self)))

    def __repr__(self) -> str:
        return f"ModelClass({len(self):,} models, {self.lattice!r})"

    @property
    def _given(self) -> MDP:
        return self.unrounded or self.mdps

    def _on_lattice(self, lattice: Lattice) -> Self:
        return self if self._fits(lattice) else self._of_stack(self._given, lattice)

    def _locate(self, seen: Transitions) -> tuple[tuple[Index, ...], Array]:
        """Each cell's (row, state, action) in `outcomes`, and the indices of its outcomes there: U if not listed."""
        return _locate(self.outcomes, seen, seen.next_state * self.lattice.span + seen.shift)

    def log_likelihood(self, trajectory: Trajectory | Visits, *, floor: Scalar | None = None) -> jax.Array:
        """[N]: the sum over the steps of log P_θ(s', r | s, a), which is -inf for a model that rules one out.

        With a `floor`, no step counts for less than that. For the `Visits` of many episodes, the likeliest model's sum
        is taken from each, term by term, so that the differences keep their digits. It can be traced.
        """
        seen = Transitions.of(materialise(trajectory))
        if (true := self.true_outcomes) is None or seen.paid is None:
            table, (cell, outcome) = jnp.asarray(self.log_probs), self._locate(seen)
        else:
            table, (cell, outcome) = jnp.asarray(true.log_probs), true.locate(seen, self.lattice.step / 2)
        rows = jnp.ravel_multi_index(cell, table.shape[:3], mode="clip")[..., None] * table.shape[3] + outcome
        table = table.reshape(-1, len(self))

        def floored(terms: jax.Array) -> jax.Array:
            return terms if floor is None else jnp.where(terms < floor, floor, terms)

        def read(index: jax.Array) -> jax.Array:
            return floored(table.at[index].get(mode="promise_in_bounds", wrap_negative_indices=False))

        if isinstance(trajectory, Visits):
            count = jnp.zeros(len(table)).at[jnp.broadcast_to(rows, seen.count.shape)].add(seen.count)
            likeliest = (count @ jnp.maximum(table, _LEAST_LOG)).argmax()
            return repeated(count, floored(table), likeliest).sum(0)
        rows = materialise(rows[:, 0])
        if len(rows) > _MOST_UNROLLED_ROWS:
            return read(rows).sum(0)
        return sum((read(row) for row in rows[1:]), read(rows[0]))

    def distance(self, mdp: MDP) -> Array:
        """[N]: each model's largest total variation distance from `mdp`, over every step, state and action.

        `mdp` must be on the class's lattice, as it is in a `Problem`.
        """
        return _distance(self.outcomes, self.log_probs, on_its_lattice(mdp))

    def _misfit(self, mdp: MDP) -> float:
        return float(self.distance(mdp).min())

    def _some_members(self, most: int) -> Self:
        return self

    def _kernels(self) -> np.ndarray:
        """[T, N, S·A, U]: each model's distribution of the outcome, for each step, state and action."""
        check_table(f"the probabilities of {len(self):,} models", self.log_probs.size)
        probs = np.exp(np.moveaxis(np.asarray(self.log_probs, np.float64)[..., :-1, :], -1, 1))
        return probs.reshape(*probs.shape[:2], -1, probs.shape[-1])

    def _cover(self, cover: Cover) -> Bounds:
        return cover.of_members(np.concatenate(self._kernels(), 1))

    def _eluder_dimension(self, epsilon: float) -> Bounds:
        return eluder.of_models(self._kernels(), epsilon, eluder.lower_of_list, eluder.upper_of_list)


def _locate(outcomes: Array, seen: Transitions, codes: Array) -> tuple[tuple[Index, ...], Array]:
    rows, _, _, count = outcomes.shape
    cell = seen.step if rows > 1 else 0, seen.state, seen.action
    matches = jnp.asarray(outcomes)[cell][..., None, :] == codes[..., None]
    return cell, count + total(matches * (jnp.arange(count, dtype=jnp.int32) - count), -1)


@once_on_host
@jit
def _distance(outcomes: Array, log_probs: Array, mdp: MDP) -> jax.Array:
    excess = jnp.maximum(jnp.exp(log_probs[..., :-1, :]) - probabilities_at(outcomes, mdp)[..., None], 0)
    return excess.sum(-2).max((0, 1, 2))


@jit
def probabilities_at(outcomes: Array, mdp: MDP) -> jax.Array:
    """The probability that `mdp` gives to each of a class's `outcomes`: [T, S, A, U], with the longer of the two T."""
    codes = mdp.next_state * mdp.lattice.span + mdp.shift
    return jnp.where(codes[..., None] == outcomes[..., None, :], mdp.probability[..., None], 0).sum(-2)


def check_model_count(count: int, outcomes: int, advice: str = "Use fewer candidates.") -> None:
    """Refuse to build `count` models, each of which has this many outcomes in its tables."""
    check_size("models", count, 32 * outcomes, advice)


def _check_known_parts(mdp: MDP, reference: MDP, name: str, other: str) -> None:
    """Learners know the start, the actions that exist and the meaning of ids, so candidates cannot differ in them."""
    ours, theirs = mdp.labels, reference.labels
    orders = zip((ours.states, ours.actions), (theirs.states, theirs.actions), strict=True)
    differences = {
        "start": np.abs(mdp.start - reference.start).max() > 1e-6,
        "actions in each state": (mdp.allowed != reference.allowed).any(),
        "sense (rewards or costs)": ours.sense != theirs.sense,
        "order of ids": any(first != second and set(first) == set(second) for first, second in orders),
    }
    for what, differs in differences.items():
        if differs:
            raise InputError(f"{name} and {other} differ in their {what}, which learners know; give both the same.")


def _merge(stacked: MDP) -> MDP:
    """A stack as one MDP with N times the states, so that the methods of `MDP` treat every model at once."""
    return with_tables(
        stacked, lambda table: np.asarray(table).swapaxes(0, 1).reshape(table.shape[1], -1, *table.shape[3:])
    )


def _split(merged: MDP, count: int) -> MDP:
    return with_tables(
        merged, lambda table: table.reshape(len(table), count, -1, *table.shape[2:]).swapaxes(0, 1).copy()
    )


def with_tables(mdp: MDP, change: Callable[[np.ndarray], np.ndarray]) -> MDP:
    """`mdp` with a `change` made to each table that has an entry for every step, state and action."""
    return mdp._with(**{name: change(getattr(mdp, name)) for name in (*BY_OUTCOME, "allowed")})


def _outcome_table(mdps: MDP, shift: Array, span: int) -> tuple[np.ndarray, np.ndarray]:
    """The `outcomes` and `log_probs` of a stack, where each reward has an index `shift` below `span`."""
    count, *shape, _ = shift.shape
    pairs, codes = math.prod(shape), mdps.num_states * span
    if codes >= 2**31:
        raise InputError(f"one step has {codes:,} possible outcomes, and the limit is 2^31. Use a coarser resolution.")
    probability = np.broadcast_to(mdps.probability, shift.shape).reshape(count, pairs, -1)
    code = (mdps.next_state.astype(np.int64) * span + shift).reshape(count, pairs, -1)
    model, pair, _ = used = np.nonzero(probability)
    keys, entry = np.unique(pair * codes + code[used], return_inverse=True)
    slot = np.arange(len(keys)) - np.searchsorted(keys, keys // codes * codes)
    width = int(slot.max()) + 1
    needed = 8 * pairs * width * count
    check_memory(f"the likelihoods of {count:,} models", needed, "Use a coarser resolution.", share=MEMORY_SHARE)
    outcomes = np.full((pairs, width), -1, np.int32)
    outcomes[keys // codes, slot] = keys % codes
    cell = (pair * (width + 1) + slot[entry]) * count + model
    probs = np.bincount(cell, probability[used], pairs * (width + 1) * count)
    with np.errstate(divide="ignore"):
        return outcomes.reshape(*shape, width), np.log(probs).reshape(*shape, width + 1, count)

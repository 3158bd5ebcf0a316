"""A user's differentiable family of MDPs, on a box of parameters."""

import functools
import itertools
import math
from collections.abc import Callable, Hashable
from typing import Self

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental import checkify
from numpy.typing import ArrayLike

from rsjax.core import (
    Array,
    InputError,
    TooLargeError,
    check_memory,
    check_number,
    finite_array,
    is_traced,
    jit,
    static,
)
from rsjax.core.numerics import once_on_host
from rsjax.core.numerics.arrays import sum_terms, terms_of
from rsjax.core.user_code import ProgramHash, attributed, call_on_copies, check_arguments, keyed_on, outline, user_parts
from rsjax.hypotheses import eluder
from rsjax.hypotheses.base import MEMORY_SHARE
from rsjax.hypotheses.covers import TIE, Bounds, Cover, bounds_of_logs, diameter, packing, some
from rsjax.hypotheses.infinite import InfiniteModels, codes_of
from rsjax.hypotheses.model_class import ModelClass
from rsjax.mdp import MDP, Lattice, Problem, ProblemLike
from rsjax.mdp.model import PROBABILITY_TOLERANCE

Family = Callable[[jax.Array], ProblemLike]

_MOST_PARAMETERS = 256
_MOST_PACKED = 256  # The members among which a packing is sought.
_PROBES = 128  # The most corners of the box at which a family is tried, and the number of points inside it.
_ROUNDING = 1e-6  # A probability that is negative by no more than this counts as 0.
_HOW = (
    "Compute the probabilities with jax.numpy, using jnp.where in place of `if` and .at[...].set in place of "
    "assignment, and pass them to from_arrays, from_outcomes or mdp.replace(probability=...)."
)


class ParametricModels(InfiniteModels):
    """The MDP ``family(theta)`` for every θ in a box. Build one with `parametric_models`.

    The point u of the unit cube stands for θ = low + u·(high − low).

    Attributes:
        listed: One model: the mean of the members that were tried.
        low: [d], the least value of each parameter.
        high: [d], the greatest.
        slopes: [d], the largest ℓ₁ norm of the probabilities' derivative along each edge of the cube that was seen.
        family: The user's function.
    """

    low: Array
    high: Array
    slopes: Array
    _slots: Array  # For each outcome of the listed model, its flat index in the family's table, or -1.
    _terms: Array  # The same indices for each of ``listed.outcomes``, in which rounding may have merged several.
    _witness: Array  # The probabilities at one inner point, by which a change of the family is noticed.
    family: Family = static()
    _shares: Array | None = None  # The share of each term, where unbiased rounding has split the outcomes.
    _program: str = static(default="", compare=False)  # A hash of the family's code, so that no older trace serves.

    def __repr__(self) -> str:
        return f"ParametricModels({self.dimension} parameter{'s' * (self.dimension > 1)}, {self.lattice!r})"

    @property
    def dimension(self) -> int:
        return self.low.shape[-1]

    def probabilities(self, point: Array) -> jax.Array:
        with keyed_on(self._program):
            table = _table(self.family, self.low + point * (self.high - self.low))
        probs = sum_terms(table, self._terms, self._shares)
        return jnp.where(probs < 0, 0, probs)

    def log_bracketing(self, epsilon: float) -> float:
        """One bracket for each cell of a grid. It rests on `slopes`, which are measured and not proved."""
        check_number("epsilon", epsilon, above=0)
        return float(np.log(np.maximum(np.ceil(self.dimension * np.asarray(self.slopes) / epsilon), 1)).sum())

    def _cover(self, cover: Cover) -> Bounds:
        # The class is connected, so its predictions at one input fill an interval. And a ball holds a cell of the grid.
        members = np.concatenate(self._some_members(_MOST_PACKED)._kernels(), 1)
        lower = max(packing(members, cover.across), cover.of_interval(diameter(members)))
        return bounds_of_logs(math.log(lower), self.log_bracketing(cover.across * (1 + TIE)))

    def _eluder_dimension(self, epsilon: float) -> Bounds:
        # A long sequence needs near members, so some close in on the centre along each axis until they are ε from it.
        sizes = np.geomspace(0.5, min(epsilon, 0.25), max((eluder.MOST_MODELS // 2 - 1) // self.dimension, 1))
        closing = 0.5 + np.vstack([np.zeros(self.dimension), np.kron(np.eye(self.dimension), sizes[:, None])])
        kernels = self._members_at(np.concatenate([closing, self._spread_points(eluder.MOST_MODELS)]))._kernels()
        return eluder.of_models(kernels, epsilon, eluder.lower_of_family, eluder.upper_of_family)

    def _spread_points(self, most: int) -> np.ndarray:
        points = _probes(self.dimension)
        return points[np.argsort(-np.abs(points - 0.5).sum(1), kind="stable")][some(len(points), most)]

    def _on_lattice(self, lattice: Lattice) -> Self:
        if (listed := self.listed._on_lattice(lattice)) is self.listed:
            return self
        terms, shares = _terms(listed, np.asarray(self._slots))
        return self._with(listed=listed, codes=codes_of(listed), _terms=terms, _shares=shares)

    def _check(self, mdp: MDP) -> None:
        super()._check(mdp)
        with keyed_on(_hash(self.family, self.dimension)):
            now = _at_inner_point(self.family, self.low, self.high)
        if now.shape != self._witness.shape or not np.allclose(now, self._witness, rtol=1e-4, atol=1e-12):
            raise InputError(
                "family, or something that it reads, has changed since the class was built; call parametric_models "
                "again."
            )


def parametric_models(family: Family, bounds: ArrayLike, *, resolution: float | None = None) -> ParametricModels:
    """The infinite class of the MDPs ``family(theta)``, for every θ in a box, for ``RSDisRLM("mle")``.

    The family is tried at the corners of the box (128 of them, if it has more) and at 128 points inside. It must give
    probabilities there, and an outcome that has probability 0 at all of them is left out.

    Args:
        family: A function from a vector of d parameters to an MDP. JAX must be able to trace and differentiate it,
            and only the probabilities may depend on θ.
        bounds: [d, 2], the pair (low, high) for each parameter, of which there may be 256.
        resolution: As in `ModelClass.of`.

    >>> from rsjax.mdp import from_arrays
    >>> def coin(theta):
    ...     return from_arrays([[[1.0]]], [0, 1], reward_probs=[[[1 - theta[0], theta[0]]]], horizon=2)
    >>> parametric_models(coin, [(0, 1)])
    ParametricModels(1 parameter, Lattice(3 returns from 0 to 2 by 1, exact))
    """
    low, high = _box(bounds)
    if not callable(family) or not isinstance(family, Hashable):
        raise InputError(f"family is {outline(family)}; give a function from a vector of parameters to an MDP.")
    check_arguments("family", family, ["theta"])
    form, program = _traced(family, len(low))
    what = f"the derivatives of {form.next_state.size:,} probabilities in {len(low)} parameters"
    advice = "List only the outcomes that can occur, with from_outcomes."
    check_memory(what, 24.0 * form.next_state.size * len(low), advice, share=MEMORY_SHARE)
    mean, steepest, points = np.zeros(form.next_state.shape), np.zeros(1), _probes(len(low))
    with keyed_on(program):
        for theta in low * (1 - points) + high * points:
            probs, derivatives = _with_derivatives(family, theta)
            _check_member(form, theta, probs, derivatives, inside=((low < theta) & (theta < high))[low < high].all())
            mean += np.maximum(probs, 0) / len(points)
            steepest = np.maximum(steepest, np.abs(np.nan_to_num(derivatives, nan=0, posinf=0, neginf=0)))
        witness = _at_inner_point(family, low, high)
    # Only the outcomes that occur are kept, at the front of each row.
    order = np.argsort(mean == 0, -1, kind="stable")[..., : np.count_nonzero(mean, -1).max()]
    slots = np.take_along_axis(np.where(mean > 0, np.arange(mean.size).reshape(mean.shape), -1), order, -1)
    tables = {"next_state": form.next_state, "reward": form.reward, "probability": mean}
    typical = form._with(**{name: np.take_along_axis(table, order, -1) for name, table in tables.items()})
    listed = ModelClass.of([typical.with_resolution(form.lattice.resolution)], resolution=resolution)
    slopes, (terms, shares) = steepest.sum(-2).max((0, 1, 2)) * (high - low), _terms(listed, slots)
    return ParametricModels(listed, codes_of(listed), low, high, slopes, slots, terms, witness, family, shares, program)


def _box(bounds: ArrayLike) -> tuple[np.ndarray, np.ndarray]:
    box = finite_array("bounds", bounds)
    box = box[None] if box.shape == (2,) else box
    if box.ndim != 2 or box.shape[1] != 2 or not len(box):
        raise InputError(f"bounds has shape {box.shape}; give one pair (low, high) for each parameter.")
    if len(box) > _MOST_PARAMETERS:
        raise TooLargeError(f"bounds has {len(box):,} parameters, and the limit is {_MOST_PARAMETERS}. Use fewer.")
    for index in np.flatnonzero(box[:, 0] > box[:, 1]):
        raise InputError(
            f"bounds[{index}] is ({box[index, 0]:g}, {box[index, 1]:g}), which is reversed; give one pair (low, high) "
            "for each parameter."
        )
    return box[:, 0], box[:, 1]


def _probes(dimension: int) -> np.ndarray:
    """The points of the unit cube at which a family is tried."""
    inside, others = np.random.default_rng(0).random((2, _PROBES, dimension))
    corners = itertools.product((0, 1), repeat=dimension) if 2**dimension <= _PROBES else others[2:].round()
    return np.unique([np.zeros(dimension), np.ones(dimension), *corners, *inside], axis=0)


def _member(family: Family, theta: jax.Array) -> MDP:
    """``family(theta)`` for a traced θ. Whatever does not depend on θ is computed at once, and so stays known."""
    with jax.ensure_compile_time_eval():
        found = family(theta)
    mdp = found.mdp if isinstance(found, Problem) else found
    if not isinstance(mdp, MDP):
        raise InputError(f"it returned {outline(found)}; it must return an MDP.")
    return mdp


@jit(static_argnums=0)
def _table(family: Family, theta: jax.Array) -> jax.Array:
    return call_on_copies(lambda theta: _member(family, theta).probability, theta)


def _at_inner_point(family: Family, low: Array, high: Array) -> np.ndarray:
    return once_on_host(_table)(family, low + (high - low) * np.random.default_rng(1).random(len(low)))


@once_on_host
@jit(static_argnums=0)
def _with_derivatives(family: Family, theta: Array) -> tuple[Array, Array]:
    return _table(family, theta), jax.jacfwd(functools.partial(_table, family))(theta)


@once_on_host
def _hash(family: Family, dimension: int) -> str:
    """A hash of what the family computes now. That of a built-in family is empty."""
    return ProgramHash.of(functools.partial(_table, family), np.zeros(dimension)).text if user_parts(family) else ""


@once_on_host
def _traced(family: Family, dimension: int) -> tuple[MDP, str]:
    """What all the members share, which is an MDP whose probabilities are all 0, and the family's `_hash`."""
    found = []

    def call(theta: jax.Array) -> None:
        mdp = _member(family, theta)
        shape = np.shape(mdp.probability)
        if shape != np.shape(mdp.next_state):
            raise InputError(f"its probability has shape {shape}; it must be {np.shape(mdp.next_state)}.")
        found.append(mdp := mdp._with(probability=np.zeros(shape)))
        for name in (name for name, part in vars(mdp).items() if is_traced(part)):
            raise InputError(f"its MDP's {name} depends on theta, or is made under jax.jit; only probabilities may.")

    with attributed("family"):
        try:
            jax.eval_shape(call, np.zeros(dimension))
            with keyed_on(program := _hash(family, dimension)):
                # JAX reads an index beyond the end of θ as its last entry, which would hide a missing row of bounds.
                checked = checkify.checkify(functools.partial(_table, family), checkify.index_checks)
                if program and (fault := jax.jit(checked)(np.zeros(dimension))[0].get()):
                    raise IndexError(fault)
        except InputError as error:
            if "traced array" not in str(error):
                raise
            raise InputError(f"JAX cannot trace it: {str(error).splitlines()[0]} {_HOW}") from error
        except (TypeError, IndexError, ValueError) as error:
            first = str(error).splitlines()[0]
            raise InputError(f"JAX cannot trace it on a vector of {dimension} parameters: {first} {_HOW}") from error
    return found[0], program


def _check_member(form: MDP, theta: np.ndarray, probs: np.ndarray, derivatives: np.ndarray, inside: bool) -> None:
    sums, least = probs.sum(-1), probs.min(-1)
    faults = {
        "a probability that is not a number": ~np.isfinite(sums),
        "a probability of {least:.3g}": least < -_ROUNDING,
        "probabilities that sum to {sum:.6g}": np.abs(sums - form.allowed) > PROBABILITY_TOLERANCE,
        "a derivative that is not finite": ~np.isfinite(derivatives).all((-1, -2)) & inside,
    }
    for fault, where in faults.items():
        for step, state, action in np.argwhere(where):
            what = fault.format(least=least[step, state, action], sum=sums[step, state, action])
            raise InputError(
                f"family leaves the simplex or is not smooth inside its bounds: at theta = {theta.round(6).tolist()}, "
                f"state {form.labels.states[state]!r}, action {form.labels.actions[action]!r}"
                f"{f', step {step}' * (len(probs) > 1)} has {what}. Narrow the bounds, or correct the family."
            )


def _terms(listed: ModelClass, slots: np.ndarray) -> tuple[Array, Array | None]:
    """The `_terms` and `_shares` of a class. The outcomes of each row are in the order of their codes."""
    mdps, outcomes = listed.mdps, np.asarray(listed.outcomes)
    codes = np.asarray(mdps.next_state[0], np.int64) * mdps.lattice.span + mdps.shift[0]
    rows = np.arange(outcomes[..., 0].size).reshape(*outcomes.shape[:-1], 1) * mdps.num_states * mdps.lattice.span
    if split := codes.shape[-1] > slots.shape[-1]:
        whole = np.tile(np.add(*np.split(mdps.probability[0], 2, -1)), 2)
        shares = mdps.probability[0] / np.where(whole > 0, whole, 1)
        slots = np.where(mdps.probability[0] > 0, np.tile(slots, 2), -1)
    cells, slots = np.flatnonzero(outcomes >= 0), np.broadcast_to(slots, codes.shape)
    found = np.searchsorted((rows + outcomes).ravel()[cells], (rows + codes)[slots >= 0])
    entries = terms_of(cells[found], np.flatnonzero(slots >= 0), outcomes.shape)
    terms = np.where(entries >= 0, slots.ravel()[entries], -1).astype(np.int32)
    return terms, shares.ravel()[entries] if split else None

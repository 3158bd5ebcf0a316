"""The complexity measures of the paper's theorems. They work on the host in float64, and each gives `Bounds`.

Each kind of class measures itself with the searches of `covers` and `eluder`. These functions check users' arguments.
"""

from collections.abc import Iterator

import numpy as np
from numpy.typing import ArrayLike

from rsjax.core import InputError, TooLargeError, check_number, finite_array, is_traced
from rsjax.hypotheses import eluder
from rsjax.hypotheses.base import HypothesisClass, check_table
from rsjax.hypotheses.covers import NOISE, Balls, Bounds, Brackets, Cover, distinct, largest
from rsjax.hypotheses.policy_class import PolicyClass
from rsjax.hypotheses.value_class import at_cells, bellman_images
from rsjax.mdp import MDP, Problem
from rsjax.mdp.unrounded import problem_on_its_lattice
from rsjax.operators.host_push import push_one_step

Measured = HypothesisClass | Problem | ArrayLike

_MOST_COMPARED = 5e9  # The probabilities that are read in finding the Bellman errors of one step.


def eluder_dimension(values: Measured, epsilon: float) -> Bounds:
    """The eluder dimension dim_E at scale `epsilon` (Definition A.4).

    An input is ε′-independent of earlier ones if two functions differ by more than ε′ there, although the Euclidean
    distance between their values at the earlier inputs is at most ε′. The dimension is the length of the longest
    sequence in which every input is so, for one ε′ ≥ ε. Distances that agree to nine digits count as equal.

    Args:
        values: An array [functions, inputs], a class of models or of values, or a problem that carries one. A model θ
            is the function (s, a, F) ↦ E_θ[F(s′, r) | s, a], for every F with values in [0, 1] (Theorem 6.5). A return
            distribution is its CDF, as a function of (s, y, a, x) (Theorem 7.5). A class has the dimension of its
            hardest step. The upper bound of a parametric family rests on the members that were tried.
        epsilon: ε. The theorems take 1/√K for K episodes.

    >>> eluder_dimension(np.eye(4), 0.5)
    Bounds(lower=3, upper=3)
    """
    epsilon, given = _checked_scale(epsilon), _class_or_table("values", values, "[functions, inputs]", most_axes=2)
    return eluder.of_table(given, epsilon) if isinstance(given, np.ndarray) else given._eluder_dimension(epsilon)


def covering_number(members: Measured, epsilon: float) -> Bounds:
    """The fewest members that have every member within `epsilon` of one of them (Definition A.1).

    Args:
        members: A class, a problem that carries one of models or of values, or an array [members, ..., outcomes]. The
            distance is ℓ₁ over the outcomes, at its largest over the other axes: for models over (h, s, a), and for
            policies over (h, s, y). The members of a value class are its chains, and their distance is the largest
            difference of two CDFs, as in Appendix F. The upper bound of a parametric family rests on its `slopes`.
        epsilon: ε. The theorems take 1/K for K episodes.

    >>> coins = [[1 - p, p] for p in np.linspace(0, 1, 101)]
    >>> covering_number(coins, 0.3), bracketing_number(coins, 0.3)
    (Bounds(lower=4, upper=4), Bounds(lower=7, upper=7))
    """
    return _cover(members, Balls(_checked_scale(epsilon)))


def bracketing_number(members: Measured, epsilon: float) -> Bounds:
    """The fewest brackets [l, u] with ‖u − l‖ ≤ `epsilon` that hold every member (Definition A.2).

    A bracket holds g if l ≤ g ≤ u, and its ends may be any functions. The arguments and the norm are those of
    `covering_number`, except that a value class is measured by the ℓ₁ norm of its probabilities, as in Theorem 7.6.
    """
    return _cover(members, Brackets(_checked_scale(epsilon)))


def _cover(members: Measured, cover: Cover) -> Bounds:
    given = _class_or_table("members", members, "[members, ..., outcomes]")
    if isinstance(given, np.ndarray):
        return cover.of_members(given.reshape(len(given), -1, given.shape[-1]))
    return given._cover(cover)


def bellman_eluder_dimension(problem: Problem, epsilon: float) -> Bounds:
    """The Bellman eluder dimension d_BE at scale `epsilon` (Definitions G.1 and G.3), at the problem's hardest step.

    A Bellman error is the total variation between a candidate f_h and T_π f_{h+1}, as a function of (s, y, a).
    The dimension is the length of the longest sequence of the policies' occupancy measures in which, for one ε′ ≥ ε,
    each gives some error a mean over ε′, although its means under the earlier ones have a Euclidean norm of at most ε′.

    Args:
        problem: The truth, with `values` and `policies`.
        epsilon: ε. Theorem 7.6 takes 1/K for K episodes.
    """
    epsilon, problem = _checked_scale(epsilon), problem_with(problem, "values", "policies")
    found = []
    for step, visits in enumerate(_policy_visits(problem.mdp, problem.policies)):
        cells = visits.sum(0) > 0
        found.append(eluder.of_means(_bellman_errors(problem, step, cells), visits[:, cells], epsilon))
    return largest(found)


def _policy_visits(mdp: MDP, policies: PolicyClass) -> Iterator[np.ndarray]:
    """For each step, the distinct occupancy measures [measures, S, levels, A]. Policies that begin alike share work."""
    states, arrival = np.asarray(mdp.start, np.float64)[None, :, None], np.zeros(len(policies), int)
    for step, (rules, chosen) in enumerate(policies._rules_by_step(np.arange(len(policies)))):
        (before, rule), pair = np.unique([arrival, chosen], axis=1, return_inverse=True)
        check_table(f"the visits of {len(policies):,} policies", len(rule) * states[0].size * mdp.num_actions)
        visits, same = distinct(states[before, ..., None] * rules[rule])
        yield visits
        following = np.zeros((len(visits), mdp.num_states, mdp.lattice.levels[step + 1]))
        for row, first in zip(following, np.unique(same, return_index=True)[1], strict=True):
            moved, low, _ = push_one_step(mdp, step, rules[rule[first]], 0, states[before[first]])
            row[:, low : low + moved.shape[1]] = moved
        states, arrival = following, same[pair.ravel()]


def _bellman_errors(problem: Problem, step: int, cells: np.ndarray) -> np.ndarray:
    """[errors, cells]: the distinct Bellman errors of one step, at the (state, level, action) that `cells` marks."""
    values, policies = problem.values, problem.policies
    targets = 1 if step == problem.mdp.horizon - 1 else values.counts[step + 1] * len(policies.rules[step + 1])
    entries = (targets + values.counts[step]) * cells.size * values.laws[step].shape[-1]
    check_table(f"the Bellman images of step {step}", entries)
    tables = np.concatenate(list(bellman_images(problem.mdp, values, policies, step))), values.laws[step]
    images, own = (distinct(at_cells(table, cells))[0] for table in tables)
    check_table(f"the Bellman errors of step {step}", len(images) * own[..., 0].size)
    if len(images) * own.size > _MOST_COMPARED:
        raise TooLargeError(
            f"step {step} has {len(images) * len(own):,} Bellman errors, too many to find. Measure a smaller class."
        )
    errors = np.concatenate([np.abs(own - image).sum(-1) / 2 for image in images])
    return distinct(np.where(errors > NOISE, errors, 0))[0]


def problem_with(problem: Problem, *names: str) -> Problem:
    """A user's `problem` with its rewards on the lattice. It must carry these classes."""
    if any(getattr(problem, name, None) is None for name in names):
        wanted = ", ".join(f"{name}=..." for name in names)
        raise InputError(f"this measure depends on the truth as well as on the class; give Problem(mdp, {wanted}).")
    require_concrete(problem)
    return problem_on_its_lattice(problem)


def require_concrete(*given: object) -> None:
    """Refuse tracers."""
    if is_traced(*given):
        raise InputError("a complexity measure is a search on the host; call it outside jax.jit, vmap and grad.")


def _checked_scale(epsilon: float) -> float:
    require_concrete(epsilon)
    check_number("epsilon", epsilon, at_least=NOISE, hint="A smaller one would measure rounding error.")
    return float(epsilon)


def _class_or_table(name: str, given: Measured, shape: str, most_axes: int = 32) -> HypothesisClass | np.ndarray:
    """A user's class, the one class of models or of values that a problem carries, or an array in float64."""
    require_concrete(given)
    if isinstance(given, Problem | MDP):
        found = [part for slot in ("models", "values") if (part := getattr(given, slot, None)) is not None]
        if len(found) == 2:
            raise InputError("the problem has models and values; give problem.models or problem.values.")
        if not found:
            raise InputError("the problem has no class to measure; give Problem(mdp, models=...) or values=....")
        return found[0]
    if isinstance(given, HypothesisClass):
        return given
    check_table(f"a copy of {name}", getattr(given, "size", 0))
    table = finite_array(name, given)
    if not 2 <= table.ndim <= most_axes or not table.size:
        raise InputError(f"{name} has shape {table.shape}; give a class, or an array {shape} with no empty axis.")
    if np.abs(table).max() > 1e100:
        raise InputError(f"{name} holds {np.abs(table).max():g}, whose square may overflow; scale it and epsilon down.")
    return table

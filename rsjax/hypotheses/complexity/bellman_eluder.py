"""The Bellman eluder dimension: Definitions G.1 and G.3."""

from collections.abc import Iterator

import numpy as np

from rsjax.bellman.distributional import law_shape
from rsjax.core import TooLargeError
from rsjax.core.numerics import once_on_host
from rsjax.hypotheses.base import distinct
from rsjax.hypotheses.complexity import linear, sequences
from rsjax.hypotheses.complexity.bounds import NOISE, TIE, Bounds, largest
from rsjax.hypotheses.complexity.occupancy import first_states, next_states
from rsjax.hypotheses.complexity.tables import SMALLER, check_table, checked_scale, problem_with, some
from rsjax.hypotheses.policy_class import PolicyClass
from rsjax.hypotheses.value_class import _images
from rsjax.mdp import MDP, Problem

_MOST_COMPARED = 5e9  # The probabilities that are read in finding the Bellman errors of one step.
_MOST_VISITS = 1000  # Those of a search over part of the errors.


def bellman_eluder_dimension(problem: Problem, epsilon: float) -> Bounds:
    """The Bellman eluder dimension d_BE at scale `epsilon` (Definitions G.1 and G.3), at the problem's hardest step.

    A Bellman error is the total variation between a law f_h of the class and T_π f_{h+1}, as a function of (s, y, a).
    The dimension is the length of the longest sequence of the policies' occupancy measures in which, for one ε′ ≥ ε,
    each gives some error a mean over ε′, although its means under the earlier ones have a Euclidean norm of at most ε′.

    Args:
        problem: The truth, with `values` and `policies`.
        epsilon: ε. Theorem 7.6 takes 1/K for K episodes.
    """
    epsilon, problem = checked_scale(epsilon), problem_with(problem, "values", "policies")
    found = []
    for step, visits in enumerate(_policy_visits(problem.mdp, problem.policies)):
        cells = visits.sum(0) > 0
        found.append(_dimension(_errors(problem, step, cells), visits[:, cells], epsilon))
    return largest(found)


def _policy_visits(mdp: MDP, policies: PolicyClass) -> Iterator[np.ndarray]:
    """For each step, the policies' distinct laws [measures, S, levels, A]. Policies that begin alike share the work."""
    states, place, tail = first_states(mdp)[None], np.zeros(len(policies), int), np.arange(len(policies))
    for step, rules in enumerate(policies.rules):
        pairs, place = np.unique([place, np.asarray(policies.rule_of[step])[tail]], axis=1, return_inverse=True)
        check_table(f"the visits of {len(policies):,} policies", pairs.shape[1] * states[0].size * mdp.num_actions)
        visits, same = distinct(states[pairs[0], ..., None] * np.asarray(rules)[pairs[1]])
        yield visits
        states = np.stack([next_states(mdp, step, each) for each in visits])
        place, tail = same[place.ravel()], np.asarray(policies.rest_of[step])[tail]


def _errors(problem: Problem, step: int, cells: np.ndarray) -> np.ndarray:
    """[errors, cells]: the distinct Bellman errors of one step, at the (state, level, action) that `cells` marks."""
    mdp, laws, last = problem.mdp, problem.values.laws, step == problem.mdp.horizon - 1
    following, rules = (None, None) if last else (laws[step + 1], problem.policies.rules[step + 1])
    shape, targets = law_shape(mdp, step), 1 if last else len(following) * len(rules)  # type: ignore[arg-type]
    check_table(f"the Bellman images of step {step}", (targets + len(laws[step])) * np.prod(shape, dtype=float))
    images = distinct(np.reshape(once_on_host(_images)(mdp, following, rules, step), (-1, *shape))[:, cells])[0]
    own = distinct(np.broadcast_to(laws[step], (len(laws[step]), *shape))[:, cells])[0]
    check_table(f"the Bellman errors of step {step}", len(images) * own[..., 0].size)
    if len(images) * own.size > _MOST_COMPARED:
        raise TooLargeError(f"step {step} has {len(images) * len(own):,} Bellman errors, too many to find. {SMALLER}")
    errors = np.concatenate([np.abs(own - image).sum(-1) / 2 for image in images])
    return distinct(np.where(errors > NOISE, errors, 0))[0]


def _dimension(errors: np.ndarray, visits: np.ndarray, epsilon: float) -> Bounds:
    """The dimension of Definition G.1, for functions [errors, cells] and laws [measures, cells]."""
    errors = errors[errors.max(1) * (1 - TIE) > epsilon]
    if not errors.size:
        return Bounds(0, 0)
    # A mean is the inner product of an error with a law.
    reach = np.linalg.norm(errors, axis=1).max() * visits.max(0)
    upper = min(len(errors), len(visits), linear.elliptical_bound(reach, epsilon))
    if len(errors) * len(visits) <= sequences.MOST_GAPS:
        return sequences.longest_sequence(errors @ visits.T, epsilon, upper, errors.shape[1])
    visits = visits[some(len(visits), _MOST_VISITS)]
    errors = errors[some(len(errors), sequences.MOST_GAPS / len(visits))]
    return Bounds(sequences.greedy_length(errors @ visits.T, epsilon, upper), upper)

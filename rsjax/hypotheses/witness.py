"""The witness rank: Definition D.7."""

import numpy as np
import scipy

from rsjax.bellman.planning import single_risk
from rsjax.core import check_number
from rsjax.core.numerics import at_step_on_host, member, once_on_host
from rsjax.hypotheses.base import check_table
from rsjax.hypotheses.complexity import problem_with, require_concrete
from rsjax.hypotheses.covers import NOISE, TIE, Bounds, distinct, largest
from rsjax.hypotheses.model_class import ModelClass, probabilities_at
from rsjax.hypotheses.plans import optimal_plans
from rsjax.mdp import MDP, Problem
from rsjax.mdp.policies.base import walk
from rsjax.operators.host_push import push_one_step
from rsjax.risk import RiskMeasure, parse

_MOST_PROGRAMS = 1000  # The linear programs of one step.
_MOST_MEMBERS = 64  # Those of an infinite class that are planned.


def witness_rank(problem: Problem, risk: RiskMeasure | str, *, alpha: float = 1.0) -> Bounds:
    """The Q-type witness rank d_wit of the problem's models (Definition D.7), at its hardest step.

    Let W[θ, θ′] be the total variation between model θ′ and the truth at one step, in expectation over where θ's
    optimal policy goes in the truth. The witness rank is the least rank of a matrix between W and αW. With α = 1 it is
    the rank of W, and the bounds differ only by singular values that are too near rounding error to call. In an
    infinite class the lower bound is that of 64 members, and the upper one counts the distinct ways in which they
    are wrong at the pairs (s, a) that can be reached.

    Args:
        problem: The truth, with `models`. If it has `features` φ and α > 1, the upper bound also tries the matrices
            ⟨E[φ(s, a)], g(θ′)⟩. The indicators of each factor's parents and the action give Proposition D.9.
        risk: The measure for which each model's policy is optimal.
        alpha: α, at least 1.

    >>> from rsjax.envs import hidden_arm
    >>> witness_rank(hidden_arm(actions=4), "mean")
    Bounds(lower=3, upper=3)
    """
    problem, risk = problem_with(problem, "models"), parse(risk)
    require_concrete(risk, alpha)
    check_number("alpha", alpha, at_least=1)
    mdp, listed = problem.mdp, problem.models._some_members(_MOST_MEMBERS)
    visits, differences = _visits(mdp, listed, single_risk(risk)), _differences(mdp, listed)
    errors = np.maximum(differences, 0).sum(-1)  # The total variation.
    errors[errors <= NOISE] = 0
    features = None if problem.features is None else np.reshape(problem.features, (visits.shape[2], -1))
    found = largest([_rank(each, at_step_on_host(errors, step), alpha, features) for step, each in enumerate(visits)])
    if listed is problem.models:  # The members that were planned are the whole class.
        return found
    upper = _most_wrong_pairs(mdp, differences)
    upper = min(upper, 1) if problem.models._is_a_line_through(mdp) else upper  # Errors are then multiples of one.
    return Bounds(min(found.lower, upper), upper)


def _visits(mdp: MDP, models: ModelClass, risk: RiskMeasure) -> np.ndarray:
    """[H, N, S·A]: the distribution in `mdp` of the state and action, under each model's optimal policy."""
    pairs, count = mdp.num_states * mdp.num_actions, len(models)
    check_table(f"the visits of {count:,} policies", pairs * (mdp.horizon * count + mdp.lattice.size))
    policies, found = optimal_plans(models, risk).policies, np.zeros((mdp.horizon, count, pairs))
    for index in range(count):
        policy, occupancy, low = member(policies, index), np.asarray(mdp.start, np.float64)[:, None], 0
        for step, table in enumerate(policy._tables):
            occupancy, moved, visits = push_one_step(mdp, step, table, low + int(policy.offset[step]), occupancy)
            found[step, index], low = visits.ravel(), low + moved
    return found


def _differences(mdp: MDP, models: ModelClass) -> np.ndarray:
    """[T, N, S·A, U]: each model's probabilities less those of `mdp`."""
    kernels = models._kernels()
    check_table("the errors of the models", max(len(mdp.shift), len(kernels)) * kernels[0].size)
    true = once_on_host(probabilities_at)(models.outcomes, mdp)
    return kernels - np.reshape(true, (-1, 1, *kernels.shape[2:]))


def _most_wrong_pairs(mdp: MDP, differences: np.ndarray) -> int:
    """The most distinct errors at the pairs (s, a) that some policy reaches at one step. W has one term for each."""
    most = 0
    for step, states, exists in walk(mdp, lambda step, at, _: at_step_on_host(mdp.allowed, step)[at], markov=True):
        pairs = (states[:, None] * mdp.num_actions + np.arange(mdp.num_actions))[exists]
        errors = np.swapaxes(at_step_on_host(differences, step), 0, 1)[pairs]
        most = max(most, len(distinct(errors[(errors > NOISE).any((1, 2))])[0]))
    return most


def _rank(visits: np.ndarray, errors: np.ndarray, alpha: float, features: np.ndarray | None) -> Bounds:
    """The witness rank of one step, from [N, S·A] visits and errors."""
    used = visits.any(0) & errors.any(0)
    if not used.any():
        return Bounds(0, 0)
    # Scaling a row or a column of W changes nothing, and keeps rare visits clear of rounding error.
    kept = np.unique(visits[visits[:, used].any(1)], axis=0)
    kept /= kept[:, used].max(1, keepdims=True)
    errors = errors[errors[:, used].any(1)][:, used]
    errors = distinct(errors / errors.max(1, keepdims=True))[0]
    if alpha == 1:  # W has the singular values of the product of two triangular factors, which is at most [S·A, S·A].
        sizes = np.linalg.svd(np.linalg.qr(kept[:, used]).R @ np.linalg.qr(errors).R.T, compute_uv=False)
        return Bounds(int((sizes > TIE * sizes[0]).sum()), int((sizes > NOISE / 10 * sizes[0]).sum()))
    check_table("the witness matrix", 4.0 * len(kept) * len(errors))
    return _sandwiched(kept[:, used] @ errors.T, alpha, None if features is None else kept @ features)


def _sandwiched(matrix: np.ndarray, alpha: float, features: np.ndarray | None) -> Bounds:
    """Bounds on the least rank of a matrix between `matrix` and `alpha` times it."""
    left, sizes, right = np.linalg.svd(matrix, full_matrices=False)
    # Such a matrix is within (α − 1)/2 · W of (α + 1)/2 · W, so by Weyl's inequality it keeps these singular values.
    lower = max(int((sizes > ((alpha - 1) / (alpha + 1) + TIE) * sizes[0]).sum()), _triangle(matrix > 0), 1)
    upper = max(lower, int((sizes > NOISE / 10 * sizes[0]).sum()))
    if features is not None and matrix.shape[1] <= _MOST_PROGRAMS:
        rank = int(np.linalg.matrix_rank(features))
        if rank < upper and all(_spans(features, column, alpha) for column in matrix.T):
            upper = rank
    near = np.zeros_like(matrix)
    for rank in range(1, upper):
        near += sizes[rank - 1] * np.outer(left[:, rank - 1], right[rank - 1])
        if rank >= lower and _within(near, matrix, alpha):
            return Bounds(lower, rank)
    return Bounds(lower, upper)


def _triangle(positive: np.ndarray) -> int:
    """The size of a triangular part with a positive diagonal, which every matrix with these zeros has."""
    size = 0
    while (positive := positive[positive.any(1)]).size:
        positive, size = positive[:, ~positive[positive.sum(1).argmin()]], size + 1
    return size


def _within(near: np.ndarray, matrix: np.ndarray, alpha: float) -> bool:
    """Whether scaling the columns of `near` puts it between `matrix` and `alpha` times it."""
    positive = matrix > 0
    ratios = near / np.where(positive, matrix, 1)
    least, most = ratios.min(0, where=positive, initial=np.inf), ratios.max(0, where=positive, initial=0)
    return bool((least > 0).all() and (most <= alpha * least).all() and (np.abs(near[~positive]) <= NOISE).all())


def _spans(features: np.ndarray, column: np.ndarray, alpha: float) -> bool:
    """Whether some g has column ≤ features · g ≤ α · column."""
    positive = column > 0
    limits = features / np.where(positive, column, 1)[:, None], positive, alpha * positive
    return scipy.optimize.milp(np.zeros(features.shape[1]), constraints=limits, bounds=(-np.inf, np.inf)).success

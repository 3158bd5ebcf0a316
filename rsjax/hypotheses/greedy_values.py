"""Value classes for greedy play, built from models and a risk measure without a list of policies."""

import math
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np

from rsjax.bellman import plan
from rsjax.bellman.distributional import law_shape, step_back
from rsjax.core import Array, InputError, Scalar, is_traced
from rsjax.core.numerics import member, once_on_host
from rsjax.hypotheses.base import check_size, distinct, listed
from rsjax.hypotheses.greedy_policies import (
    MARKOV,
    WITH_THRESHOLD,
    best_thresholds,
    check_greedy,
    greedy_actions,
    under,
)
from rsjax.hypotheses.model_class import ModelClass
from rsjax.hypotheses.plans import optimal_plans
from rsjax.hypotheses.value_class import ValueClass, differing_at, step_back_each, without_repeats
from rsjax.mdp import MDP
from rsjax.operators import forward_push
from rsjax.risk import OCE, RiskMeasure, parse

Risks = RiskMeasure | str | Sequence[RiskMeasure | str]


def optimal_values(models: ModelClass, risks: Risks) -> ValueClass:
    """The reward-to-go laws of each model under its own optimal policy, for each of `risks`.

    Greedy `rsjax.agents.RSDisRLV` is optimistic on this class whenever `models` holds the truth. It has at most one law
    a step for each model and measure, and is seldom Bellman complete.

    >>> from rsjax.envs import hidden_arm
    >>> optimal_values(hidden_arm(actions=3).models, "cvar:0.5")
    ValueClass(3 × 3 laws)
    """
    measures, mdp = _checked(models, risks), models[0]
    size = sum(_law_bytes(mdp, measures, step) for step in range(mdp.horizon))
    advice = "Use fewer models or steps, or a coarser resolution, or give the models to RSDisRLM."
    check_size("return laws at each step", len(models) * len(measures), size, advice)
    chains = [
        optimal_chain(member(models.mdps, index), risk, probs)
        for risk in measures
        for index, probs in enumerate(optimal_plans(models, risk).probs)
    ]
    steps = (without_repeats(np.stack(np.broadcast_arrays(*step))) for step in zip(*chains, strict=True))
    return ValueClass(tuple(steps), mdp.lattice)


def greedy_closure(models: ModelClass, risks: Risks) -> ValueClass:
    """The last step's reward laws, closed under every model's Bellman operator with each law's own greedy rules.

    The class is Bellman complete for greedy play whenever each step of the truth is that of some model. Step h has
    (models that differ at h) × (pairs of a law of step h + 1 and one of its greedy rules) laws. An `OCE` can have
    thresholds between the returns, of which the closure covers only the models' optimal ones.

    >>> from rsjax.envs import hidden_arm
    >>> greedy_closure(hidden_arm(actions=3).models, "mean")
    ValueClass(3 × 3 laws)
    """
    measures, mdp = _checked(models, risks), models[0]
    thresholds = [_possible_thresholds(models, risk) for risk in measures]
    advice = "The closure grows exponentially with the horizon: use fewer steps or models, or optimal_values."
    steps: list[np.ndarray] = []
    following = np.ones((1, mdp.num_states, 1, 1))
    for step in reversed(range(mdp.horizon)):
        firsts, size = differing_at(models, step), _law_bytes(mdp, measures, step)
        check_size(f"return laws at step {step}", len(firsts) * len(following), size, advice)
        steps.insert(0, without_repeats(_images(member(models.mdps, firsts), following, step)))
        found: Sequence[np.ndarray] = []
        for risk, own in zip(measures, thresholds, strict=True) if step else ():
            for threshold in own:
                found = np.broadcast_arrays(*found, *_greedy_laws(mdp, risk, steps[0], threshold, step))
                found = list(following := distinct(np.stack(found))[0])
                check_size(f"return laws at step {step - 1}", len(following), size, advice)
    return ValueClass(tuple(steps), mdp.lattice)


@once_on_host
@jax.default_matmul_precision("highest")
def optimal_chain(mdp: MDP, risk: RiskMeasure, probs: Array | None = None) -> list[Array]:
    """The laws [S, levels, A, X] of the optimal policy that is greedy on them. `probs` is the optimal return's law."""
    if not isinstance(risk, WITH_THRESHOLD):
        return _greedy_chain(mdp, risk, 0.0)
    threshold = _thresholds_of(mdp, risk, (forward_push(mdp, plan(mdp, risk).policy) if probs is None else probs)[None])
    while True:
        laws = _greedy_chain(mdp, risk, threshold[0])
        if is_traced(laws):
            return laws
        # Where thresholds tie, a planner may have taken another than the largest, which is the one that is played.
        own = best_thresholds(risk, mdp.lattice, mdp.start, mdp.allowed, laws[0][None, :, 0])
        if own[0] <= threshold[0] + 1e-9 * mdp.lattice.step:
            return laws
        threshold = own


@jax.jit
def _greedy_chain(mdp: MDP, risk: RiskMeasure, threshold: Scalar) -> list[Array]:
    laws: list[Array] = []
    following: Array = jnp.ones((mdp.num_states, 1, 1))
    for step in reversed(range(mdp.horizon)):
        laws.insert(0, step_back(mdp, following, step))
        following = under(laws[0], greedy_actions(risk, mdp.lattice, mdp.allowed, step, laws[0], threshold))
    return laws


@once_on_host
@jax.jit(static_argnums=4)
def _greedy_laws(mdp: MDP, risk: RiskMeasure, laws: Array, threshold: Scalar, step: int) -> Array:
    return under(laws, greedy_actions(risk, mdp.lattice, mdp.allowed, step, laws, threshold))


_images = once_on_host(jax.jit(jax.vmap(step_back_each, (0, None, None)), static_argnums=2))


def _thresholds_of(mdp: MDP, risk: RiskMeasure, probs: Array) -> Array:
    """The threshold of each of these laws [laws, N] of the return."""
    return best_thresholds(risk, mdp.lattice, np.ones(1), np.ones((1, 1, 1), bool), probs[:, None, None])


def _possible_thresholds(models: ModelClass, risk: RiskMeasure) -> np.ndarray:
    if isinstance(risk, OCE):
        return np.union1d(models.lattice.atoms, _thresholds_of(models[0], risk, optimal_plans(models, risk).probs))
    return models.lattice.atoms if isinstance(risk, WITH_THRESHOLD) else np.zeros(1)


def _law_bytes(mdp: MDP, measures: list[RiskMeasure], step: int) -> int:
    shape = law_shape(mdp, step)
    return 8 * math.prod(shape) // (shape[1] if all(isinstance(risk, MARKOV) for risk in measures) else 1)


def _checked(models: ModelClass, risks: Risks) -> list[RiskMeasure]:
    if not isinstance(models, ModelClass):
        raise InputError(f"models is a {type(models).__name__}; give a ModelClass.")
    measures = list(map(parse, [risks] if isinstance(risks, RiskMeasure | str) else listed("risks", risks, object)))
    for risk in measures:
        check_greedy(risk)
    return measures

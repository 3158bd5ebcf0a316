"""Building linear mixtures and parametric families."""

import math

import jax.numpy as jnp
import numpy as np
import pytest

import rsjax
from rsjax import InputError, envs, hypotheses
from rsjax.hypotheses.model_class import probabilities_at
from rsjax.mdp import from_arrays, from_outcomes

pytestmark = pytest.mark.usefixtures("quick_compile")


def coin(heads, horizon=2, rewards=(0, 1), **options):
    return from_arrays([[[1.0]]], rewards, reward_probs=[[[1 - heads, heads]]], horizon=horizon, **options)


def test_a_family_s_probabilities_are_those_of_its_members():
    """The queue lists some outcomes twice, and rounding its discounted costs merges more."""
    options = {"capacity": 3, "horizon": 4, "discount": 0.5, "resolution": 1.0}
    models, member = envs.queue(**options).models, envs.queue(arrival=0.2, slow=0.9, fast=0.6, **options).mdp
    expected = probabilities_at(models.listed.outcomes, member)
    np.testing.assert_allclose(models.probabilities(jnp.array([0.2, 0.9, 0.6])), expected, atol=1e-6)
    np.testing.assert_allclose(expected.sum(-1), 1, atol=1e-6)


def test_each_step_may_have_its_own_weights():
    mixture = hypotheses.linear_mixture([coin(0), coin(1)], shared=False)
    weights = [[1 - 0.5**0.5, 0.5**0.5], [0.9, 0.1]]
    assert rsjax.solve(mixture.model(weights), "mean").value == pytest.approx(0.5**0.5 + 0.1)
    theta, distance = mixture._nearest(mixture.model(weights))
    np.testing.assert_allclose(theta, weights, atol=1e-9)
    assert distance < 1e-9
    with pytest.raises(InputError, match=r"must be \(2,\) or \(2, 2\)"):
        mixture.model([1, 0, 0])


@pytest.mark.parametrize(
    ("bases", "message"),
    [
        ([coin(0), coin(1, horizon=3)], "horizon"),
        ([coin(0), from_arrays(np.full((2, 1, 2), 0.5), [[0], [1]], horizon=2)], "states"),
        ([], "bases"),
        ([coin(0), "coin"], "bases"),
    ],
)
def test_bad_bases_are_refused(bases, message):
    with pytest.raises(InputError, match=message):
        hypotheses.linear_mixture(bases)


@pytest.mark.parametrize(
    ("family", "bounds", "message"),
    [
        (lambda theta: coin(theta[0]), [(1, 0)], r"bounds\[0\] is \(1, 0\), which is reversed"),
        (lambda theta: coin(theta[0]), [(0, 0.5, 1)], "one pair"),
        (lambda theta: coin(theta[0]), [(0, math.inf)], "bounds"),
        (lambda theta: coin(theta[0]), [(0, 1)] * 257, "the limit is 256"),
        (lambda theta: coin(theta[0]), [(0, 1.1)], r"leaves the simplex.* a probability of -0\.0"),
        (lambda theta: coin(5 * theta[0] * (1 - theta[0])), [(0, 1)], "leaves the simplex"),
        (lambda theta: from_outcomes([0], [0], [0], theta, [1], horizon=2), [(0.5, 1)], "sum to 0.5"),
        (lambda theta: coin(0.2 if theta[0] > 0.5 else 0.4), [(0, 1)], "JAX cannot trace it"),
        (lambda theta: coin(np.exp(-theta[0])), [(0, 1)], "JAX cannot trace it"),
        (lambda theta: coin(math.exp(-theta[0])), [(0, 1)], "JAX cannot trace it"),
        (lambda theta: coin(0.5, rewards=[0, theta[0]]), [(0, 1)], "reward"),
        (lambda theta: coin(theta[0] * theta[1]), [(0, 1)], "vector of 1 parameter"),
        (lambda theta: theta, [(0, 1)], "it must return an MDP"),
        (coin(0.5), [(0, 1)], "give a function"),
    ],
)
def test_bad_families_are_refused_with_the_cause(family, bounds, message):
    with pytest.raises(InputError, match=message):
        hypotheses.parametric_models(family, bounds)


@pytest.mark.slow
def test_a_family_that_has_changed_is_refused_until_it_is_built_again():
    scale = [1.0]

    def family(theta):
        return coin(scale[0] * theta[0])

    models = hypotheses.parametric_models(family, [(0, 1)])
    assert hypotheses.covering_number(models, 0.1) == (10, 10)
    scale[0] = 0.5
    with pytest.raises(InputError, match="has changed since the class was built"):
        rsjax.Problem(coin(0.3), models=models)
    rebuilt = rsjax.Problem(coin(0.3), models=hypotheses.parametric_models(family, [(0, 1)])).models
    assert hypotheses.covering_number(rebuilt, 0.1) == (5, 5)

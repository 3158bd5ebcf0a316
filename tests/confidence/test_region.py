"""M-Est-MLE on an infinite class, against closed forms and a fine grid."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy.special import xlogy

import rsjax
from rsjax import agents, hypotheses, risk
from rsjax.agents import Context, Task
from rsjax.mdp import from_arrays
from rsjax.operators.statistics.likelihood import Likelihood, log_likelihood

pytestmark = pytest.mark.usefixtures("quick_compile")


def coins(theta):
    return from_arrays([[[1.0], [1.0]]], [0, 1], reward_probs=jnp.stack([1 - theta, theta], 1)[None], horizon=2)


def tosses(point):
    return jnp.stack([1 - point, point], 1)


def exact(counts, heads):
    """The log-likelihood of counts [coins, 2] at biases [..., coins], less its maximum."""
    probs = np.stack([1 - heads, heads], -1)
    return (xlogy(counts, probs) - xlogy(counts, counts / np.maximum(counts.sum(1, keepdims=True), 1))).sum((-1, -2))


def test_the_maximum_is_the_frequency_even_of_a_rare_or_an_unseen_event():
    counts = np.array([[30.0, 10], [999_990, 10], [50, 0], [0, 7]])
    point, _ = jax.jit(Likelihood(tosses, jnp.asarray(counts)).maximise)(jnp.full((1, 4), 0.5))
    assert exact(counts, np.asarray(point, float)) > -0.01
    np.testing.assert_allclose(point, counts[:, 1] / counts.sum(1), rtol=0.05, atol=1e-6)


def test_millions_of_counts_lose_nothing_in_float32():
    counts, heads = np.array([[7e6, 3e6]]), np.array([0.3005], np.float32)
    found = log_likelihood(jnp.asarray(counts), tosses(jnp.asarray(heads)))
    assert found == pytest.approx(exact(counts, heads.astype(float)), abs=0.01)


def test_the_evidence_is_below_the_prior_s_mean_and_near_it():
    counts, terms = np.array([[70.0, 30], [5, 15]]), []
    for m in range(10):
        grid = np.stack(np.meshgrid(*[np.linspace(0, 1, 2**m + 1)] * 2), -1)
        terms.append(np.exp(exact(counts, grid)).mean() / ((m + 1) * (m + 2)))
    found = Likelihood(tosses, jnp.asarray(counts)).evidence(jnp.array([0.3, 0.75]))
    assert np.log(sum(terms)) - 3 < found < np.log(sum(terms))


def test_the_search_comes_near_the_best_of_a_fine_grid_of_the_region():
    """At the second estimate the policy avoids the coin that may be best, and around the last the CVaR is 0."""
    problem = rsjax.Problem(coins(np.array([0.5, 0.4])), models=hypotheses.parametric_models(coins, [(0, 1)] * 2))
    measure, radius = risk.CVaR(0.6), 3.0
    agent = agents.RSDisRLM(agents.LikelihoodRegion(starts=1), radius=radius)
    context = Context(Task.of(problem), measure, None)
    plan = jax.jit(lambda state: agent.plan(context, state, jax.random.key(0)).note)
    grid = np.stack(np.meshgrid(*[np.linspace(0, 1, 1001)] * 2), -1)
    for counts in np.array([[[40, 60], [70, 30]], [[50_000, 50_000], [4, 1]], [[0, 0], [0, 0]], [[90, 0], [5, 0]]]):
        value, _, state, _ = plan(
            agent.init(context, jax.random.key(0)).replace(counts=jnp.asarray(counts[None, None]))
        )
        assert exact(counts, np.asarray(state.chosen, float)) >= -radius - 0.01
        assert value == pytest.approx(rsjax.solve(coins(np.asarray(state.chosen)), measure).value, abs=1e-5)
        best = grid[exact(counts, grid) >= -radius].max()  # The value rises with the better coin's bias.
        least, most = (
            rsjax.solve(coins(np.full(2, min(bias, 1))), measure).value for bias in (best - 0.02, best + 0.002)
        )
        assert least - 1e-5 <= value <= most + 1e-5

"""Posteriors at the counts of long runs, and on a class of models that the data refute."""

import jax
import numpy as np
import pytest
import scipy.stats

import rsjax
from rsjax import agents, hypotheses
from rsjax.mdp import from_arrays
from rsjax.operators import sample_dirichlet

pytestmark = pytest.mark.usefixtures("quick_compile")


@pytest.mark.usefixtures("backend")
def test_dirichlet_draws_have_beta_marginals_at_a_trillion_observations():
    weights = np.array([7e11, 3e11, 1.0, 0.05])
    with jax.enable_x64(True):
        draws = np.asarray(jax.jit(lambda key: sample_dirichlet(key, np.tile(weights, (20_000, 1))))(jax.random.key(0)))
    for weight, column in zip(weights, draws.T, strict=True):
        assert scipy.stats.kstest(column, scipy.stats.beta(weight, weights.sum() - weight).cdf).pvalue > 0.001


@pytest.mark.slow
@pytest.mark.parametrize("leap", [False, True])
def test_posterior_sampling_learns_from_a_class_whose_every_model_rules_out_some_data(leap):
    def arms(first, second):
        return from_arrays(np.ones((1, 2, 1)), [0, 1, 2], reward_probs=[[first, second]], horizon=1)

    good, bad = [0.4, 0.6, 0], [0.6, 0.4, 0]
    truth = arms([0.2, 0.3, 0.5], [0.3, 0.2, 0.5])
    problem = rsjax.Problem(truth, models=hypotheses.ModelClass.of([arms(bad, good), arms(good, bad)]))
    agent = agents.Replan(agents.PosteriorSampling(prior="models", bonus=1.0), growth=2, leap=leap)
    run = rsjax.simulate(problem, agent, rsjax.risk.Mean(), jax.random.key(0), episodes=4096)
    # Half of the episodes are informative, and each favours the second model by 0.2 log 1.5 on average.
    first, second = run.state if leap else run.state.learned
    assert second - first == pytest.approx(4096 * 0.1 * np.log(1.5), rel=0.3)

"""The confidence-set agents as users meet them: wrong classes, their own estimators, tracing and real input."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import rsjax
from rsjax import InputError, Problem, RsjaxWarning, agents, envs, hypotheses, io, risk
from rsjax.agents import Task
from rsjax.agents.rs_disrl_m import explorations
from rsjax.bellman.distributional import next_cdfs
from rsjax.core.xla.tuning import greatest, least, summed
from rsjax.hypotheses import ModelClass, ValueClass
from rsjax.mdp import TablePolicy, from_arrays
from rsjax.operators.statistics.finite import Losses

MEASURE, KEY = risk.CVaR(0.5), jax.random.key(0)


def bandit(*chances):
    """One step, in which each action pays 0, 1 or 2 with its own probabilities."""
    return from_arrays(np.ones((1, len(chances), 1)), [0, 1, 2], reward_probs=[chances], horizon=1)


def assert_finite(run):
    assert all(np.isfinite(values).all() for values in [run.cumulative_regret, *run.diagnostics.values()])


@pytest.mark.slow
def test_a_class_that_the_data_refute_is_recorded_as_empty_and_the_least_wrong_model_is_played():
    truth = bandit([0.8, 0.1, 0.1], [0.1, 0.8, 0.1])
    models = ModelClass.of([bandit([0.01, 0.99, 0], [0.9, 0.1, 0]), bandit([0.8, 0.2, 0], [0.1, 0.9, 0])])
    with pytest.warns(RsjaxWarning, match="nearest model is 0.1 away"):
        run = rsjax.simulate(Problem(truth, models=models), agents.RSDisRLM(), MEASURE, KEY, episodes=400)
    assert_finite(run)
    assert not run.diagnostics["truth_in_set"].any()
    assert run.diagnostics["set_size"][-1] == 0
    assert run.diagnostics["empty_sets"][-1] == (run.diagnostics["set_size"] == 0).sum() > 300
    assert run.cumulative_regret[-1] == run.cumulative_regret[200]


@pytest.mark.slow
def test_steps_that_keep_different_models_leave_an_empty_set():
    arms = [envs.hidden_arm(gap=0.4).models[index] for index in (0, 1)]
    product = hypotheses.product_models([arms, arms])
    problem = Problem(product[1], models=ModelClass.of([product[0], product[3]]))
    with pytest.warns(RsjaxWarning, match="lacks the truth"):
        run = rsjax.simulate(problem, agents.RSDisRLM("lsr", radius=1.0), MEASURE, KEY, episodes=300)
    assert_finite(run)
    assert run.diagnostics["set_size"][-1] == 0


@pytest.mark.slow
@pytest.mark.parametrize("estimator", ["mle", "lsr"])
def test_a_value_class_without_the_truth_warns_and_runs_on(estimator):
    truth = bandit([0.8, 0.1, 0.1], [0.1, 0.8, 0.1])
    values = ValueClass.of(truth, [np.array([[[[0, 1, 0], [1, 0, 0]]], [[[0.8, 0.2, 0], [0.1, 0.9, 0]]]])])
    problem = Problem(truth, values=values, policies=hypotheses.all_policies(truth))
    with pytest.warns(RsjaxWarning, match="is 0.1 away"), pytest.warns(RsjaxWarning, match="completeness error is 0.1"):
        run = rsjax.simulate(problem, agents.RSDisRLV(estimator), MEASURE, KEY, episodes=400)
    assert_finite(run)
    assert not run.diagnostics["truth_in_set"].any()
    assert (run.diagnostics["empty_sets"][-1] > 0) == (estimator == "mle")
    assert run.cumulative_regret[-1] == run.cumulative_regret[200]


class Everything(agents.ModelEstimator):
    def init(self, context):
        return jnp.zeros(len(context.task.models))

    def update(self, context, state, trajectory, *, choice, radius, key):
        return state

    def violation(self, context, state, radius):
        return state - radius


def test_an_estimator_of_ones_own():
    problem = envs.hidden_arm(gap=0.25, horizon=1)
    run = rsjax.simulate(problem, agents.RSDisRLM(Everything(), radius=1), MEASURE, KEY, episodes=10)
    np.testing.assert_allclose(run.cumulative_regret, 0.5 * np.arange(1, 11))
    np.testing.assert_allclose(run.diagnostics["cumulative_cdf_error"], 0.25 * np.arange(1, 11))
    with pytest.raises(InputError, match="Everything has no radius named 'tight'"):
        rsjax.simulate(problem, agents.RSDisRLM(Everything()), MEASURE, KEY, episodes=10)


@pytest.mark.slow
def test_the_optimistic_value_of_costs_is_a_cost():
    costs = [from_arrays(np.ones((1, 2, 1)), [[3, cost]], horizon=1, sense="cost") for cost in (1, 5)]
    run = rsjax.simulate(Problem(costs[1], models=ModelClass.of(costs)), agents.RSDisRLM(), MEASURE, KEY, episodes=3)
    np.testing.assert_array_equal(run.diagnostics["optimistic_value"], [1, 3, 3])
    np.testing.assert_array_equal(run.cumulative_regret, [2, 2, 2])


@pytest.mark.slow
def test_tau_can_be_traced():
    problem, taus = envs.hidden_arm(gap=0.25, horizon=1), np.array([0.5, 1.0])
    runs = jax.jit(jax.vmap(lambda t: rsjax.simulate(problem, agents.RSDisRLM("lsr"), risk.CVaR(t), KEY, episodes=9)))(
        taus
    )
    np.testing.assert_allclose(runs.cumulative_regret[:, 0], [0.5, 0.25])
    assert runs.policy.blocks[0].shape[:3] == (2, 1, 2)


def test_low_rank_explores_uniformly_from_each_step_on():
    policy, allowed = TablePolicy.markov(np.zeros((3, 1)), 3), np.array([[[True, False, True]]])
    for first in range(3):
        exploring = jax.tree.map(lambda leaf, first=first: leaf[first], explorations(policy, allowed))
        found = [exploring.action_probs(step, 0, 0.0) for step in range(3)]
        np.testing.assert_array_equal(found, [[1, 0, 0]] * first + [[0.5, 0, 0.5]] * (3 - first))


@pytest.mark.slow
def test_low_rank_records_the_regret_of_what_it_played():
    run = rsjax.simulate(envs.hidden_arm(gap=0.4), agents.RSDisRLLowRank(), risk.Mean(), KEY, episodes=50)
    executed = np.diff(run.diagnostics["cumulative_executed_regret"], prepend=0)
    # A uniform step loses 0.2, and a step on the wrong arm 0.4.
    np.testing.assert_allclose(executed[[0, -1]], [0.4 + 0.6, 0.4 + 0.2], rtol=1e-4)
    assert run.diagnostics["rollouts_per_iteration"][-1] == 2


def test_regression_targets_of_a_randomised_policy_are_those_of_the_bellman_operator():
    mdp = envs.hidden_arm(gap=0.3, horizon=3).mdp
    policy = TablePolicy.from_levels(np.random.default_rng(0).dirichlet([1, 1], (3, 2, 3)), mdp.lattice)
    distributions = rsjax.bellman.reward_to_go(mdp, policy)[1]
    expected = np.einsum("sya,syax->syx", policy.blocks[0][1, :, :2], distributions).cumsum(-1)
    np.testing.assert_allclose(jax.jit(next_cdfs)(mdp, policy)[0, :, :2, 1:4], expected, atol=1e-6)


def test_losses_keep_their_accuracy_over_a_million_episodes():
    terms = np.log([[0.5, 0.5001, 0.6], [0.5, 0.4999, 0.4]]).astype(np.float32)
    coins = np.random.default_rng(0).integers(2, size=10**6)
    losses, _ = jax.lax.scan(lambda old, coin: (old.add(-jnp.asarray(terms)[coin]), None), Losses.zeros(3), coins)
    exact = -np.bincount(coins) @ terms.astype(np.float64)
    np.testing.assert_allclose(losses.excess[:2], (exact - exact.min())[:2], atol=1e-4)
    # A candidate 20,000 behind is rounded at that size in every episode. No radius is near it.
    assert losses.excess[2] == pytest.approx(exact[2] - exact.min(), rel=0.01)


@pytest.mark.parametrize("count", [1, 33, 1000])
def test_folded_reductions(count):
    values = np.random.default_rng(count).integers(-999, 999, (2, count), dtype=np.int32)
    found = jax.jit(lambda values: [fold(values) for fold in (least, greatest, summed)])(values)
    np.testing.assert_array_equal(found, [values.min(1), values.max(1), values.sum(1)])


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: agents.RSDisRLM("mel"), "Did you mean 'mle'"),
        (lambda: agents.RSDisRLLowRank("lsr"), "The choices are: mle"),
        (lambda: agents.RSDisRLV(agents.ModelMLE()), "subclass of rsjax.agents.ValueEstimator"),
        (lambda: agents.RSDisRLM(radius=-1), "radius is -1"),
        (lambda: agents.RSDisRLM(delta=0), "delta is 0"),
        (lambda: agents.RSDisRLV().resolve(Task.of(envs.hidden_arm()), MEASURE, 1), "needs a problem with values"),
    ],
)
def test_bad_settings(build, message):
    with pytest.raises(InputError, match=message):
        build()


@pytest.mark.slow
def test_a_hundred_riverswims(data):
    path, options = data / "mdps-jl" / "riverswim.csv", {"horizon": 40, "start": 0, "resolution": 5}
    problem = Problem(rsjax.load(path, model=0, **options), models=ModelClass.of(io.load_models(path, **options)))
    run = rsjax.simulate(problem, agents.RSDisRLM(), risk.CVaR(0.5), KEY, episodes=200)
    assert len(problem.models) == run.diagnostics["set_size"][0] == 100
    assert run.diagnostics["truth_in_set"][-1] == 1
    assert run.cumulative_regret[-1] == run.cumulative_regret[100] > 0
    assert (run.diagnostics["optimistic_value"] >= run.optimum - 1e-3).all()
    assert rsjax.sweep.estimate(problem, agents.RSDisRLM("lsr"), MEASURE, episodes=200, seeds=1).memory < 0.5e9

import itertools

import jax
import numpy as np
import pytest

import rsjax
from rsjax import InputError, Problem, TooLargeError, bellman, hypotheses, risk
from rsjax.hypotheses import ModelClass
from rsjax.mdp import TablePolicy, from_arrays, rollout

pytestmark = pytest.mark.usefixtures("quick_compile")


def coin(p=0.5, prize=1.0, horizon=2, **options):
    return from_arrays([[[1.0]]], [0, prize], reward_probs=[[[1 - p, p]]], horizon=horizon, **options)


def kernel(mdp):
    """[T, S, A, S, M] in float64."""
    dense = np.zeros((*mdp.shift.shape[:3], mdp.num_states, mdp.lattice.span))
    np.add.at(dense, (*np.indices(mdp.shift.shape)[:3], mdp.next_state, mdp.shift), mdp.probability)
    return dense


def mean(mdp):
    returns = rsjax.evaluate(mdp, TablePolicy.markov(np.zeros((mdp.horizon, mdp.num_states)), mdp.num_actions))
    return returns.atoms @ returns.probs


def test_product_follows_one_candidate_at_each_step():
    chances = [[0.1, 0.2], [0.3, 0.5, 0.7]]
    models = hypotheses.product_models([[coin(p) for p in step] for step in chances])
    np.testing.assert_allclose([kernel(mdp)[:, 0, 0, 0, 1] for mdp in models], list(itertools.product(*chances)))


def test_grid_varies_the_last_parameter_fastest():
    models = hypotheses.grid_models(coin, {"p": [0.25, 0.5], "prize": np.array([1.0, 3.0])})
    np.testing.assert_allclose([mean(mdp) for mdp in models], [0.5, 1.5, 1, 3])


def test_mixtures_mix_joint_outcomes():
    models = hypotheses.mixture_models([coin(0.2), coin(0.6, prize=2)], divisions=2)
    np.testing.assert_allclose(
        [kernel(mdp)[0, 0, 0, 0] for mdp in models], [[0.4, 0, 0.6], [0.6, 0.1, 0.3], [0.8, 0.2, 0]]
    )
    np.testing.assert_allclose(np.exp(models.log_probs[0, 0, 0, :, 1]), [0.6, 0.1, 0.3, 0])


def test_factored_models_follow_definition_d8():
    rng = np.random.default_rng(0)
    first, second = rng.dirichlet(np.ones(2), (2, 2)), rng.dirichlet(np.ones(3), (3, 3, 2, 2))
    models = hypotheses.factored_models([first, second], [[], [1, 0]], np.zeros((6, 2)), horizon=2)
    assert len(models) == 6
    found = kernel(models[5])[0, ..., 0].reshape(2, 3, 2, 2, 3)
    for u, v, action, next_u, next_v in np.ndindex(found.shape):
        expected = first[1, action, next_u] * second[2, v, u, action, next_v]
        assert found[u, v, action, next_u, next_v] == pytest.approx(expected)


def test_low_rank_models_leave_out_pairs_that_are_not_kernels():
    phis = np.array([[[[1.0, 0]], [[0.5, 0.5]]], [[[2, -1]], [[0, 1]]]])
    psis = np.array([[[0.5, 0.5], [0.6, 0.4]], [[0.1, 0.9], [0.9, 0.1]]])
    models = hypotheses.low_rank_models(phis, psis, np.zeros((2, 1)), horizon=2)
    expected = [phis[0] @ psis[0], phis[0] @ psis[1], phis[1] @ psis[0]]
    np.testing.assert_allclose([kernel(mdp)[0, ..., 0] for mdp in models], expected)


@pytest.mark.parametrize("horizon", [2, 12])
def test_log_likelihood_is_minus_infinity_for_what_a_model_rules_out(horizon):
    models = ModelClass.of([coin(p, horizon=horizon) for p in (0, 0.25, 1)])
    policy = TablePolicy.markov(np.zeros((horizon, 1)))
    score = jax.jit(lambda models, mdp: models.log_likelihood(rollout(mdp, policy, jax.random.key(0))))
    np.testing.assert_allclose(score(models, models[2]), [-np.inf, horizon * np.log(0.25), 0], rtol=1e-6)
    outside = Problem(coin(1, prize=2, horizon=horizon), models=models)
    np.testing.assert_array_equal(score(outside.models, outside.mdp), [-np.inf] * 3)


@pytest.mark.parametrize("options", [{}, {"discount": 0.5}])
def test_a_problem_puts_the_truth_and_its_class_on_one_lattice(options):
    problem = Problem(
        coin(0.5, -0.5, **options), models=ModelClass.of([coin(0.5, 2, **options), coin(0.2, 3, **options)])
    )
    assert problem.mdp.lattice == problem.models.lattice
    assert problem.mdp.lattice.exact
    steps = 1 + options.get("discount", 1)
    np.testing.assert_allclose([mean(mdp) for mdp in (problem.mdp, *problem.models)], steps * np.array([-0.25, 1, 0.6]))
    np.testing.assert_allclose(problem.models.distance(problem.mdp), [0.5, 0.5])
    assert problem.replace(mdp=problem.mdp.rounded()).models is problem.models


def test_rounding_is_reported_and_a_chosen_resolution_is_kept():
    models = ModelClass.of([coin(prize=np.pi), coin(prize=1.0)])
    assert not models.lattice.exact
    assert models.lattice.size <= 1001
    problem = Problem(coin(prize=np.pi, resolution=0.25), models=models)
    assert problem.models.lattice.step == 0.25
    assert problem.mdp.lattice.error[0] < 0


def test_plans_are_each_model_s_own_and_are_remembered():
    models, measure = rsjax.envs.random_models(models=3, states=2, horizon=3, rewards=2).models, risk.CVaR(0.5)
    plans = hypotheses.optimal_plans(models, measure)
    for index, mdp in enumerate(models):
        assert plans.values[index] == pytest.approx(bellman.plan(mdp, measure).value)
        np.testing.assert_allclose(plans.probs[index], rsjax.evaluate(mdp, plans.copy_policy(index)).probs, atol=1e-12)
    assert hypotheses.optimal_plans(models, risk.CVaR(0.5)) is plans
    assert (hypotheses.optimal_plans(models, risk.CVaR(0.9)).values > plans.values).all()


TWO_STATES = np.full((2, 1, 2), 0.5), np.zeros((2, 1))


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: ModelClass.of([]), "mdps is empty"),
        (lambda: ModelClass.of([coin(), 3]), r"mdps\[1\] is a int"),
        (lambda: ModelClass.of([coin(), coin(horizon=3)]), "horizon is 3"),
        (
            lambda: ModelClass.of([from_arrays(*TWO_STATES, horizon=2, start=s) for s in (0, 1)]),
            "differ in their start",
        ),
        (lambda: Problem(coin(horizon=3), models=ModelClass.of([coin()])), r"\(2, 1, 1\), and the MDP has \(3, 1, 1\)"),
        (lambda: Problem(coin(discount=0.5), models=ModelClass.of([coin()])), "discount is 1 in the model class"),
        (lambda: Problem(coin(), values=ModelClass.of([coin()])), "values is a ModelClass"),
        (lambda: ModelClass.of([coin()]).replace(mdps=None), "of a ModelClass is tied to the other fields"),
        (lambda: hypotheses.linear_mixture([coin()]).replace(shared=False), "of a LinearMixture is tied"),
        (lambda: hypotheses.product_models([[coin()]]), "give one per step"),
        (lambda: hypotheses.mixture_models([coin(), coin()], weights=[[0.5, 0.6]]), r"weights\[0\]"),
        (lambda: hypotheses.low_rank_models(np.ones((1, 2, 1, 1)), np.ones((1, 1, 2)), 0, horizon=1), "no pair"),
    ],
)
def test_bad_input(build, message):
    with pytest.raises(InputError, match=message):
        build()


@pytest.mark.parametrize(
    ("build", "size"),
    [
        (lambda: hypotheses.product_models([[coin(horizon=12)] * 10] * 12), "1,000,000,000,000 models"),
        (lambda: hypotheses.grid_models(coin, {"p": range(1000), "prize": range(1000)}), "1,000,000 models"),
        (lambda: hypotheses.grid_models(coin, {"p": range(11), "prize": range(9091)}), "100,001 models"),
        (lambda: hypotheses.mixture_models([coin()] * 5, divisions=100), "4,598,126 models"),
        (lambda: hypotheses.all_policies(rsjax.envs.riverswim()), r"about 10\^\d+ policies"),
    ],
)
def test_a_class_too_large_to_enumerate_is_refused_with_its_size(build, size):
    with pytest.raises(TooLargeError, match=size):
        build()

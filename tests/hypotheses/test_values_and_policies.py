import numpy as np
import pytest

import rsjax
from rsjax import InputError, Problem, TooLargeError, bellman, envs, hypotheses, risk
from rsjax.hypotheses import PolicyClass, ValueClass
from rsjax.mdp import TablePolicy, from_arrays

pytestmark = pytest.mark.usefixtures("quick_compile")


@pytest.fixture(scope="module")
def problem():
    return envs.random_values()


def test_all_policies_hold_an_optimal_one_that_no_markov_policy_matches():
    # After a coin toss for 0 or 2, one action pays 1 and the other 0 or 3.
    pays = np.array([[[[0.5, 0, 0.5, 0]] * 2], [[[0, 1, 0, 0], [0.4, 0, 0, 0.6]]]])
    mdp, measure = from_arrays(np.ones((2, 1, 2, 1)), range(4), reward_probs=pays, horizon=2), risk.CVaR(0.6)
    every, markov = (hypotheses.all_policies(mdp, markov=flag) for flag in (False, True))
    assert (len(every), len(markov)) == (2 * 2**3, 2 * 2)
    best = [max(measure(rsjax.evaluate(mdp, policy)) for policy in policies) for policies in (every, markov)]
    assert best[0] == pytest.approx(bellman.plan(mdp, measure).value)
    assert best[1] < best[0] - 0.01


@pytest.mark.slow
def test_optimal_policies_serve_every_model_and_measure(problem):
    measures = [risk.CVaR(0.4), risk.Entropic(1.0)]
    policies = hypotheses.optimal_policies(problem.models, [*measures, measures[0]])
    assert len(policies) <= 4
    for mdp in problem.models:
        for measure in measures:
            best = max(measure(rsjax.evaluate(mdp, policy)) for policy in policies)
            assert best == pytest.approx(bellman.plan(mdp, measure).value)


def test_a_list_keeps_its_order_and_shares_equal_tails(problem):
    tables = np.random.default_rng(0).dirichlet(np.ones(2), (2, 3, 2, 3))
    tables[1, 1:] = tables[0, 1:]
    given = [*(TablePolicy.from_levels(t, problem.mdp.lattice) for t in tables), TablePolicy.markov(np.ones((3, 2)))]
    policies = PolicyClass.of(problem, given)
    assert [len(tails) for tails in policies.rule_of] == [3, 2, 2]
    for stored, policy in zip(policies, given, strict=True):
        np.testing.assert_allclose(rsjax.evaluate(problem, stored).probs, rsjax.evaluate(problem, policy).probs)


def test_policies_keep_to_the_actions_that_exist():
    mdp = from_arrays(np.full((2, 2, 2), 0.5), np.eye(2), horizon=2, allowed=[[True, True], [True, False]])
    policy = hypotheses.softmax_policies(mdp, [[[0, np.log(3) / 2], [0, 9]]], sharpness=2.0)[0]
    np.testing.assert_allclose([policy.action_probs(1, state, 0.0) for state in (0, 1)], [[0.25, 0.75], [1, 0]])
    assert len(hypotheses.all_policies(mdp, markov=True)) == 4
    with pytest.raises(InputError, match="takes action 1 in state 1"):
        PolicyClass.of(mdp, [TablePolicy.markov(np.ones((2, 2)))])


def test_the_closure_is_complete_and_the_values_of_models_are_only_realizable(problem):
    assert problem.values.counts == (128, 16, 2)
    assert hypotheses.completeness_error(problem) < 1e-12
    values = hypotheses.model_values(problem.models, problem.policies)
    assert values.counts == (32, 8, 2)
    assert hypotheses.completeness_error(problem.replace(values=values)) > 1e-3
    for true, candidates in zip(bellman.reward_to_go(problem, problem.policies[21]), values.laws, strict=True):
        assert np.abs(candidates - true).max((1, 2, 3, 4)).min() < 1e-12


def test_completeness_error_is_a_distance_between_cdfs():
    mdp = from_arrays([[[1.0]]], [0, 1], reward_probs=[[[0.5, 0.5]]], horizon=1)
    values = ValueClass.of(mdp, [np.array([[0.2, 0.8], [0.6, 0.4]])[:, None, None]])
    error = hypotheses.completeness_error(Problem(mdp, values=values, policies=hypotheses.all_policies(mdp)))
    assert error == pytest.approx(0.1)


def test_classes_move_to_a_lattice_that_also_covers_the_truth(problem):
    """The truth has one more reward, of -0.5, with a tiny probability."""
    probs = np.array(problem.mdp.joint()[0], float)
    given = np.concatenate([probs / probs.sum(-1, keepdims=True), np.full((2, 2, 2, 1), 1e-5)], -1)
    wider = from_arrays(probs.sum(-1), [0, 1, -0.5], reward_probs=given, horizon=3)
    table = np.random.default_rng(0).integers(2, size=(3, 2, 3))
    policies = PolicyClass.of(problem, [TablePolicy.from_levels(table, problem.mdp.lattice)])
    steps = [step[None] for step in bellman.reward_to_go(problem, policies[0])]
    moved = Problem(wider, values=ValueClass.of(problem, steps), policies=policies)
    assert moved.mdp.lattice.step == 0.5
    before, after = (rsjax.evaluate(each, each.policies[0]) for each in (problem.replace(policies=policies), moved))
    assert before.atoms @ before.probs == pytest.approx(after.atoms @ after.probs, abs=1e-3)
    believed = moved.values.laws[0][0, 0, 0, table[0, 0, 0]]
    np.testing.assert_allclose(believed, after.probs, atol=1e-3)


def test_bad_value_classes(problem):
    steps = list(problem.values.laws)
    with pytest.raises(InputError, match="give one per step"):
        ValueClass.of(problem, steps[:2])
    with pytest.raises(InputError, match=r"laws\[0\] has shape"):
        ValueClass.of(problem, steps[::-1])
    with pytest.raises(InputError, match="sums to 2"):
        ValueClass.of(problem, [2 * steps[0], *steps[1:]])
    with pytest.raises(InputError, match="needs Problem"):
        hypotheses.completeness_error(problem.mdp)
    with pytest.raises(TooLargeError, match="160,000 return distributions at step 0"):
        envs.random_values(models=200, horizon=2)


@pytest.mark.slow
def test_plans_and_greedy_values_follow_a_utility_that_has_changed():
    """One action pays 1, and the other 0 or 3. The utility decides which of them the second step takes."""
    mdp = from_arrays([[[1.0], [1.0]]], [0, 1, 3], reward_probs=[[[0, 1, 0], [0.5, 0, 0.5]]], horizon=2)
    models, sign = hypotheses.ModelClass.of([mdp]), [1.0]
    measure = risk.ExpectedUtility(lambda x: sign[0] * x)
    for sign[0], value, after_the_sure_reward in [(1.0, 3, [1, 4]), (-1.0, -2, [2])]:
        assert hypotheses.optimal_plans(models, measure).values[0] == pytest.approx(value)
        first = hypotheses.optimal_values(models, measure).laws[0]
        assert np.flatnonzero(first[0, 0, 0, 0]).tolist() == after_the_sure_reward

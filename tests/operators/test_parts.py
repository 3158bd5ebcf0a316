"""The public parts on their own: their values, and the shapes that they refuse."""

import jax
import numpy as np
import pytest

import rsjax
from rsjax import InputError, agents, envs, operators
from tests.agents.replay import explore

pytestmark = pytest.mark.usefixtures("quick_compile")
PROBLEM = envs.zero_mean(horizon=3)
TASK = agents.Task.of(PROBLEM)


def test_the_most_optimistic_member_is_that_of_a_search():
    generator = np.random.default_rng(0)
    values = generator.integers(6, size=40) * 1.0  # Many tie.
    violations = generator.integers(-1, 30, (50, 40)) * 1.0  # Some sets are empty.
    found = jax.vmap(operators.most_optimistic, (None, 0))(operators.Ranking.of(values), violations)
    limits = np.maximum(violations.min(1, keepdims=True), 0)
    assert 0 < (limits > 0).sum() < 50
    np.testing.assert_array_equal(found, np.where(violations <= limits, values, -np.inf).argmax(1))


@pytest.mark.slow
def test_induction_on_the_true_model_gives_the_optima():
    model = operators.OutcomeWeights.of(PROBLEM.mdp)
    cvar, mean = (rsjax.solve(PROBLEM, spec).value for spec in ("cvar:0.3", "mean"))
    assert operators.backward_induction(TASK, model).cvar(0.3) == pytest.approx(cvar, abs=1e-5)
    assert operators.value_iteration(TASK, model).value @ TASK.start == pytest.approx(mean, abs=1e-5)


def test_each_operator_names_the_array_whose_shape_is_wrong():
    counts, many = operators.Counts.empty(TASK), explore(PROBLEM, 2)
    model, ridge = counts.model(), operators.Ridge.empty(TASK, PROBLEM.features)
    longer = rsjax.TablePolicy.markov(np.zeros((4, 3)), 2)
    cases = [
        (lambda: counts.add(TASK, many), r"observation has shape \(2, 4\); it must be \[H\+1\], H\+1 = 4"),
        (lambda: ridge.add(TASK, PROBLEM.features, many), "observation has shape"),
        (lambda: operators.Ridge.empty(TASK, np.ones((2, 3, 5))), r"features has .* \[S, A, D\], S = 3, A = 2"),
        (lambda: operators.backward_induction(TASK, model.replace(weight=model.weight[:2])), "weight has shape"),
        (lambda: operators.backward_induction(TASK, model, np.ones(3)), "bonus has shape"),
        (lambda: operators.value_iteration(TASK, model.at(0)), "weight has shape"),
        (lambda: operators.expectation(model, np.ones((3, 5)), 2), "weight has shape"),
        (lambda: operators.best_threshold(operators.backward_induction(TASK, model), np.ones(2)), "tau has shape"),
        (lambda: operators.forward_push(PROBLEM.mdp, longer), "offset has shape"),
        (lambda: operators.most_optimistic(operators.Ranking.of(np.ones(3)), np.ones(4)), "violation has shape"),
    ]
    for call, message in cases:
        with pytest.raises(InputError, match=message):
            call()


def test_a_bernstein_bonus_is_refused_with_a_model_that_it_does_not_suit():
    counts, features = operators.Counts.empty(TASK), PROBLEM.features
    bonus = operators.bernstein_bonus(counts, 1.0, 1.0)
    for model in (counts.model().replace(radius=0.5), operators.Ridge.empty(TASK, features).model(features)):
        for induction in (operators.backward_induction, operators.value_iteration):
            with pytest.raises(InputError, match="a Bernstein bonus needs"):
                induction(TASK, model, bonus)


def test_a_candidate_whose_violation_is_nan_is_outside_the_set():
    ranking = operators.Ranking.of(np.array([1.0, 2.0, 3.0]))
    assert operators.most_optimistic(ranking, np.array([5, -1, np.nan])) == 1

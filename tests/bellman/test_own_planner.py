"""A user's own risk measure, with a planner that they add to the table."""

import jax.numpy as jnp
import numpy as np
import pytest

import rsjax
from rsjax import InputError, agents, bellman, envs, hypotheses, risk
from rsjax.mdp import stack
from tests.bellman.brute_force import all_laws, tiny_mdps

pytestmark = pytest.mark.usefixtures("quick_compile")


class MeanShortfall(risk.RiskMeasure):
    target: float

    def utility(self, returns):
        return returns - 4 * jnp.maximum(self.target - returns, 0)

    def value(self, atoms, probs):
        return probs @ self.utility(atoms)


class Stricter(MeanShortfall):
    pass


class OnHost(bellman.Planner):
    method = "my recursion"

    def plan(self, mdp, measure):
        found = bellman.maximise_utility(mdp, measure.utility(mdp.lattice.atoms), measure)
        return found.replace(upper=found.value)


class Traceable(OnHost):
    traceable = True


def optimum(mdp, target):
    returns, probs = all_laws(mdp)
    return (probs * (returns - 4 * np.maximum(target - returns, 0))).sum(-1).max()


@pytest.mark.parametrize(
    "planner", [pytest.param(OnHost(), marks=pytest.mark.slow), Traceable()], ids=["host", "traceable"]
)
def test_the_planner_of_the_nearest_listed_class_finds_the_optimum(planner, monkeypatch):
    monkeypatch.setitem(bellman.PLANNERS, MeanShortfall, planner)
    mdps = tiny_mdps("exact")[:3]
    expected = [optimum(mdp, 2.0) for mdp in mdps]
    solutions = [rsjax.solve(mdp, Stricter(2.0)) for mdp in mdps]
    assert [(found.exact, found.method) for found in solutions] == [(True, "my recursion")] * 3
    np.testing.assert_allclose([found.value for found in solutions], expected, atol=1e-12)
    np.testing.assert_allclose(bellman.plan_stack(stack(mdps), Stricter(2.0)).value, expected, atol=1e-12)


@pytest.mark.parametrize(
    ("planner", "agent"), [(OnHost(), agents.RSDisRLM()), (Traceable(), agents.PosteriorSampling())]
)
@pytest.mark.slow
def test_agents_learn_with_it(planner, agent, monkeypatch):
    monkeypatch.setitem(bellman.PLANNERS, MeanShortfall, planner)
    results = rsjax.run(envs.hidden_arm(gap=0.4), agent, MeanShortfall(1.0), episodes=400, seeds=4, record=200)
    assert results.optimum_upper.item() == pytest.approx(1.8 - 4 * 0.01)  # Two wins at 0.9; both are lost at 0.01.
    first, both = results.cumulative_regret.mean("seed").values.ravel()
    assert both - first < first / 3


@pytest.mark.slow
def test_plans_that_were_remembered_are_not_taken_for_a_new_planners(monkeypatch):
    class Worst(bellman.Planner):
        def plan(self, mdp, measure):
            return bellman.maximise_utility(mdp, -mdp.lattice.atoms, measure)

    models = envs.hidden_arm(gap=0.4).models
    np.testing.assert_allclose(hypotheses.optimal_plans(models, "mean").values, 1.8)
    monkeypatch.setitem(bellman.PLANNERS, risk.Mean, Worst())
    np.testing.assert_allclose(hypotheses.optimal_plans(models, "mean").values, 1.0)


def test_mistakes_are_named(monkeypatch):
    mdp = envs.hidden_arm().mdp
    with pytest.raises(InputError, match=r"utility has shape \(2,\); it must be \[N\], N = 3"):
        bellman.maximise_utility(mdp, np.zeros(2), "mean")
    monkeypatch.setitem(bellman.PLANNERS, MeanShortfall, OnHost)
    with pytest.raises(InputError, match="give an instance of a subclass of Planner"):
        rsjax.solve(mdp, MeanShortfall(1.0))


def test_solve_sees_a_change_that_is_too_small_for_float32():
    k = [1.0]
    mdp, measure = envs.hidden_arm().mdp, risk.ExpectedUtility(lambda x: k[0] * x)
    before = rsjax.solve(mdp, measure).value
    k[0] += 1e-9
    assert rsjax.solve(mdp, measure).value == pytest.approx(k[0] * before, rel=1e-12)


@pytest.mark.slow
def test_a_stack_is_planned_with_what_the_planner_captures_now(monkeypatch):
    sign = [1]

    class Signed(Traceable):
        def plan(self, mdp, measure):
            return bellman.maximise_utility(mdp, sign[0] * mdp.lattice.atoms, measure)

    monkeypatch.setitem(bellman.PLANNERS, risk.Mean, Signed())
    models = envs.hidden_arm(gap=0.4).models.mdps
    np.testing.assert_allclose(bellman.plan_stack(models, "mean").value, 1.8)
    sign[0] = -1
    np.testing.assert_allclose(bellman.plan_stack(models, "mean").value, 1.0)

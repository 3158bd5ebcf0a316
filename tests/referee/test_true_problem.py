"""Sweeps with default settings score the problem that they were given. The right values are worked out by hand."""

import jax
import numpy as np
import pytest

import rsjax
from rsjax import agents, risk
from rsjax.core import InputError, TooLargeError
from rsjax.sweep.arguments import SweepRequest
from rsjax.sweep.cells import prepare_sweep
from tests.bellman import models
from tests.referee.problems import one_state, plant, stationary, with_classes

pytestmark = pytest.mark.usefixtures("quick_compile")


class Always(agents.Agent):
    action: float = 0.0

    def init(self, context, key):
        return None

    def plan(self, context, state, key):
        table = jax.numpy.full((context.task.horizon, context.task.num_states), self.action)
        return agents.Decision(rsjax.TablePolicy.markov(table, context.task.num_actions))

    def update(self, context, state, decision, trajectory, key):
        return None


def one_episode(problem, agent, measure="mean", **options):
    return rsjax.run(problem, agent, measure, episodes=1, seeds=1, **options).squeeze(["problem", "risk", "seed"])


@pytest.mark.parametrize(
    ("problem", "regret", "optimum"),
    [
        (one_state([(1, 240.37)], [(0.001, 10_000.55), (0.999, 0)], horizon=52), 52 * (240.37 - 10.00055), 520.0286),
        (one_state([(1, 2)], [(0.01, 50), (0.99, 0)], horizon=200, discount=0.99), 129.90305, 43.30102),
    ],
)
@pytest.mark.slow
def test_a_small_cost_beside_a_rare_large_one(problem, regret, optimum):
    results = one_episode(problem, rsjax.Grid(Always(), action=[0, 1]))
    np.testing.assert_allclose(results.cumulative_regret[:, 0], [regret, 0], rtol=1e-5)
    np.testing.assert_allclose([results.optimum_lower, results.optimum_upper], optimum, rtol=1e-6)
    assert not results.regret_error.any()
    assert (results.rounding_error, np.isnan(results.rounding_step)) == (0, True)


def test_a_costly_action_is_kept():
    results = one_episode(one_state([(1, np.pi / 3)], [(1, np.e / 2)], [(1, 100)], horizon=5), agents.Uniform())
    assert results.cumulative_regret.item() == pytest.approx(5 * ((np.pi / 3 + np.e / 2 + 100) / 3 - np.pi / 3))


def test_the_moves_off_the_cliff_are_kept():
    pytest.importorskip("gymnasium")
    results = one_episode(rsjax.load("gym:CliffWalking-v1", horizon=20, discount=0.95), agents.Uniform())
    assert results.cumulative_regret.item() == pytest.approx(178.53, abs=0.005)


@pytest.mark.slow
def test_the_optimum_of_the_plant():
    results = one_episode(plant(), agents.Uniform())
    assert results.optimum_lower.item() == results.optimum_upper.item() == pytest.approx(3489, abs=0.5)


@pytest.mark.slow
def test_the_optimum_of_the_put():
    results = one_episode(models.put(), Always(0), "cvar:0.7")
    assert results.optimum_lower - 5e-5 <= 6.5014 <= results.optimum_upper + 5e-5
    assert abs(results.cumulative_regret - 6.5014) <= results.regret_error + 5e-5 <= 0.002  # It never exercises.


@pytest.mark.usefixtures("full_compile")
@pytest.mark.slow
def test_the_optimum_of_the_discounted_inventory(data):
    problem = rsjax.load(data / "dra-q-la/inventory1.csv", horizon=100, start=1, discount=0.9)
    results = one_episode(problem, agents.UCBVI(), "cvar:0.1")
    assert 194.7 <= results.optimum_lower <= results.optimum_upper <= 196.4


@pytest.mark.slow
def test_a_huge_cost_makes_no_array_larger():
    """The small cost is played on its lattice, and the others as true rewards, which take a few more small arrays."""
    small, huge, larger = (one_state([(1, 1)], [(1, cost)], horizon=5) for cost in (100, 10**6, 10**9))
    estimates = [rsjax.sweep.estimate(m, agents.UCBVI(), "mean", episodes=100, seeds=1) for m in (small, huge, larger)]
    assert estimates[2].memory <= estimates[1].memory <= 1.1 * estimates[0].memory
    jobs = [prepare_sweep(SweepRequest(mdp, agents.UCBVI(), "mean", 100, 1)).jobs[0] for mdp in (small, huge)]
    assert jobs[1].resources.shared <= jobs[0].resources.shared  # The arrays of the problem and its referee.
    regret = rsjax.run(huge, agents.UCBVI(bonus=1e-9), "mean", episodes=9, seeds=1).cumulative_regret.squeeze()
    np.testing.assert_allclose(regret[[0, -1]], [0, 5 * (10**6 - 1)])  # It tries each action once at each step.


@pytest.mark.parametrize("measure", ["mean", "cvar:0.3"])
@pytest.mark.slow
def test_a_large_constant_in_every_reward_costs_no_precision(measure):
    plain = one_state([(0.5, 0.13), (0.5, 1.71)], [(1, 0.5 / np.pi)], horizon=20, discount=0.97)
    problems = {"plain": plain, "moved": plain.replace(reward=plain.reward - 1e7)}
    results = rsjax.run(problems, Always(0), measure, episodes=1, seeds=1).squeeze()
    assert abs(results.cumulative_regret.diff("problem")) <= results.regret_error.sum() + 1e-4
    assert (results.regret_error <= 0.02 * results.cumulative_regret).all()


@pytest.mark.parametrize("measure", ["cvar:0.1", "var:0.1"])
@pytest.mark.slow
def test_a_huge_prize_does_not_hide_a_regret_in_the_tail(measure):
    mdp = one_state([(0.5, 1.1), (0.5, 1e7)], [(0.5, np.pi), (0.5, 1e7)], horizon=1, sense="reward")
    results = one_episode(mdp, Always(0), measure)
    assert (results.cumulative_regret.item(), results.regret_error.item()) == (pytest.approx(np.pi - 1.1), 0)


@pytest.mark.slow
def test_var_in_a_near_tie_that_float32_cannot_settle():
    mdp = one_state([(0.1000003, 0), (0.8999997, np.pi)], [(1, 1)], horizon=1, sense="reward")
    assert one_episode(mdp, Always(0), "var:0.1").cumulative_regret.item() == 1


def gamble():
    """The best mean takes a gamble that is hundreds of times the other rewards."""
    wild = [(0.5, 200 * np.pi), (0.5, 3 - 200 * np.pi)]
    return one_state([(1, 1)], [(1, 0)], wild, [(0.5, 0), (0.5, np.e)], horizon=30, discount=0.97, sense="reward")


class EarnsThree(rsjax.mdp.Policy):
    def action_probs(self, step, observation, so_far):
        return jax.nn.one_hot(1 * (so_far >= 3), 4)


class Modest(Always):
    def plan(self, context, state, key):
        return agents.Decision(EarnsThree())


@pytest.mark.slow
def test_a_policy_on_a_far_smaller_scale_than_the_best_is_played_scored_and_kept_as_it_is(tmp_path):
    results, earned = one_episode(gamble(), Modest(), out=tmp_path, keep_policies=True), (0.97 ** np.arange(4)).sum()
    assert (results.optimum_lower - results.cumulative_regret).item() == pytest.approx(earned, abs=1e-4)
    assert rsjax.bellman.score(gamble(), rsjax.sweep.open_policy(tmp_path), "mean").value == pytest.approx(earned)


@pytest.mark.usefixtures("full_compile")
@pytest.mark.slow
def test_the_optimum_is_narrow_though_the_best_mean_has_a_far_wider_spread():
    results, sure = one_episode(gamble(), Always(0), "cvar:0.1"), (0.97 ** np.arange(30)).sum()
    assert sure - 1e-6 <= results.optimum_upper <= results.optimum_lower + 0.01 * sure


def test_an_explicit_resolution_asks_for_the_rounded_problem():
    problem = one_state([(1, 240.37)], [(0.001, 10_000.55), (0.999, 0)], horizon=52, resolution=500)
    results = one_episode(problem, rsjax.Grid(Always(), action=[0, 1]))
    np.testing.assert_allclose(results.cumulative_regret[:, 0], [0, 520], rtol=1e-5)
    assert (results.rounding_step, results.rounding_error) == (500, pytest.approx(52 * 240.37))


@pytest.mark.slow
def test_a_bracket_that_the_memory_cannot_narrow_is_refused():
    with pytest.raises(TooLargeError, match=r"ran out of memory. Give more memory, or set resolution"):
        one_episode(stationary(0, horizon=200, discount=0.999), agents.Uniform(), "var:0.2", memory="3MB")


def test_a_measure_with_no_proved_bracket_is_refused_where_the_returns_are_many():
    variance = risk.Functional(lambda atoms, probs: -probs @ (atoms - probs @ atoms) ** 2)
    with pytest.raises(InputError, match=r"not known to be monotone.*Set resolution"):
        one_episode(stationary(0, horizon=12), agents.Uniform(), variance)


def test_a_rollout_pays_the_true_rewards():
    mdp = one_state([(1, 240.37)], [(0.001, 1e7), (0.999, 0)], horizon=52, discount=0.99)
    played = rsjax.mdp.rollout(mdp, rsjax.TablePolicy.markov(np.zeros((52, 1))), jax.random.key(0))
    np.testing.assert_allclose(played.reward, -240.37 * 0.99 ** np.arange(52), rtol=1e-6)
    np.testing.assert_allclose(played.paid, -240.37, rtol=1e-6)


@pytest.mark.slow
def test_simulate_is_the_same_as_run_and_can_be_traced():
    mdp, agent, key = stationary(1), agents.LinearCVaR(pooled=True), jax.random.key(0)
    results = rsjax.run(mdp, agent, "cvar:0.3", episodes=30, seeds=1).squeeze()
    run = jax.jit(lambda key: rsjax.simulate(mdp, agent, risk.CVaR(0.3), key, episodes=30))(key)
    np.testing.assert_allclose(run.cumulative_regret, results.cumulative_regret, rtol=1e-4)
    np.testing.assert_allclose(run.regret_error, results.regret_error, rtol=1e-2, atol=1e-4)

    def first(mdp, tau):
        run = rsjax.simulate(mdp, Always(0), risk.CVaR(tau), key, episodes=1)
        return run.cumulative_regret[0], run.regret_error[0]

    known, known_error = first(mdp, 0.3)
    for regret, error in jax.jit(lambda tau: first(mdp, tau))(0.3), jax.jit(first)(mdp, 0.3):
        assert abs(regret - known) <= error + known_error + 1e-5 <= 0.05 * known


@pytest.mark.slow
def test_the_figure_of_the_bound_knows_its_problem_again():
    problem, agent = with_classes(0), agents.RSDisRLM()
    results = rsjax.run(problem, agent, "cvar:0.3", episodes=10, seeds=1)
    assert rsjax.plot.bound(results, problem=problem, agents=agent).size
    with pytest.raises(InputError, match="is not the problem that the sweep ran"):
        rsjax.plot.bound(results, problem=problem.replace(mdp=stationary(0, 1, horizon=2)), agents=agent)

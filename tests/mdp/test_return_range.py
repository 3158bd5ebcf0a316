"""What a learner is told of the return."""

import itertools

import jax
import numpy as np
import pytest

import rsjax
from rsjax import InputError, Problem, agents, envs, operators, risk
from rsjax.agents import Task
from rsjax.mdp import from_outcomes
from rsjax.mdp.reach import reachable_returns
from tests.operators.problems import random_problem


def corridor(horizon=9, paid=(1, 3), **options):
    """Each of two exits pays once. The second is reached only half of the time, and otherwise nothing is paid."""
    rows = [(0, 0, 2, 1.0, paid[0]), (0, 1, 1, 1.0, 0), (1, 0, 2, 0.5, paid[1]), (1, 0, 2, 0.5, 0), (1, 1, 0, 1.0, 0)]
    return from_outcomes(*zip(*rows, strict=True), horizon=horizon, states=range(3), start=0, **options)


def returns_from(mdp, state, step=0):
    if step == mdp.horizon:
        return {0.0}
    tables = (table[step % len(table), state].ravel() for table in (mdp.probability, mdp.next_state, mdp.reward))
    outcomes = {(to, reward) for chance, to, reward in zip(*tables, strict=True) if chance > 0}
    return {mdp.discount**step * reward + rest for to, reward in outcomes for rest in returns_from(mdp, to, step + 1)}


@pytest.mark.parametrize(("seed", "stationary"), list(itertools.product(range(3), [True, False])))
def test_the_reachable_range_is_that_of_all_paths(seed, stationary):
    mdp = random_problem(seed, states=6, actions=2, outcomes=2, horizon=4, rewards=9, stationary=stationary).mdp
    returns = returns_from(mdp, 0) | returns_from(mdp, 1)
    assert reachable_returns(mdp) == (min(returns), max(returns))
    assert Task.of(Problem(mdp, return_range="reachable")).return_range == (min(returns), max(returns))


def test_a_learner_knows_the_stated_range_in_reward_units_and_no_more_than_the_lattice_allows():
    assert Task.of(Problem(corridor())).return_range == (0, 27)
    assert Task.of(Problem(corridor(), return_range=(-np.inf, 4.5))).return_range == (0, 4)
    assert Task.of(Problem(corridor(sense="cost"), return_range=(0, 5))).return_range == (-5, 0)


@pytest.mark.parametrize("return_range", ["reachable", (0, 0.9 * 3.3)])
def test_a_range_still_holds_every_return_after_discounting_and_rounding(return_range):
    problem = Problem(corridor(paid=(1.1, 3.3), discount=0.9, resolution=0.25), return_range=return_range).rounded()
    low, high = Task.of(problem).return_range
    returns = returns_from(problem.mdp, 0)
    assert low <= min(returns) < max(returns) <= high < problem.mdp.lattice.highest / 4


@pytest.mark.parametrize("tau", [0.2, 0.8, 1.0])
@pytest.mark.parametrize("proper", [False, True])
@pytest.mark.slow
def test_induction_on_the_true_model_within_the_range_finds_the_optimum(backend, tau, proper):
    mdp = random_problem(5, states=7, actions=3, outcomes=2, horizon=10, rewards=6).mdp
    task, measure = Task.of(Problem(mdp, return_range="reachable")), risk.CVaR(tau)
    assert np.ptp(task.return_levels) < mdp.lattice.size - 1
    with jax.enable_x64(True):
        model = operators.OutcomeWeights(
            mdp.probability, mdp.next_state * mdp.lattice.span + mdp.shift, mdp.lattice.span
        )
        found = operators.backward_induction(task, model, proper=proper)
        optimum, policy = rsjax.bellman.plan(mdp, measure).value, found.greedy(operators.best_threshold(found, tau))
        assert found.cvar(tau) == pytest.approx(optimum, abs=1e-9)
        assert measure(rsjax.evaluate(mdp, policy)) == pytest.approx(optimum, abs=1e-9)


@pytest.mark.usefixtures("quick_compile")
@pytest.mark.parametrize(
    "agent", [agents.UCBVI(bonus="theory", pooled=True), agents.CVaRUCBVI(bonus="theory", pooled=True)]
)
@pytest.mark.slow
def test_knowing_the_range_cuts_the_regret_of_the_theoretical_bonus(agent):
    problems = {"unknown": corridor(), "known": Problem(corridor(), return_range="reachable")}
    results = rsjax.run(problems, agent, "mean", episodes=5000, seeds=2, record=5000)
    unknown, known = results.cumulative_regret.mean("seed").values.ravel()
    assert 0 < known < unknown / 2


@pytest.mark.parametrize(
    ("mdp", "return_range", "message"),
    [
        (corridor(), (0, 2.9), "the total reward can be anywhere from 0 to 3"),
        (corridor(), (0.5, 3), "the total reward can be anywhere from 0 to 3"),
        (corridor(sense="cost"), (-3, 0), "the total cost can be anywhere from 0 to 3"),
        (corridor(), (3, 0), "low at most high"),
        (corridor(), (0, np.nan), "low at most high"),
        (corridor(), 3, r"\(low, high\)"),
        (corridor(), ("0", "3"), r"\(low, high\)"),
        (corridor(), "reach", 'give "reachable"'),
        (envs.trading(), "reachable", "needs a table"),
    ],
)
def test_a_bad_range_is_refused(mdp, return_range, message):
    with pytest.raises(InputError, match=message):
        Problem(mdp, return_range=return_range)

"""Problems with no horizon, against closed forms and against very long horizons."""

import json
import math

import numpy as np
import pytest
from click.testing import CliRunner
from scipy.optimize import minimize_scalar

import rsjax
from rsjax import InputError, RsjaxWarning, agents, bellman, io, plot
from rsjax.cli import main
from rsjax.mdp import BudgetPolicy, from_outcomes
from tests.bellman.models import errand, from_rows

pytestmark = pytest.mark.usefixtures("quick_compile")


def random_infinite_horizon(seed, discount, whole=False):
    """With no discount, state 3 is terminal and every action may lead there."""
    random, (state, action, outcome) = np.random.default_rng(seed), np.indices((3, 2, 3)).reshape(3, -1)
    to = np.where((outcome == 2) & (discount == 1), 3, random.integers(3, size=len(state)))
    reward = np.where(action == 0, random.uniform(-0.1, 0.35, len(state)), random.uniform(-0.75, 1, len(state)))
    chance, reward = random.dirichlet([4, 4, 4], 6).ravel(), (5 * reward).round() / 5 if whole else reward
    return from_outcomes(state, action, to, chance, reward, horizon=math.inf, discount=discount)


@pytest.mark.parametrize("spec", ["mean", "cvar:0.2", "mean-cvar:0.2,0.5", "entropic:0.3", "entropic:-0.2", "evar:0.3"])
@pytest.mark.parametrize("discount", [0.7, 1])
@pytest.mark.slow
def test_the_bracket_meets_that_of_a_very_long_horizon(spec, discount):
    for seed in range(2):
        mdp = random_infinite_horizon(seed, discount, whole=discount == 1)
        solution, long = rsjax.solve(mdp, spec), rsjax.solve(mdp.replace(horizon=100), spec)
        assert solution.lower - 1e-6 <= long.upper
        assert long.lower <= solution.upper + 1e-6 <= solution.lower + 0.01
        own = bellman.score(mdp, solution.policy, spec)
        assert own.value == pytest.approx(solution.value, abs=2e-3)


def test_trying_until_the_goal_is_reached():
    """The number of tries is geometric, which gives every measure in closed form."""

    def entropic(a):
        return math.log(0.1 / (math.exp(-10 * a) - 0.9)) / a

    evar = minimize_scalar(lambda a: entropic(a) + math.log(10) / a, bounds=(1e-4, 0.0105), options={"xatol": 1e-12})
    wanted = {"mean": 100, "cvar:0.1": 318.47709, "entropic:0.005": entropic(0.005), "entropic:-0.1": entropic(-0.1)}
    for spec, value in (wanted | {"evar:0.1": evar.fun}).items():
        solution = rsjax.solve(errand(), spec)
        assert solution.value == pytest.approx(value, abs=1e-5)
        assert solution.exact or spec == "evar:0.1"
        assert io.policy_table(errand(), solution.policy).to_dict("records") == [{"state": "home", "action": "try"}]
    with pytest.raises(InputError, match=r"entropic:0\.02 is infinite"):
        rsjax.solve(errand(), "entropic:0.02")


@pytest.mark.slow
def test_circling_for_free_does_not_count_as_ending():
    for spec, value in {"mean": 100, "cvar:0.1": 318.47709}.items():
        solution = rsjax.solve(errand(idle=0), spec)
        assert (solution.value, solution.exact) == (pytest.approx(value), True)
    lake = rsjax.load("gym:FrozenLake-v1", horizon=math.inf)
    for spec, value in {"cvar:0.5": 11 / 17, "entropic:1": -math.log(3 / 17 + 14 / 17 / math.e)}.items():
        solution = rsjax.solve(lake, spec)
        assert (solution.value, solution.mean, solution.exact) == (pytest.approx(value), pytest.approx(14 / 17), True)


@pytest.mark.slow
def test_a_cycle_that_sums_to_zero_does_not_count_as_ending():
    rows = [(0, 0, 1, 1, 1), (1, 0, 0, 1, -1), (0, 1, 2, 0.5, -1), (0, 1, 2, 0.5, -5), (0, 2, 2, 1, -3.5)]
    for spec in ("cvar:0.2", "entropic:1", "evar:0.2"):
        solution = rsjax.solve(from_rows(rows, horizon=math.inf), spec)
        assert (solution.value, solution.upper) == (pytest.approx(-3.5), pytest.approx(-3.5, abs=0.01))
    with pytest.warns(RsjaxWarning, match="a loop that costs very little"):
        assert rsjax.solve(from_rows([(0, 0, 0, 1, -1e-7), *rows[2:]], horizon=math.inf), "entropic:1").value == -3.5


@pytest.mark.parametrize(("spec", "loss"), [("entropic:1", 100), ("evar:0.1", 100), ("cvar:0.01", 1e15)])
@pytest.mark.parametrize("discount", [1, 0.9])
@pytest.mark.slow
def test_a_path_of_tiny_probability_still_counts(spec, loss, discount):
    rows = [(state, 0, to, p, 0) for state in range(3) for to, p in [(state + 1, 1e-5), (4, 1 - 1e-5)]]
    mdp = from_rows([*rows, (3, 0, 4, 1, -loss)], horizon=math.inf, discount=discount)
    wanted = rsjax.solve(mdp.replace(horizon=4), spec).value
    assert rsjax.solve(mdp, spec).value == pytest.approx(wanted, rel=1e-4)
    assert wanted < -5


@pytest.mark.slow
def test_huge_penalties_with_no_horizon():
    avoidable = [(0, 0, 0, 0.5, -1), (0, 0, 1, 0.5, -1.5), (0, 1, 1, 1, -3.3), (0, 2, 2, 1, 0), (2, 0, 1, 1, -1e300)]
    for spec in ("cvar:0.3", "evar:0.3"):
        assert rsjax.solve(from_rows(avoidable, horizon=math.inf), spec).value == pytest.approx(-3.3)
    rare = from_rows([(0, 0, 0, 1 - 1e-9, 1), (0, 0, 0, 1e-9, -1e300)], horizon=math.inf, discount=0.5)
    assert rsjax.solve(rare, "cvar:0.1").value == pytest.approx(-2e292)


def test_a_horizon_that_makes_idling_best_is_reported():
    with pytest.warns(RsjaxWarning, match="prefers never to arrive"):
        solution = rsjax.solve(errand(200), "cvar:0.1")
    assert (solution.value, solution.unfinished) == pytest.approx((200, 1))
    assert rsjax.solve(errand(200, idle=20), "mean").unfinished == pytest.approx(0.9**200)
    assert rsjax.solve(errand(), "mean").unfinished is None


@pytest.mark.slow
def test_a_published_machine_with_no_horizon(data):
    mdp = rsjax.load(data / "dra-q-la/machine.csv", start=1, discount=0.8, horizon=math.inf)
    solution = rsjax.solve(mdp, "cvar:0.1")
    assert (solution.lower, solution.value, solution.upper) == pytest.approx([-4.592] * 3, abs=0.015)


@pytest.mark.slow
def test_the_policy_needs_no_step_count(tmp_path):
    solution = rsjax.solve(mdp := random_infinite_horizon(1, 0.7), "cvar:0.2")
    assert isinstance(solution.policy, BudgetPolicy)
    io.save_policy(tmp_path / "policy.npz", solution.policy, mdp)
    actor, table, random = (
        io.Actor(tmp_path / "policy.npz"),
        io.policy_table(mdp, solution.policy),
        np.random.default_rng(0),
    )
    assert "step" not in table
    for _ in range(10):
        state, budget = 0, table.first_budget[0]
        actor.reset()
        for _ in range(20):
            action = table[(table.state == state) & (table.budget_from <= budget) & (budget < table.budget_to)].action
            assert actor.act(state) == action.item()
            at = (0, state, action.item(), random.choice(3, p=mdp.probability[0, state, action.item()]))
            actor.observe(mdp.reward[at])
            state, budget = mdp.next_state[at], (budget - mdp.reward[at]) / 0.7
    assert not actor.done
    assert "budget" in plot.policy(mdp, solution.policy).get_xlabel()


def test_rules_of_your_own_are_scored_with_no_horizon():
    coin = io.markov_policy(errand(), {"home": {"try": 0.5, "idle": 0.5}})
    assert bellman.score(errand(), coin, "mean").value == pytest.approx(110)
    assert rsjax.evaluate(errand(), coin).probs[0] == pytest.approx(0.05)
    with pytest.raises(InputError, match="never ends from the state 'home'"):
        bellman.score(errand(), io.markov_policy(errand(), {"home": "idle"}), "mean")


def test_an_action_that_may_never_end_is_avoided_and_a_cycle_that_loses_is_allowed():
    rows = [
        (0, 0, 2, 0.99, 9),
        (0, 0, 1, 0.01, 9),
        (1, 0, 1, 1, -1),
        (0, 1, 2, 1, 2),
        (0, 2, 3, 1, 1),
        (3, 0, 0, 1, -3),
    ]
    assert rsjax.solve(from_rows(rows, horizon=math.inf), "cvar:0.5").value == 2


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        (
            [(0, 0, 1, 0.5, -1), (0, 0, 2, 0.5, -1), (1, 0, 1, 1, -1)],
            "no terminal state can be reached from the state 1",
        ),
        ([(0, 0, 1, 1, 3), (1, 0, 0, 1, -1), (0, 1, 2, 1, 0)], "a cycle through the states 0, 1 pays"),
        ([(0, 0, 2, 1, 3), (0, 1, 1, 1, 0), (1, 0, 1, 1, 1)], "a cycle through the state 1 pays"),
    ],
)
def test_a_total_that_is_not_finite_is_refused(rows, message):
    with pytest.raises(InputError, match=message):
        rsjax.solve(from_rows(rows, horizon=math.inf), "mean")


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda mdp: rsjax.solve(mdp, "var:0.1"), "cannot be optimised"),
        (lambda mdp: rsjax.solve(mdp, "mean", resolution=1), "never rounded"),
        (lambda mdp: mdp.replace(terminal_reward=[1, 2]), "paid at the horizon"),
        (lambda mdp: bellman.plan(mdp, "mean"), "needs a finite horizon"),
        (lambda mdp: rsjax.run(mdp, agents.Uniform(), "mean", episodes=1, seeds=1), "needs a finite horizon"),
    ],
)
def test_what_needs_a_horizon_says_so(call, message):
    with pytest.raises(InputError, match=message):
        call(errand())


@pytest.mark.slow
def test_the_command_line_takes_no_horizon(tmp_path):
    table = tmp_path / "errand.csv"
    table.write_text("state,action,next_state,probability,cost\nhome,try,goal,0.1,10\nhome,try,home,0.9,10\n")
    options = ["--horizon", "inf", "--start", "home", "--risk", "cvar:0.1", "--tolerance", "1%", "--json"]
    done = CliRunner().invoke(main, ["solve", str(table), *options, "--out", str(tmp_path / "out")])
    (answer,) = json.loads(done.stdout)
    assert (answer["value"], answer["horizon"], answer["exact"]) == (pytest.approx(318.47709), None, True)
    assert (tmp_path / "out" / "cvar_0.1.policy.png").exists()


@pytest.mark.parametrize("spec", ["entropic:0.3", "mean"])
def test_a_discounted_infinite_horizon_is_the_limit_of_a_long_one(spec):
    mdp = random_infinite_horizon(0, 0.5, whole=False)
    assert rsjax.solve(mdp, spec).value == pytest.approx(rsjax.solve(mdp.replace(horizon=40), spec).value, abs=1e-6)

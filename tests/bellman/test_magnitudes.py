"""Rewards of very different sizes, rare events and near ties: no wrong number, and none called exact."""

import warnings

import jax
import numpy as np
import pytest

import rsjax
from rsjax import RsjaxWarning, TablePolicy, agents, bellman, risk
from rsjax.mdp import from_outcomes
from tests.bellman.brute_force import all_laws, played_law, random_mdp
from tests.bellman.models import from_rows
from tests.risk.definitions import MEASURES

pytestmark = pytest.mark.usefixtures("quick_compile")


def forbidding(penalty, unit=1.0):
    return from_rows([(0, 0, 0, 1, unit), (0, 1, 0, 1, 3 * unit), (0, 2, 0, 1, -penalty)], horizon=5)


def one_action(loss, chance, gain=1, horizon=20):
    return from_rows([(0, 0, 0, chance, loss), (0, 0, 0, 1 - chance, gain)], horizon=horizon)


def with_dominated_action(mdp, penalty):
    step, state, action, outcome = np.nonzero(mdp.probability)
    at, (when, where) = (step, state, action, outcome), np.indices((mdp.horizon, mdp.num_states)).reshape(2, -1)
    old = (state, action, mdp.next_state[at], mdp.probability[at], mdp.reward[at])
    new = (where, 0 * where + mdp.num_actions, where, 0 * where + 1, 0 * where - penalty)
    options = {"step": np.append(step, when), "horizon": mdp.horizon, "start": mdp.start}
    return from_outcomes(*map(np.append, old, new), **options)


@pytest.mark.parametrize(("penalty", "unit"), [(1e4, 1), (1e12, 1), (1e20, 1), (1e300, 1), (1, 1e-12)])
@pytest.mark.slow
def test_a_huge_penalty_does_not_swallow_the_rewards(penalty, unit):
    mdp = forbidding(penalty, unit)
    solution = rsjax.solve(mdp, "cvar:0.1")
    assert solution.exact
    figures = [solution.value, bellman.score(mdp, solution.policy, "cvar:0.1").lower]
    if unit == 1:
        figures += [bellman.plan(mdp, "cvar:0.1").value, bellman.optimal_cvar(mdp, 0.1)]
        figures += [bellman.frontier(mdp, 0.1).cvar[0], risk.Mean()(rsjax.evaluate(mdp, solution.policy))]
    assert figures == pytest.approx([15 * unit] * len(figures), rel=1e-9, abs=0)
    assert bellman.score(mdp, TablePolicy.markov([[2]] * 5), "cvar:0.1").value == pytest.approx(-5 * penalty)


def test_an_inventory_whose_overfull_orders_carry_a_penalty():
    rows = [(stock, order, stock, 1, -1e6) for stock in range(4) for order in range(4 - stock, 3)]
    for stock, order, demand in np.ndindex(4, 3, 3):
        if (held := stock + order) <= 3:
            sold = min(held, demand)
            rows.append((stock, order, held - sold, (0.2, 0.5, 0.3)[demand], 6 * sold - 2 * order - held))
    solution = rsjax.solve(from_rows(rows, horizon=12), "cvar:0.1")
    assert (solution.value, solution.exact) == (pytest.approx(15.5948086, abs=1e-7), True)


@pytest.mark.slow
def test_a_penalty_that_comes_a_step_later_is_dropped_too():
    """The trap pays best at the last step, where its penalty no longer follows."""
    rows = [(0, 0, 0, 0.5, 1), (0, 0, 0, 0.5, 2), (0, 1, 1, 1, 4), (1, 0, 1, 1, -1e15)]
    solution = rsjax.solve(mdp := from_rows(rows, horizon=3), "var:0.3")
    assert (solution.value, solution.exact) == (7, True)
    assert bellman.score(mdp, solution.policy, "var:0.3") == bellman.Score(7, 7, 7)


@pytest.mark.parametrize("penalty", [1e12, 1e30])
@pytest.mark.parametrize("measure", ["mean", "cvar:0.5"])
@pytest.mark.slow
def test_a_sweep_keeps_a_huge_penalty_and_the_small_rewards_beside_it(penalty, measure):
    mdp = forbidding(penalty)
    results = rsjax.run(
        mdp, {"uniform": agents.Uniform(), "ucbvi": agents.UCBVI(bonus=0)}, measure, episodes=9, seeds=1
    )
    uniform, greedy = np.diff(results.cumulative_regret.squeeze())[:, -1]
    assert results.optimum_lower.item() == pytest.approx(rsjax.solve(mdp, measure).value)
    assert uniform > penalty / 10
    assert np.isfinite(greedy)


def test_a_lattice_that_merges_rewards_is_not_exact():
    assert not forbidding(1e12).lattice.exact
    assert not from_rows([(0, 0, 0, 1, 0), (0, 1, 0, 1, 1e12), (0, 2, 0, 1, 1e12 + 3)], horizon=2).lattice.exact
    assert from_rows([(0, 0, 0, 1, 0.1 + 0.2 - 0.3), (0, 1, 0, 1, 0.5)], horizon=2).lattice.exact


@pytest.mark.parametrize("name", ["cvar", "mean-cvar", "var", "averse", "evar", "two-cvars", "utility"])
@pytest.mark.slow
def test_a_dominated_action_changes_nothing(name):
    mdp, measure = random_mdp(3), MEASURES[name][0]
    plain = rsjax.solve(mdp, measure)
    for penalty in (1e7, 1e18, 1e300):
        solution = rsjax.solve(with_dominated_action(mdp, penalty), measure)
        assert (solution.value, solution.lower, solution.upper, solution.mean) == pytest.approx(
            (plain.value, plain.lower, plain.upper, plain.mean), rel=1e-7
        )
        assert solution.exact == plain.exact


@pytest.mark.parametrize("name", ["mean", "cvar", "var", "evar"])
@pytest.mark.parametrize(("scale", "shift"), [(1e-15, 0), (1e40, 0), (1, 1e12), (0.01, -1e6)])
@pytest.mark.slow
def test_scaling_and_shifting_the_rewards_moves_the_answer_alike(name, scale, shift):
    mdp, measure = random_mdp(5), MEASURES[name][0]
    wanted = scale * rsjax.solve(mdp, measure).value + mdp.horizon * shift
    moved = rsjax.solve(mdp.replace(reward=scale * mdp.reward + shift), measure)
    assert moved.value == pytest.approx(wanted, rel=1e-12 if name == "evar" else 1e-14, abs=1e-6 * scale)  # Its ties.


@pytest.mark.parametrize("seed", range(8))
@pytest.mark.slow
def test_brackets_hold_when_rewards_span_many_orders_of_magnitude(seed):
    random, mdp = np.random.default_rng(seed), random_mdp(seed, real=True)
    orders = random.integers(0, (6, 14, 60, 290)[seed % 4], mdp.reward.shape) * (random.random(mdp.reward.shape) < 0.3)
    mdp = mdp.replace(reward=mdp.reward * 10.0**orders)
    for measure, definition in (MEASURES["cvar"], MEASURES["averse"]):
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "the bracket for", RsjaxWarning)
            solution = rsjax.solve(mdp, measure, seconds=0.01)
        with np.errstate(all="ignore"):
            optimum, played = definition(*all_laws(mdp)).max(), definition(*played_law(mdp, solution.policy))[0]
        noise = 1e-9 * abs(optimum)
        assert solution.lower - noise <= played <= optimum + noise <= solution.upper + 2 * noise


@pytest.mark.parametrize(("loss", "gain", "aversion"), [(-100, 1, 0.2), (100, -1, -0.2)])
@pytest.mark.slow
def test_an_exponential_tail_below_the_smallest_float_is_scored(loss, gain, aversion):
    mdp = one_action(loss, 1e-6, gain, horizon=100)
    blind = TablePolicy.from_levels(np.zeros((100, 1, mdp.lattice.levels[-2]), int), mdp.lattice)
    wanted = -100 * np.log(1e-6 * np.exp(-aversion * loss) + (1 - 1e-6) * np.exp(-aversion * gain)) / aversion
    assert abs(wanted) == pytest.approx(3093.0878, abs=1e-4)
    for policy in (rsjax.solve(mdp, "cvar:0.1").policy, blind):
        found = bellman.score(mdp, policy, risk.Entropic(aversion))
        assert (found.value, found.lower, found.upper) == pytest.approx((wanted,) * 3, rel=1e-12)


def test_a_users_exponential_utility_is_not_scored_silently_from_an_underflowed_distribution():
    mdp, measure = one_action(-100, 1e-6, horizon=100), risk.OCE(lambda x: -5 * jax.numpy.expm1(-0.2 * x))
    with pytest.warns(RsjaxWarning, match="too rare"):
        assert bellman.score(mdp, TablePolicy.markov([[0]] * 100), measure).lower is None


SPECS = ["mean", "cvar:0.1", "mean-cvar:0.01,0.5", "var:0.1", "entropic:1", "entropic:-2", "evar:0.1", "evar:1e-20"]


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.slow
def test_the_only_policy_has_no_regret(dtype):
    problems = {
        f"{loss} at {chance}": from_rows([(0, 0, 0, chance, loss), (0, 0, 0, 1 - chance, 1 - loss - 10)], horizon=20)
        for chance in (1e-3, 1e-7, 1e-12)
        for loss in (-10, 1)
    }
    results = rsjax.run(problems, agents.Uniform(), [*SPECS, "power:3", "wang:1"], episodes=2, seeds=1, dtype=dtype)
    assert not results.cumulative_regret.values.any()


@pytest.mark.slow
def test_a_policy_of_the_reward_so_far_has_no_regret_under_a_tail_that_underflows(backend):
    results = rsjax.run(
        one_action(-10, 1e-3), agents.LinearCVaR(tau=0.5), ["entropic:1", "evar:1e-40"], episodes=2, seeds=2
    )
    assert not results.cumulative_regret.values.any()


@pytest.mark.parametrize(("chance", "optimum", "regret"), [(0.1000003, 5, 5), (0.10000000001, 5, 5), (0.1, 10, 0)])
@pytest.mark.slow
def test_the_scorer_settles_a_tie_of_value_at_risk_as_the_planner_did(chance, optimum, regret):
    class First(agents.Uniform):
        def plan(self, context, state, key):
            return agents.Decision(TablePolicy.markov([[0]], 2))

    mdp = from_rows([(0, 0, 0, chance, 0), (0, 0, 0, 1 - chance, 10), (0, 1, 0, 1, 5)], horizon=1)
    results = rsjax.run(mdp, First(), "var:0.1", episodes=1, seeds=1)
    assert (results.optimum_lower.item(), results.cumulative_regret.item()) == (optimum, regret)
    alone = rsjax.run(one_action(0, chance, 10, horizon=1), agents.Uniform(), "var:0.1", episodes=1, seeds=1)
    assert alone.cumulative_regret.item() == 0


def test_a_value_outside_its_bracket_is_reported_as_a_bug(monkeypatch):
    class Boastful(bellman.Planner):
        def plan(self, mdp, measure):
            found = bellman.plan(mdp, "mean")
            return found.replace(upper=found.value - 1)

    class Mine(risk.RiskMeasure):
        def value(self, atoms, probs):
            return atoms @ probs

    monkeypatch.setitem(bellman.PLANNERS, Mine, Boastful())
    with pytest.raises(ArithmeticError, match="outside its own bounds"):
        rsjax.solve(random_mdp(0), Mine())

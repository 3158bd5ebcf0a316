"""Episodes that almost never end, against rational arithmetic and closed forms."""

import itertools
import math
from fractions import Fraction

import numpy as np
import pytest

import rsjax
from rsjax import RsjaxWarning, bellman
from rsjax.bellman.solvers import means
from rsjax.mdp import from_outcomes
from tests.bellman.models import from_rows


def rational_mean(mdp, rule):
    """The mean of a stationary rule by Gauss-Jordan elimination on fractions, or None if it may never end."""
    live, system = np.flatnonzero(~mdp.terminal).tolist(), []
    for state in live:
        to, chances, rewards = (table[0, state, rule[state]] for table in (mdp.next_state, mdp.probability, mdp.reward))
        row, total = [Fraction(state == other) for other in live] + [Fraction(0)], sum(map(Fraction, chances))
        for other, chance, reward in zip(to, map(Fraction, chances), map(Fraction, rewards), strict=True):
            row[-1] += chance / total * reward
            if other in live:
                row[live.index(other)] -= Fraction(mdp.discount) * chance / total
        system.append(row)
    for index in range(len(live)):
        if not system[index][index]:
            return None
        system[index] = pivot = [entry / system[index][index] for entry in system[index]]
        system = [
            row if row is pivot else [a - row[index] * b for a, b in zip(row, pivot, strict=True)] for row in system
        ]
    return system[0][-1]


def rare_mdp(seed, count=4):
    """Each action has one likely outcome and two that may be as rare as 1e-15. Only the last state's can end."""
    random, rows = np.random.default_rng(seed), []
    for state, action in itertools.product(range(count), range(2)):
        rare = random.uniform(1, 4, 2) * 10.0 ** -random.integers(1, 16, 2)
        to = *random.integers(count, size=2), state + 1
        amounts = [np.ones(3), random.integers(3, size=3), random.uniform(0, 2, 3)][seed % 3]
        rows += [(state, action, *outcome) for outcome in zip(to, [1 - rare.sum(), *rare], amounts, strict=True)]
    discount = 1 - 1e-12 * (seed % 5 == 0)
    return from_rows(rows, horizon=math.inf, sense=("cost", "reward")[seed % 2], discount=discount)


@pytest.mark.parametrize("in_decimals", [True, False])
def test_values_and_decisions_agree_with_rational_arithmetic(in_decimals, monkeypatch, backend):
    """A large model begins in floats, and must notice by itself where they fail."""
    monkeypatch.setattr(means, "_FEW_STATES", 100 * in_decimals)
    for seed in range(60 if backend == "native" else 6):
        mdp = rare_mdp(seed)
        solution, sign = rsjax.solve(mdp, "mean"), 1 if mdp.labels.sense == "reward" else -1
        best = max(rational_mean(mdp, rule) for rule in itertools.product(range(2), repeat=4))
        own = rational_mean(mdp, solution.policy.rules[0])
        assert solution.exact, seed
        assert (sign * solution.value, float(own)) == pytest.approx((float(best),) * 2, rel=1e-9), seed


def test_the_life_of_an_array_of_disks():
    failing, rows = [1.4e-5, 1.3e-5, 1.2e-5, 1.1e-5, 1e-5], []
    for down, chance in enumerate(failing):
        repair = 0.04 * (down > 0)
        rows += [
            (down, 0, down + 1, chance, 1),
            (down, 0, max(down - 1, 0), repair, 1),
            (down, 0, down, 1 - chance - repair, 1),
        ]
    solution = rsjax.solve(mdp := from_rows(rows, horizon=math.inf), "mean")
    assert (solution.value, solution.exact) == (pytest.approx(1.06624e19, rel=1e-5), True)
    assert bellman.score(mdp, solution.policy, "mean").lower == pytest.approx(float(rational_mean(mdp, [0] * 5)), 1e-12)


def test_a_gain_of_a_millionth_a_step_decides():
    rows = [(0, 0, 0, 0.999999, 1), (0, 0, 1, 1e-6, 1), (0, 1, 0, 0.9999995, 1), (0, 1, 1, 5e-7, 1)]
    rows += [(1, 0, 0, 0.25, 1), (1, 0, 1, 0.7499995, 1), (1, 0, 2, 5e-7, 1)]
    solution = rsjax.solve(from_rows(rows, horizon=math.inf, actions=["basic", "cooled"]), "mean")
    assert (solution.value, solution.exact) == (pytest.approx(1.000004e12, rel=1e-7), True)
    assert solution.first_actions == {0: "cooled"}


@pytest.mark.parametrize("mixing", [True, False])
def test_a_large_model_whose_episodes_end_once_in_1e19_steps(mixing):
    """Every step ends with the same chance, which the second action halves."""
    count, random = 3000, np.random.default_rng(0)
    state, action, outcome = np.indices((count, 2, 4)).reshape(3, -1)
    to = random.integers(count, size=len(state)) if mixing else (state + outcome - 1) % count
    chance = np.where(outcome == 3, 2e-19 / (1 + action), 1 / 3)
    mdp = from_outcomes(state, action, np.where(outcome == 3, count, to), chance, 1 + 0 * chance, horizon=math.inf)
    solution = rsjax.solve(mdp, "mean")
    assert (solution.value, solution.exact) == (pytest.approx(1e19, rel=1e-9), True)
    assert solution.first_actions == {0: 1}


def test_ties_among_policies_that_can_dawdle_for_ages():
    """Every policy gets to the prize in the end. One that walks away from it takes 9^2000 steps."""
    state, action, forward = np.indices((2000, 2, 2)).reshape(3, -1)
    to, chance = np.maximum(state + 2 * forward - 1, 0), np.where(action == forward, 0.9, 0.1)
    solution = rsjax.solve(from_outcomes(state, action, to, chance, 0.7 * (to == 2000), horizon=math.inf), "mean")
    assert (solution.value, solution.exact) == (pytest.approx(0.7), True)


def geometric_cvar(chance, tau):
    """Of the number of steps. Beyond any allowance k, the excess has probability (1 - chance)^k and mean 1 / chance."""
    allowance = math.ceil(math.log(tau) / math.log1p(-chance))
    return allowance + math.exp(allowance * math.log1p(-chance)) / chance / tau


def waiting(chance):
    return from_rows([(0, 0, 0, 1 - chance, 1), (0, 0, 1, chance, 1)], horizon=math.inf, sense="cost")


def test_the_cvar_of_a_long_wait():
    solution = rsjax.solve(waiting(1e-5), "cvar:0.1", seconds=60)
    assert (solution.value, solution.exact) == (pytest.approx(geometric_cvar(1e-5, 0.1), rel=1e-9), True)
    assert round(solution.value) == 330_257


@pytest.mark.slow
def test_a_wait_that_is_too_long_has_a_bracket_a_reason_and_a_fair_estimate():
    with pytest.warns(RsjaxWarning, match="the bracket for"):
        solution = rsjax.solve(waiting(1e-15), "cvar:0.1", seconds=1)
    assert solution.lower <= (truth := geometric_cvar(1e-15, 0.1)) <= (solution.upper or math.inf)
    assert (solution.value, bool(solution.limit)) == (pytest.approx(truth, rel=0.01), True)


def test_a_free_cycle_that_is_rarely_left(backend):
    """Running is free. Each breakdown costs 1, and either ends the episode or is repaired."""
    rows = [(0, 0, 1, 1, 0), (1, 0, 0, 1 - 1e-15, 0), (1, 0, 2, 1e-15, 0), (2, 0, 0, 0.5, 1), (2, 0, 3, 0.5, 1)]
    solution = rsjax.solve(from_rows([*rows, (0, 1, 3, 1, 6)], horizon=math.inf, sense="cost"), "cvar:0.2")
    assert (solution.value, solution.exact) == (pytest.approx(geometric_cvar(0.5, 0.2), rel=1e-9), True)


@pytest.mark.parametrize("chance", [1e-12, 1e-17])
def test_the_mean_that_is_given_up_in_such_a_cycle(chance):
    rows = [(0, 0, 1, 1, 0), (1, 0, 0, 1 - chance, 0), (1, 0, 2, chance / 2, 1), (1, 0, 2, chance / 2, 3)]
    mdp = from_rows([*rows, (0, 1, 2, 0.9, 4), (0, 1, 2, 0.1, 0)], horizon=math.inf)
    solution = rsjax.solve(mdp, "mean-cvar:0.1,0.8")
    assert (solution.value, solution.mean, solution.exact) == pytest.approx((1.2, 2, True), rel=1e-9)


def test_a_fraction_beside_a_huge_reward_is_not_rounded_away():
    mdp = from_rows([(0, 0, 1, 0.5, 1e9 + 0.4), (0, 0, 1, 0.5, 1e9 + 1), (1, 0, 2, 1, -1e9)], horizon=math.inf)
    assert rsjax.solve(mdp, "cvar:0.5").value == pytest.approx(0.4, abs=1e-4)

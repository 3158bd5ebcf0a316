"""Optima that were published, or computed by separate float64 code."""

import itertools

import numpy as np
import pytest

import rsjax
from rsjax import TablePolicy, bellman, envs, risk
from rsjax.mdp import from_outcomes


def test_history_matters():
    mdp = rsjax.mdp.problem.as_mdp(envs.history_matters())
    assert rsjax.solve(mdp, "cvar:0.1").value == pytest.approx(-1000, abs=1e-6)
    choices = np.broadcast_to(mdp.allowed, (2, mdp.num_states, mdp.num_actions)).reshape(-1, mdp.num_actions)
    tables = (np.reshape(table, (2, -1)) for table in itertools.product(*map(np.flatnonzero, choices)))
    markov = [bellman.score(mdp, TablePolicy.markov(table), "cvar:0.1").value for table in tables]
    assert max(markov) == pytest.approx(-5000, abs=1e-6)


def test_the_example_that_the_risk_level_decomposition_gets_wrong():
    """After Hau, Delage, Ghavamzadeh and Petrik (2023)."""
    rows = [(0, 0, 0.25, -600), (0, 0, 0.75, 600), (0, 1, 1, 0), (0, 2, 0.5, -100), (0, 2, 0.5, 400), (1, 0, 1, 200)]
    state, action, probability, reward = zip(*rows, strict=True)
    mdp = from_outcomes(state, action, state, probability, reward, horizon=1, start=[0.5, 0.5])
    assert [rsjax.solve(mdp, risk.CVaR(tau)).value for tau in (0.25, 0.5, 0.75)] == pytest.approx(
        [0, 50, 400 / 3], abs=1e-6
    )


@pytest.mark.parametrize(
    ("make", "optima"),
    [
        (envs.betting_game, {0.02: -95, 0.2: -91.3375837, 1.0: -58.3813535}),
        (envs.zero_mean, {0.2: -1.4073347, 0.3: -1.2605387, 0.5: -0.7563232, 0.7: -0.5402309}),
    ],
)
@pytest.mark.slow
def test_built_in_problems(make, optima):
    problem = make()
    for tau, optimum in optima.items():
        solution = rsjax.solve(problem, risk.CVaR(tau))
        assert solution.exact
        assert solution.value == pytest.approx(optimum, abs=1e-6)
        assert solution.risk(solution.distribution) == pytest.approx(optimum, abs=1e-6)


@pytest.mark.parametrize(
    ("source", "start", "horizon", "optima"),
    [
        ("dra-q-la/machine.csv", 1, 20, (-22.8812286, -8.8663114, -4.7768399)),
        ("dra-q-la/ruin.csv", 8, 20, (7.1238885, 14.7952960, 16.8976480)),
        ("dra-q-la/inventory1.csv", 10, 10, (216.2574909, 237.7272385, 253.9186406)),
        ("gym:FrozenLake-v1", 0, 100, (0, 0.4883806, 0.7441903)),
        ("gym:CliffWalkingSlippery-v1", 36, 100, (-99.7866534, -79.8339545, -63.0133733)),
        ("gym:CliffWalking-v1", 36, 20, (-13, -13, -13)),
    ],
)
@pytest.mark.slow
def test_undiscounted_files_and_gymnasium(source, start, horizon, optima, request):
    source = source if source.startswith("gym:") else request.getfixturevalue("data") / source
    mdp = rsjax.load(source, horizon=horizon, start=start)
    for spec, optimum in zip(("cvar:0.1", "cvar:0.5", "mean"), optima, strict=True):
        solution = rsjax.solve(mdp, spec)
        assert solution.exact
        assert solution.value == pytest.approx(optimum, abs=1e-6)
        assert solution.risk(solution.distribution) == pytest.approx(optimum, abs=1e-6)


# Each pair is (published by Hau, Petrik and Ghavamzadeh 2023, computed). The first is a Monte Carlo estimate.
@pytest.mark.parametrize(
    ("file", "start", "discount", "horizon", "resolution", "evar", "mean", "cvar"),
    [
        ("dra-q-la/machine.csv", 1, 0.8, 100, 0.001, (-6.73, "-6.7289"), (-0.98, "-0.9892"), (-4.56, "-4.591")),
        ("dra-q-la/ruin.csv", 8, 0.95, 200, 0.0005, (5.34, "5.2599"), (17.10, "17.1067"), (8.27, "9.026")),
        ("dra-q-la/inventory1.csv", 1, 0.9, 100, 0.05, (189, "188.4189"), (219, "219.3960"), (195, "195.50")),
        ("dra-q-la/riverswim.csv", 1, 0.98, 100, 0.05, (303, "302.773"), (871, "872.8984"), (382, "380.83")),
        ("dra-q-la-2024/inventory2.csv", 1, 0.8, 100, 0.013, (67.4, "67.7712"), (128, "127.8149"), (76.6, "78.03")),
    ],
)
@pytest.mark.slow
def test_discounted_files(data, file, start, discount, horizon, resolution, evar, mean, cvar):
    mdp = rsjax.load(data / file, horizon=horizon, start=start, discount=discount, resolution=resolution)
    for spec, (published, computed) in {"evar:0.1": evar, "mean": mean, "cvar:0.1": cvar}.items():
        solution = rsjax.solve(mdp, spec)
        assert f"{solution.value:.{len(computed.partition('.')[2])}f}" == computed
        assert solution.value >= published - 0.02 * abs(published)
        assert spec == "cvar:0.1" or solution.value <= published + 0.02 * abs(published)
        if spec == "cvar:0.1" and "inventory1" in file:  # Its reference value is at a resolution too coarse for 1%.
            solution = rsjax.solve(mdp, spec, resolution=0.02)
        assert solution.upper - solution.lower < 0.01 * abs(solution.value)

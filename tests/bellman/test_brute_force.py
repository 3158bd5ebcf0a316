"""Every planner against the enumeration of all history-dependent policies."""

import jax
import numpy as np
import pytest

import rsjax
from rsjax import bellman, risk
from rsjax.bellman.planners import penalties
from rsjax.mdp import stack
from tests.bellman.brute_force import all_laws, random_mdp, tiny_mdps, true_distribution
from tests.risk import definitions
from tests.risk.definitions import MEASURES, only_quick

NOISE = 1e-9
NEARLY_CLOSED = ("evar", "evar-small", "oce-smooth", "oce-kinked")
OPEN = ("power", "exponential", "wang", "spectrum")


def rounding_along_paths(mdp):
    """The width of the range of 0 and of every path's rounding error. The lattice's own bound is no narrower."""
    if mdp.lattice.exact:
        return 0
    errors = all_laws(mdp)[0] - all_laws(mdp.rounded())[0]
    width = np.ptp(np.append(errors[all_laws(mdp)[1] > 0], 0))
    assert width <= np.ptp(mdp.lattice.error) + 1e-14
    return width


def check(mdp, name, solution):
    """The certificate holds the optimum and the policy's own risk, and is as narrow as this measure's should be."""
    definition = MEASURES[name][1]
    optimum, achieved = (
        definition(*all_laws(mdp)).max(),
        definition(*true_distribution(solution.mdp, solution.policy))[0],
    )
    assert solution.lower - NOISE <= achieved <= optimum + NOISE <= solution.upper + 2 * NOISE
    assert solution.mean == pytest.approx(
        definitions.mean(*true_distribution(solution.mdp, solution.policy))[0], abs=NOISE
    )
    unrounded = isinstance(solution.risk, risk.Mean | risk.Entropic | risk.EVaR)
    rounding = 0 if unrounded else rounding_along_paths(solution.mdp)
    if rounding == 0:
        assert solution.value == pytest.approx(achieved, abs=NOISE)
    if name in NEARLY_CLOSED:
        assert solution.upper - solution.lower <= rounding + 1e-6 * solution.mdp.lattice.width
    elif name not in OPEN:
        assert solution.upper - solution.lower == pytest.approx(rounding, abs=1e-14)
        assert solution.exact == (rounding == 0)


@pytest.mark.parametrize("name", only_quick(MEASURES.keys() - {*OPEN[1:], "oce-kinked", "evar-small"}, MEASURES))
@pytest.mark.filterwarnings("ignore:the bracket for .* the search is local")
def test_the_bracket_holds_the_optimum(name):
    for mdp in tiny_mdps("exact")[: 6 if name in NEARLY_CLOSED else None]:
        check(mdp, name, rsjax.solve(mdp, MEASURES[name][0]))


@pytest.mark.parametrize("name", ["mean", "cvar", "var", "seeking", "evar", "three-cvars", "oce-kinked", "power"])
@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:the bracket for .* the search is local")
def test_with_rounding_and_a_discount_the_bracket_holds_the_unrounded_optimum(name):
    for mdp in tiny_mdps("rounded")[:5]:
        assert not mdp.lattice.exact
        check(mdp, name, rsjax.solve(mdp, MEASURES[name][0]))


@pytest.mark.parametrize(
    "name", only_quick(["cvar"], ["cvar", "cvar-tiny", "mean-cvar", "var", "three-cvars", "oce-smooth"])
)
def test_the_tiled_recursion_holds_the_unrounded_optimum(name, monkeypatch):
    monkeypatch.setattr(penalties, "LEAST_TILED_WORK", 0)
    mdp = random_mdp(3, real=True, resolution=0.002)
    check(mdp, name, rsjax.solve(mdp, MEASURES[name][0]))


def test_the_tiny_mdps_are_hard_enough_to_tell_planners_apart():
    """Among them, CVaR needs the reward so far, and the mixture of the separate optima is out of reach."""
    (_, cvar), (_, three) = MEASURES["cvar"], MEASURES["three-cvars"]
    need_history = conflict = 0
    for mdp in tiny_mdps("exact"):
        distributions = all_laws(mdp)
        separate = sum(
            w * definitions.cvar(*distributions, tau).max() for tau, w in [(0.05, 0.2), (0.3, 0.3), (0.8, 0.5)]
        )
        conflict += separate > three(*distributions).max() + 1e-3
        markov = (rsjax.solve(mdp, risk.Entropic(a)).policy for a in (0.0, 0.1, 0.3, 1.0, 3.0))
        need_history += (
            cvar(*distributions).max() > max(cvar(*true_distribution(mdp, policy))[0] for policy in markov) + 1e-3
        )
    assert conflict >= 6
    assert need_history >= 3


def test_a_search_that_runs_out_of_budget_stays_honest(monkeypatch):
    monkeypatch.setattr("rsjax.bellman.planners.search.most_recursions", lambda mdp: 2)
    measure, definition = MEASURES["three-cvars"]
    with pytest.warns(rsjax.RsjaxWarning, match="the search used all its recursions"):
        solutions = [rsjax.solve(mdp, measure) for mdp in tiny_mdps("exact")]
    for mdp, solution in zip(tiny_mdps("exact"), solutions, strict=True):
        assert solution.lower - NOISE <= definition(*all_laws(mdp)).max() <= solution.upper + NOISE
    assert not all(solution.exact for solution in solutions)


@pytest.mark.parametrize("name", ["cvar", "averse", "three-cvars"])
def test_a_stack_is_planned_as_its_models_are(name):
    measure, definition = MEASURES[name]
    mdps = tiny_mdps("exact")
    plans = bellman.plan_stack(stack(mdps), measure)
    np.testing.assert_allclose(plans.value, [definition(*all_laws(mdp)).max() for mdp in mdps], atol=NOISE)
    for index, mdp in enumerate(mdps):
        policy = jax.tree.map(lambda leaf, index=index: leaf[index], plans.policy)
        assert definition(*true_distribution(mdp, policy))[0] == pytest.approx(plans.value[index], abs=NOISE)


def test_one_recursion_gives_the_optimal_cvar_at_every_level():
    taus = np.linspace(0.01, 1, 12)
    for mdp in tiny_mdps("exact")[:4]:
        expected = [definitions.cvar(*all_laws(mdp), tau).max() for tau in taus]
        np.testing.assert_allclose(bellman.optimal_cvar(mdp, taus), expected, atol=NOISE)


def test_the_frontier_is_the_upper_hull_of_all_policies():
    sizes = []
    for mdp in tiny_mdps("exact"):
        found = bellman.frontier(mdp, 0.2, points=50)
        means, cvars = definitions.mean(*all_laws(mdp)), definitions.cvar(*all_laws(mdp), 0.2)
        for weight in np.linspace(0, 1, 41):
            best = ((1 - weight) * means + weight * cvars).max()
            assert ((1 - weight) * found.mean + weight * found.cvar).max() == pytest.approx(best, abs=NOISE)
        assert (np.diff(found.mean) < 0).all()
        assert (np.diff(found.cvar) > 0).all()
        for weight, mean, policy in zip(found.weight, found.mean, found.policies, strict=True):
            assert rsjax.solve(mdp, risk.MeanCVaR(0.2, weight)).mean == pytest.approx(mean, abs=NOISE)
            assert definitions.mean(*true_distribution(mdp, policy))[0] == pytest.approx(mean, abs=NOISE)
        sizes.append(len(found.mean))
    assert max(sizes) > 2
    assert len(bellman.frontier(tiny_mdps("exact")[np.argmax(sizes)], 0.2, points=2).mean) == 2


def mean_variance(z, p):
    return (z * p).sum(-1) - 0.5 * ((z**2 * p).sum(-1) - (z * p).sum(-1) ** 2)


@pytest.mark.slow
def test_the_gradient_planner_reports_its_policys_true_value_and_no_upper_bound():
    measure, shortfalls = risk.Functional(mean_variance), []
    for mdp in tiny_mdps("exact"):
        solution = rsjax.solve(mdp, measure)
        assert (
            solution.value
            == solution.lower
            == pytest.approx(mean_variance(*true_distribution(mdp, solution.policy))[0])
        )
        assert solution.upper is None
        assert not solution.exact
        shortfalls.append(mean_variance(*all_laws(mdp)).max() - solution.value)
    assert np.median(shortfalls) < 1e-6


def test_the_gradient_planner_randomises_where_that_is_strictly_better():
    choice = rsjax.mdp.from_arrays([[[1.0], [1.0]]], [[0.0, 1.0]], horizon=1)
    solution = rsjax.solve(choice, risk.Functional(lambda z, p: p @ z**2 - (p @ z) ** 2 + 0.4 * p @ z))
    assert solution.value == pytest.approx(0.49, abs=1e-6)
    np.testing.assert_allclose(solution.policy.blocks[0].ravel(), [0.3, 0.7], atol=1e-3)

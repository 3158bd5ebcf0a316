"""What `solve` and `score` add to the planners: units, rounding, limits and refusals."""

import re
import tracemalloc

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import rsjax
from rsjax import InputError, TablePolicy, TooLargeError, bellman, risk
from rsjax.bellman import solvers
from rsjax.bellman.planners import planner_for
from rsjax.bellman.solvers.base import Accuracy, Found, Request
from rsjax.bellman.solvers.lattice import on_affordable_lattice
from rsjax.mdp import from_arrays, from_outcomes, stack
from tests.bellman.brute_force import random_mdp, tiny_mdps, true_distribution
from tests.risk.definitions import MEASURES

pytestmark = pytest.mark.usefixtures("quick_compile")


def gamble(low=-4.0, high=10.0, sure=1.0, **options):
    """One choice between a sure amount and a fair coin."""
    return from_outcomes([0] * 3, [0, 1, 1], [0] * 3, [1, 0.5, 0.5], [sure, low, high], **{"horizon": 1, **options})


def test_costs_stay_costs_and_the_worst_outcomes_are_the_costliest():
    mdp = gamble(0.0, 10.0, 6.1, sense="cost", resolution=2.0)
    careful, neutral = rsjax.solve(mdp, "cvar:0.5"), rsjax.solve(mdp, "mean")
    assert (careful.value, careful.lower, careful.upper, careful.mean) == pytest.approx((6, 6, 6.1, 6.1))
    assert (neutral.value, neutral.mean, neutral.sense) == (5, 5, "cost")
    assert neutral.distribution.atoms[neutral.distribution.probs > 0].tolist() == [0, 10]
    assert bellman.score(mdp, neutral.policy, "cvar:0.5").value == 10
    found = bellman.frontier(mdp, 0.5)
    assert (found.mean.tolist(), found.cvar.tolist()) == ([5, 6], [10, 6])


def test_an_unknown_bound_is_none_on_the_side_of_the_optimum():
    solution = rsjax.solve(gamble(0.0, 10.0, 6.0, sense="cost"), risk.Functional(jnp.vdot))
    assert (solution.value, solution.lower, solution.upper) == (pytest.approx(5), None, solution.value)
    assert "local optimum" in solution.method


def test_rounding_gives_no_bracket_for_a_measure_that_is_not_monetary():
    solution = rsjax.solve(gamble(sure=0.9), risk.ExpectedUtility(jnp.tanh), resolution=1.0)
    assert (solution.value, solution.lower, solution.upper) == (pytest.approx(np.tanh(1)), None, None)
    assert "unknown to unknown at resolution 1" in repr(solution)


@pytest.mark.parametrize("name", ["mean", "cvar", "var", "evar", "two-cvars", "oce-smooth"])
@pytest.mark.slow
def test_rewards_that_are_all_zero_give_a_point_mass(name):
    solution = rsjax.solve(gamble(0.0, 0.0, 0.0), MEASURES[name][0])
    assert (solution.value, solution.lower, solution.mean) == (0, 0, 0)
    assert solution.upper == pytest.approx(0, abs=1e-7)
    assert solution.distribution.probs.tolist() == [1]


def test_a_missing_action_is_never_worth_zero():
    mdp = from_arrays(np.eye(2)[:, None].repeat(2, 1), [[-1, 0], [0, 1]], allowed=[[1, 0], [1, 1]], horizon=3)
    assert [rsjax.solve(mdp, spec).value for spec in ("mean", "cvar:0.5", "var:0.5", "entropic:-1")] == [-3] * 4


def test_ties_go_to_the_lowest_action_whatever_the_rounding():
    mdp = from_outcomes([0] * 4, [0, 0, 1, 1], [0] * 4, [0.3, 0.7, 0.1 + 0.2, 0.7], [0, 1, 0, 1], horizon=1)
    for spec in ("mean", "cvar:0.5", "mean-cvar:0.5,0.5", "entropic:1"):
        assert not rsjax.solve(mdp, spec).policy.blocks[0].any()


def test_a_return_whose_utility_is_not_finite_is_avoided_or_reported():
    measure = risk.ExpectedUtility(jnp.log)
    assert rsjax.solve(gamble(), measure).value == 0
    with pytest.raises(InputError, match="utility:log is nan"):
        rsjax.solve(gamble(sure=-1.0), measure)


def test_an_oce_survives_a_utility_that_overflows():
    mdp = gamble(-4000.0, 10_000.0, 1000.0)
    assert rsjax.solve(mdp, risk.OCE(lambda x: -jnp.expm1(-x))).value == pytest.approx(1000)


@pytest.mark.parametrize("randomised", [False, True])
def test_a_markov_policy_is_scored_on_the_unrounded_rewards_where_it_can_be(randomised):
    mdp = tiny_mdps("rounded")[0]
    weights = mdp.allowed * np.random.default_rng(0).random(mdp.allowed.shape)
    policy = TablePolicy.markov(weights / weights.sum(-1, keepdims=True) if randomised else weights.argmax(-1))
    for name in ("mean", "seeking", "evar", "cvar"):
        measure, definition = MEASURES[name]
        truth, found = definition(*true_distribution(mdp, policy))[0], bellman.score(mdp, policy, measure)
        assert found.lower - 1e-9 <= truth <= found.upper + 1e-9
        assert (found.lower < found.upper) == (name == "cvar")


def test_a_policy_is_scored_at_the_resolution_it_was_planned_at():
    mdp = tiny_mdps("rounded")[0]
    solution, fine = rsjax.solve(mdp, "cvar:0.3"), mdp.with_resolution(0.01)
    found = bellman.score(fine, solution.policy, "cvar:0.3")
    assert found.value == pytest.approx(solution.value)
    assert found.lower <= MEASURES["cvar"][1](*true_distribution(mdp, solution.policy))[0] <= found.upper
    assert found.upper - found.lower > 0.1
    assert bellman.score(fine, solution.policy, "mean").upper == pytest.approx(solution.mean)


def test_scoring_a_policy_that_takes_a_missing_action_is_refused():
    with pytest.raises(InputError, match="action that its state does not have"):
        bellman.score(tiny_mdps("exact")[0], TablePolicy.markov(np.zeros((3, 3), int)), "mean")


@pytest.mark.parametrize("spec", ["mean", "cvar:0.1", "power:2"])
def test_a_problem_that_is_too_large_is_refused_early_with_a_resolution_that_fits(spec):
    mdp = random_mdp(0, real=True, horizon=20)
    with pytest.raises(TooLargeError):  # A first call may import modules, which must not be counted.
        rsjax.solve(random_mdp(1, real=True, horizon=20), spec, resolution=1e-6, memory="50MB")
    tracemalloc.start()
    with pytest.raises(TooLargeError, match=r"possible returns \(resolution 1e-06\) would need [\d.]+ GB") as refusal:
        rsjax.solve(mdp, spec, resolution=1e-6, memory="50MB")
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 5e6
    fitting = float(re.search(r"Resolution (\S+) would fit", str(refusal.value))[1])
    measure = risk.parse(spec)
    assert 1e7 < planner_for(measure).memory(mdp.with_resolution(fitting), measure) <= 5e7


@pytest.mark.slow
def test_an_automatic_resolution_follows_the_memory_and_the_planner():
    mdp = random_mdp(0, real=True, horizon=20, outcomes=20)
    with pytest.warns(rsjax.RsjaxWarning, match="memory ran out"):
        solution = rsjax.solve(mdp, "var:0.1", memory="3MB")
    assert solution.mdp.lattice.step > mdp.lattice.step
    assert 0 < solution.upper - solution.lower <= np.ptp(solution.mdp.lattice.error)
    requests = (Request(mdp, measure, Accuracy.of()) for measure in (risk.CVaR(0.1), risk.Functional(jnp.vdot)))
    steps = [on_affordable_lattice(request).lattice.step for request in requests]
    assert mdp.lattice.step == steps[0] < steps[1]


@pytest.mark.slow
def test_a_deterministic_problem_needs_only_narrow_tables():
    solution = rsjax.solve(rsjax.load("gym:CliffWalking-v1", horizon=200), "cvar:0.1")
    assert solution.value == -13
    assert sum(block.size for block in solution.policy.blocks) < 200 * 49 * 20


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda mdp: rsjax.solve(mdp, risk.CVaR(np.array([0.1, 0.2]))), "optimal_cvar"),
        (lambda mdp: rsjax.solve(stack([mdp, mdp]), "mean"), "plan_stack"),
        (lambda mdp: rsjax.solve(mdp, "mean", resolution=-1), "resolution is -1"),
        (lambda mdp: rsjax.solve(mdp, "mean", memory="lots"), "memory is 'lots'"),
        (lambda mdp: rsjax.solve(mdp, "mean", memory=10), "Allow more memory"),
        (lambda mdp: rsjax.solve(mdp, "var:0.1", memory=10), "No resolution would fit"),
        (lambda mdp: jax.jit(rsjax.solve)(mdp, risk.Mean()), "use bellman.plan"),
        (lambda mdp: bellman.plan_stack(mdp, "mean"), "rsjax.mdp.stack"),
        (lambda mdp: bellman.optimal_cvar(mdp, [0.1, 0]), "taus is"),
        (lambda mdp: bellman.frontier(mdp, 0.1, points=1), "points is 1"),
    ],
)
def test_bad_requests_are_refused(call, message):
    with pytest.raises(InputError, match=message):
        call(gamble())


@pytest.mark.parametrize("transform", [jax.jit, jax.grad])
def test_what_cannot_be_traced_says_what_can(transform):
    def scored(chance):
        return bellman.score(gamble(), TablePolicy.markov(jnp.array([[[1 - chance, chance]]])), "mean").value

    with pytest.raises(InputError, match=r"score works on the host.*risk\(evaluate\(problem, policy\)\)"):
        transform(scored)(0.5)


class Coin(rsjax.Policy):
    chance: object = rsjax.static()

    def action_probs(self, step, observation, so_far):
        return jnp.array([1 - self.chance(), self.chance()])


def test_evaluate_can_be_differentiated_through_a_policys_arrays_and_through_what_it_captures():
    for make in (lambda p: TablePolicy.markov(jnp.array([[[1 - p, p]]])), lambda p: Coin(lambda: p)):
        slope = jax.grad(lambda p, make=make: risk.Mean()(rsjax.evaluate(gamble(), make(p))))
        assert jax.jit(slope)(0.5) == pytest.approx(3 - 1)


def test_inside_jit_concrete_arguments_get_the_same_answers_and_checks():
    mdp, policy = gamble(-1e6 * np.e, np.pi, 1e-3), TablePolicy.markov([[0]], 2)

    @jax.jit
    def inside():
        found = rsjax.evaluate(mdp, policy)
        assert found.atoms[found.probs > 0].tolist() == [1e-3]
        assert bellman.score(mdp, policy, "mean").value == 1e-3
        with pytest.raises(InputError, match="does not exist"):
            rsjax.evaluate(mdp, policy.replace(blocks=(policy.blocks[0] + 2,)))

    inside()
    with pytest.warns(rsjax.RsjaxWarning, match="with traced arguments, evaluate rounds the rewards"):
        jax.eval_shape(rsjax.evaluate, mdp, policy)


def test_a_change_in_what_a_utility_or_a_policy_captures_is_seen():
    settings = {"slope": 1.0, "chance": 0.0}
    measure, policy = risk.OCE(lambda x: settings["slope"] * jnp.minimum(x, 0)), Coin(lambda: settings["chance"])
    assert rsjax.solve(gamble(), measure).value == pytest.approx(3)
    assert rsjax.evaluate(gamble(), policy).probs.max() == 1
    settings.update(slope=2.0, chance=1.0)
    assert rsjax.solve(gamble(), measure).value == pytest.approx(1)
    assert rsjax.evaluate(gamble(), policy).probs.max() == 0.5


@pytest.mark.slow
def test_a_search_that_leaves_a_wide_bracket_says_so():
    """The separate CVaR optima need different policies, so the bound that they give is loose."""
    with pytest.warns(rsjax.RsjaxWarning, match="the bracket for wang:0.75 is"):
        solution = rsjax.solve(gamble(), "wang:0.75")
    assert solution.limit == "method"
    assert solution.upper - solution.lower > 0.1 * solution.value


def test_the_table_of_a_policy_for_value_at_risk_has_a_row_for_each_true_sum():
    rows = [(0, 0, 1, 0.5, 3.14159), (0, 0, 1, 0.5, 0), (1, 0, 2, 1, 1), (1, 1, 2, 0.9, 4.5), (1, 1, 2, 0.1, -np.e)]
    mdp = from_outcomes(*np.array(rows).T, horizon=2)
    solution = rsjax.solve(mdp, "var:0.06")
    table = rsjax.io.policy_table(mdp, solution.policy).query("step == 1")
    assert solution.rounded
    for so_far, action in {0: 1, 3.14159: 0}.items():
        assert table[table.reward_so_far_from.le(so_far) & table.reward_so_far_to.ge(so_far)].action.item() == action


def test_a_subclass_that_overrides_the_value_is_not_planned_as_its_base_class():
    class Hopeful(risk.CVaR):
        def value(self, atoms, probs):
            return atoms @ probs

    solution = rsjax.solve(gamble(), Hopeful(0.1))
    assert (solution.value, solution.upper) == (pytest.approx(3), None)


def test_a_new_solver_needs_one_class_and_one_entry(monkeypatch):
    class NoChoice(solvers.Solver):
        method = "the only policy"

        def accepts(self):
            return self.mdp.num_actions == 1

        def find(self):
            return Found.exact(self.mdp, self.request.neutral_answer().policy, self.risk)

    monkeypatch.setattr(solvers, "SOLVERS", [NoChoice, *solvers.SOLVERS])
    coin = from_arrays([[[1.0]]], [0, 1], reward_probs=[[[0.5, 0.5]]], horizon=2)
    solution = rsjax.solve(coin, "power:2")
    assert (solution.method, solution.exact, solution.value) == ("the only policy", True, pytest.approx(0.625))
    assert rsjax.solve(gamble(), "mean").method == "a recursion over states"


def test_no_solver_certifies_an_optimum_once_an_action_that_the_measure_may_need_is_removed(monkeypatch):
    class Sure(solvers.Solver):
        method = "a guess"

        def accepts(self):
            return True

        def find(self):
            return Found.exact(self.mdp, self.request.neutral_answer().policy, self.risk)

    monkeypatch.setattr(solvers, "SOLVERS", [Sure])
    mdp = from_outcomes([0] * 3, [0, 1, 2], [0] * 3, [1] * 3, [1.13, np.pi, -1e12], horizon=1)
    assert rsjax.solve(mdp, risk.ExpectedUtility(lambda z: z**2)).upper is None

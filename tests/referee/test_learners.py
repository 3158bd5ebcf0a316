"""What learners keep of true rewards, how they plan on them, and the policies that they hand over."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import rsjax
from rsjax import agents, hypotheses, io, operators, risk
from rsjax.mdp import GridPolicy
from rsjax.mdp.unrounded import for_learners
from rsjax.operators.outcomes import RealWeights
from rsjax.sweep import program
from rsjax.sweep.arguments import SweepRequest
from rsjax.sweep.cells import prepare_sweep
from tests.agents.test_contracts import TABLE
from tests.bellman import models
from tests.bellman.brute_force import all_laws, played_law
from tests.referee.problems import law_by_paths, one_state, stationary, with_classes
from tests.risk import definitions


def late_regret(results):
    regret = results.cumulative_regret.isel(problem=0, risk=0)
    return (regret.diff("episode")[..., -1] / regret.episode.diff("episode")[-1]).values


def true_model(mdp):
    task = agents.Task.of(for_learners(rsjax.Problem(mdp)))
    return task, RealWeights._for(task, mdp.probability, mdp.next_state, mdp.reward)


@pytest.mark.parametrize("tau", [0.02, 0.3, 1.0])
@pytest.mark.usefixtures("quick_compile", "backend")
@pytest.mark.slow
def test_the_grid_finds_the_best_cvar_of_a_known_model(tau):
    for mdp in map(stationary, range(3)):
        shortfall = operators.backward_induction(*true_model(mdp), tau=tau)
        returns, probs = law_by_paths(mdp, shortfall.greedy(operators.best_threshold(shortfall, tau)))
        best, spacing = definitions.cvar(*all_laws(mdp), tau).max(), 1 / float(shortfall.policy.density)
        assert spacing < 0.04 * np.ptp(returns)
        assert best - spacing <= definitions.cvar(returns[None], np.float64(probs)[None], tau).item() <= best + 1e-5
        assert shortfall.cvar(tau) == pytest.approx(best, abs=3 * spacing)


def test_the_task_tells_nothing_of_the_true_model_but_the_range_of_its_rewards():
    first, second = (
        agents.Task.of(
            for_learners(rsjax.Problem(one_state([(p, 0), (1 - p, 9.9)], [(1, cost)], horizon=9, discount=0.9)))
        )
        for p, cost in [(0.1, np.pi), (0.8, np.e)]
    )
    assert jax.tree.structure(first) == jax.tree.structure(second)


@pytest.mark.parametrize("features", [None, np.eye(6).reshape(3, 2, 6) + 1e-9])
@pytest.mark.usefixtures("quick_compile")
@pytest.mark.slow
def test_pooled_statistics_hold_the_true_outcomes_under_a_discount(features):
    problem = for_learners(rsjax.Problem(stationary(0, horizon=30, discount=0.5), features))
    mdp, task = problem.mdp, agents.Task.of(problem)
    policy = rsjax.TablePolicy.markov(np.broadcast_to(mdp.allowed / mdp.allowed.sum(-1, keepdims=True), (30, 3, 2)))

    def add(fit, key):
        return fit.add(task, features, rsjax.mdp.rollout(mdp, policy, key)), None

    fit = jax.lax.scan(
        add, operators.Ridge.empty(task, features, pooled=True), jax.random.split(jax.random.key(0), 999)
    )[0]
    assert set(np.unique(fit.model(features).reward)) - {0} == set(np.float32(mdp.reward[mdp.probability > 0]))
    q = operators.value_iteration(task, fit.model(features)).q[0]
    np.testing.assert_allclose(q, operators.value_iteration(*true_model(mdp)).q[0], atol=0.1)


@pytest.mark.parametrize(
    "agent",
    [
        agents.LinearCVaR(pooled=True),
        agents.CVaRUCBVI(bonus=0.003, pooled=True),
        agents.CVaRUCBVI(bonus=0.01, pooled=True, bound="bernstein"),
        agents.OptimisticMDP(bonus=0.03, pooled=True),
        agents.PosteriorSampling(pooled=True),
    ],
    ids=repr,
)
@pytest.mark.slow
def test_cvar_is_learned_under_a_discount(agent):
    """The best mean has a poor CVaR here."""
    mdp = one_state([(1, 1.3)], [(0.1, 9.7), (0.9, 0)], [(0.5, 0.9), (0.5, 2.9)], horizon=4, discount=0.9)
    results = rsjax.run(mdp, agents.Replan(agent, growth=1.05), "cvar:0.1", episodes=4000, seeds=2, record=1000)
    assert (late_regret(results) < 0.03 * results.optimum_lower.item()).all()


@pytest.mark.parametrize(
    "agent",
    [agents.LinearCVaR(bonus=0.5), agents.UCBVI(bonus=1e-8), agents.LSVIUCB(bonus=0.5), agents.RODI(bonus=1e-9)],
    ids=repr,
)
@pytest.mark.parametrize("measure", ["mean", "cvar:0.2"])
@pytest.mark.filterwarnings("ignore:.*cannot optimise:rsjax.RsjaxWarning")
@pytest.mark.usefixtures("quick_compile")
@pytest.mark.slow
def test_small_costs_are_told_apart_beside_a_huge_one(agent, measure):
    mdp = one_state([(1, 2)], [(1, 10**6)], [(1, 1)], horizon=5)
    results = rsjax.run(mdp, agent.replace(pooled=True), measure, episodes=400, seeds=1, record=100)
    assert late_regret(results) < 0.1


@pytest.mark.slow
def test_the_hope_of_an_untried_action_far_away_does_not_hide_the_threshold():
    """Its mean is large, and its chance too small to move the CVaR much."""
    task, model = true_model(mdp := models.put())
    untried = model.replace(weight=model.weight * (np.arange(mdp.num_states) > 28)[:, None, None])
    shortfall = operators.backward_induction(task, untried, tau=0.7)
    policy = jax.device_get(shortfall.greedy(operators.best_threshold(shortfall, 0.7)))
    assert rsjax.bellman.score(mdp, policy, "cvar:0.7").value > 0.99 * 6.5014


@pytest.mark.slow
def test_a_sure_small_cost_is_found_beside_a_gamble_with_a_better_mean():
    """The gamble's spread is thousands of times the difference between the two sure costs."""
    mdp = one_state([(1, 2.1)], [(1e-4, 5000.3), (1 - 1e-4, 0)], [(1, 1.2)], horizon=3)
    shortfall = operators.backward_induction(*true_model(mdp), tau=0.01)
    law = rsjax.evaluate(mdp, jax.device_get(shortfall.greedy(operators.best_threshold(shortfall, 0.01))))
    assert risk.CVaR(0.01)(law) == pytest.approx(3.6)


@pytest.mark.parametrize("agent", [agents.RSDisRLM(), agents.PosteriorSampling(prior="models")], ids=repr)
@pytest.mark.usefixtures("quick_compile")
@pytest.mark.slow
def test_a_class_tells_apart_models_that_differ_in_small_costs_beside_a_huge_one(agent):
    """A sure 1.5 beats an even chance of 0 or 2 in CVaR, and not in the mean."""
    mdps = [one_state([(0.5, 0), (0.5, 2)], [(1, cost)], [(1, 10**6)], horizon=1) for cost in (1.5, 0.5, 2.5)]
    for truth in mdps:
        problem = rsjax.Problem(truth, models=hypotheses.ModelClass.of(mdps))
        assert late_regret(rsjax.run(problem, agent, "cvar:0.3", episodes=40, seeds=2, record=20)).max() == 0


class ByLevel(agents.Agent):
    """An agent that indexes everything by the lattice, as one may that was written for whole rewards."""

    def init(self, context, key):
        return operators.Counts.empty(context.task)

    def plan(self, context, counts, key):
        task, model, tables = context.task, counts.model(), []
        value = jnp.broadcast_to(jnp.minimum(task.lattice.atoms, 1.0), (task.num_states, task.lattice.size))
        for step in reversed(range(task.horizon)):
            q = (
                operators.expectation(model.at(step), value, task.lattice.size)
                + 9.0 * (counts.visits()[step] < 20)[..., None]
            )
            q = jnp.where(task.allowed[0][..., None], q, -jnp.inf)
            value, tables = q.max(1), [q.argmax(1), *tables]
        return agents.Decision(rsjax.TablePolicy.from_levels(jnp.stack(tables), task.lattice, task.num_actions))

    def update(self, context, counts, decision, trajectory, key):
        return counts.add(context.task, trajectory)


@pytest.mark.usefixtures("quick_compile")
@pytest.mark.slow
def test_an_agent_that_is_written_on_the_lattice_still_learns_and_its_policy_is_kept(tmp_path):
    mdp, measure = stationary(4), risk.ExpectedUtility(lambda x: jnp.minimum(x, 1.0))
    agent = agents.Replan(ByLevel(), growth=1.05)
    results = rsjax.run(mdp, agent, measure, episodes=2000, seeds=1, record=500, out=tmp_path, keep_policies=True)
    laws, kept = all_laws(mdp), played_law(mdp, rsjax.sweep.open_policy(tmp_path))
    values = (np.minimum(laws[0], 1) * laws[1]).sum(1)
    assert late_regret(results) < 0.05 * np.ptp(values)
    assert (np.minimum(kept[0], 1) * kept[1]).sum() > values.max() - 0.05 * np.ptp(values)


@pytest.mark.usefixtures("quick_compile")
def test_a_kept_policy_is_played_scored_and_exported_on_the_true_rewards(tmp_path):
    mdp = stationary(7, sense="cost")
    rsjax.run(mdp, agents.LinearCVaR(), "cvar:0.3", episodes=200, seeds=1, out=tmp_path, keep_policies=True)
    policy = rsjax.sweep.open_policy(tmp_path)
    assert isinstance(policy, GridPolicy)
    (returns, probs), played = law_by_paths(mdp, policy), played_law(mdp, policy)
    value = -definitions.cvar(returns[None], np.float64(probs)[None], 0.3).item()
    assert -definitions.cvar(*played, 0.3).item() == pytest.approx(value)
    assert rsjax.bellman.score(mdp, policy, "cvar:0.3").value == pytest.approx(value)
    rows = io.policy_table(mdp, policy)
    np.testing.assert_allclose(rows.groupby("step").visit_probability.sum(), 1)
    for row in rows[rows.visit_probability > 0].itertuples():
        assert policy.action_probs(row.step, row.state, -(row.cost_so_far_from + row.cost_so_far_to) / 2)[row.action]


@pytest.mark.usefixtures("quick_compile")
@pytest.mark.slow
def test_a_sweep_on_true_rewards_resumes_to_the_numbers_of_an_unbroken_one(tmp_path):
    def run(episodes, **options):
        agent = agents.Replan(agents.LinearCVaR(pooled=True), growth=1.3)
        return rsjax.run(stationary(0, horizon=12), agent, "cvar:0.3", episodes=episodes, seeds=2, record=10, **options)

    run(30, out=tmp_path)
    resumed, unbroken = run(60, out=tmp_path), run(60)
    assert (unbroken.regret_error > 0).all()
    for name in "cumulative_regret", "regret_error":
        np.testing.assert_array_equal(resumed[name], unbroken[name])


@pytest.mark.parametrize("name", TABLE)
@pytest.mark.filterwarnings("ignore:.*not Bellman complete:rsjax.RsjaxWarning")
@pytest.mark.usefixtures("quick_compile")
@pytest.mark.slow
def test_it_lowers_for_cuda_on_true_rewards(name):
    problem = with_classes(0) if name.startswith("rs-") or name.endswith("models") else stationary(0, horizon=12)
    job = prepare_sweep(SweepRequest(problem, *TABLE[name], episodes=10, seeds=2)).jobs[0]
    batch, bounds = job.batch([(0, 0, 0, 0)], 2), (np.zeros(program.STOPS + 1, np.int32), np.int32(0), np.int32(0))
    traced = program.advance.trace(
        job.options, job.shared, batch, jax.eval_shape(program.begin, job.shared, batch), *bounds
    )
    assert not re.search(
        "custom_call @rsjax|callback|infeed|outfeed|lapack", traced.lower(lowering_platforms=("cuda",)).as_text()
    )

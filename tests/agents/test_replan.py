"""`Replan` against a plain loop that plans when its rule says so."""

import collections
import fractions

import jax
import numpy as np
import pytest

import rsjax
from rsjax import Grid, InputError, agents, envs, risk
from rsjax.agents import Context, Replan, Task
from rsjax.core.numerics import to_device
from rsjax.core.xla.compiling import compile_for
from rsjax.mdp import rollout
from rsjax.sweep import loop, program
from rsjax.sweep.arguments import SweepRequest
from rsjax.sweep.cells import prepare_sweep
from tests.agents import test_contracts
from tests.agents.replay import awkward
from tests.backends import using
from tests.neural.test_learning import CashOut
from tests.operators.problems import SIZES, random_problem

pytestmark = pytest.mark.usefixtures("quick_compile")

CVAR, KEY = risk.CVaR(0.4), jax.random.key(3)


def plain_loop(problem, agent, episodes, summary, grown):
    """Each episode's regret, and whether it planned: it does if ``grown(summary now, summary at the last plan)``."""
    task, mdp = Task.of(problem), problem.mdp
    context = to_device(Context(task, CVAR, agent.prepare(task, CVAR)))
    plan, update, play = jax.jit(agent.plan), jax.jit(agent.update), jax.jit(rollout)
    state, history, last, rows = agent.init(context, None), [], None, []
    for episode in range(episodes):
        if due := last is None or grown(summary(history), last):
            decision, last = plan(context, state, None), summary(history)
            regret = rsjax.bellman.plan(mdp, CVAR).value - CVAR(rsjax.evaluate(mdp, decision.policy))
        played = play(mdp, decision.policy, loop.stream(KEY, loop.WORLD_STREAM, episode))
        history.append(list(enumerate(zip(played.observation.tolist(), played.action.tolist(), strict=False))))
        state = update(context, state, decision, played, None)
        rows.append((regret, due))
    return np.array(rows, float).T


def assert_follows(problem, agent, rule, summary, grown, episodes=120):
    with jax.enable_x64(True):
        regret, planned = plain_loop(problem, agent, episodes, summary, grown)
        run = rsjax.simulate(problem, Replan(agent, **rule, leap=False), CVAR, KEY, episodes=episodes)
    np.testing.assert_array_equal(run.diagnostics["plans"], planned.cumsum())
    np.testing.assert_allclose(run.cumulative_regret, regret.cumsum(), atol=1e-9)
    assert len(set(regret.round(6))) > 2
    assert planned.sum() < 0.8 * episodes


@pytest.mark.slow
def test_it_plans_when_the_episodes_have_grown(backend):
    problem, agent = awkward(states=6, outcomes=2, horizon=4), agents.LinearCVaR(bonus=0.3)
    assert_follows(problem, agent, {"growth": 1.1}, len, lambda now, then: now >= fractions.Fraction(11, 10) * then)


@pytest.mark.parametrize("pooled", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_it_plans_when_a_count_has_doubled(pooled):
    def visits(history):
        return collections.Counter((step * (not pooled), pair) for episode in history for step, pair in episode)

    def doubled(now, then):
        return any(count >= 2 * then[pair] for pair, count in now.items())

    problem, agent = awkward(states=4, outcomes=3), agents.LinearCVaR(bonus=0.5, pooled=pooled)
    assert_follows(problem, agent, {"rule": "doubling"}, visits, doubled)


@pytest.mark.slow
@pytest.mark.parametrize("pooled", [False, True])
def test_with_features_it_plans_when_a_determinant_has_doubled(pooled):
    problem = envs.random_linear(states=4, actions=3, dimension=3, horizon=3)

    def determinants(history):
        gram = np.tile(np.eye(9), (3, 1, 1))
        for step, pair in (visit for episode in history for visit in episode):
            psi = np.kron(problem.features[pair], problem.features[pair])
            gram[step * (not pooled)] += np.outer(psi, psi)
        return np.linalg.det(gram)

    agent = agents.LinearCVaR(bonus=0.5, pooled=pooled)
    assert_follows(problem, agent, {"rule": "doubling"}, determinants, lambda now, then: (now >= 2 * then).any())


@pytest.mark.slow
@pytest.mark.parametrize("name", ["lsvi-ucb", "rs-disrl-m", "rs-disrl-low-rank", "rs-disrl-v", "posterior-sampling"])
def test_a_growth_of_1_is_the_agent_itself(name):
    agent, measure = test_contracts.TABLE[name]
    with jax.enable_x64(True):
        alone, wrapped = (
            jax.device_get(rsjax.simulate(test_contracts.problem(), learner, measure, KEY, episodes=60))
            for learner in (agent, Replan(agent, growth=1))
        )
    assert wrapped.diagnostics.pop("plans")[-1] == 60
    jax.tree.map(
        lambda ours, theirs: np.testing.assert_allclose(ours, theirs, atol=1e-9),
        *((run.cumulative_regret, run.diagnostics, run.policy) for run in (wrapped, alone)),
    )


@pytest.mark.slow
@pytest.mark.parametrize("name", ["rs-disrl-low-rank", "uniform", "neural-disrl"])
def test_the_regret_of_an_episode_changes_only_with_a_plan(name):
    agent, measure = test_contracts.TABLE[name]
    run = rsjax.simulate(test_contracts.problem(), Replan(agent, rule="doubling"), measure, KEY, episodes=100)
    changed = np.abs(np.diff(run.cumulative_regret, 2)) > 1e-4
    assert not (changed & (np.diff(run.diagnostics["plans"])[1:] == 0)).any()
    assert 5 < run.diagnostics["plans"][-1] < 60


def computations_with(text, marker):
    """The names of the computations of a compiled program that hold a line with `marker`."""
    return {body.split()[0] for body in text.split("\n\n") if marker in body}


@pytest.mark.slow
@pytest.mark.usefixtures("kernels")
@pytest.mark.parametrize(("width", "runs_last"), [(1, False), (3, False), (3, True)])
def test_the_compiler_leaves_planning_and_scoring_out_of_the_ordinary_episode(width, runs_last):
    problem = random_problem(0, **SIZES["wide"])
    with using("native"):
        job = prepare_sweep(
            SweepRequest(problem, Replan(agents.UCBVI(), leap=False), "mean", episodes=9, seeds=1)
        ).jobs[0]
        batch = job.batch([(0, 0, 0, 0)], width)
        arguments = job.shared, batch, jax.eval_shape(program.begin, job.shared, batch)
        text = compile_for(program.lower(program.ProgramOptions(runs_last, 0), *arguments), "cpu").as_text()
    places = [computations_with(text, f'target="rsjax_{kernel}"') for kernel in ("rollout", "markov", "push")]
    assert [len(place) for place in places] == [1, 1, 1]
    assert len(set.union(*places)) == 3


@pytest.mark.slow
def test_without_a_table_the_doubling_rule_counts_episodes():
    agent = Replan(agents.Uniform(), rule="doubling")
    assert rsjax.simulate(CashOut(), agent, CVAR, KEY, episodes=40).state.plan.episode == 32


@pytest.mark.slow
def test_a_sweep_names_the_rule_batches_the_runs_and_can_be_extended(tmp_path):
    grid = Grid(Replan(agents.LinearCVaR(bonus=0.1)), replan=[1.5, "doubling"])
    options = {"problems": envs.zero_mean(horizon=3), "agents": grid, "risks": CVAR, "seeds": 5, "dtype": "float64"}
    rsjax.run(**options, episodes=50, record=10, out=tmp_path)
    results = rsjax.run(**options, episodes=200, record=10, out=tmp_path)
    assert results.agent.values.tolist() == ["LinearCVaR[replan=1.5]", "LinearCVaR[replan=doubling]"]
    with jax.enable_x64(True):
        for row, rule in enumerate(grid.values["replan"]):
            run = rsjax.simulate(options["problems"], grid.agent.replace(replan=rule), CVAR, KEY, episodes=200)
            np.testing.assert_allclose(results.cumulative_regret[row, 0, 0, 3], run.cumulative_regret[9::10], atol=1e-9)
            np.testing.assert_array_equal(results.plans[row, 0, 0, 3], run.diagnostics["plans"][9::10])


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"growth": 0.99}, "growth is 0.99"),
        ({"growth": float("nan")}, "growth is nan"),
        ({"growth": [1.1, 1.2]}, "sweep it with a Grid"),
        ({"rule": "double"}, "Did you mean 'doubling'"),
        ({"rule": "doubling", "growth": 2}, "has no growth"),
        ({"agent": agents.LinearCVaR}, "give a learner"),
    ],
)
def test_bad_settings_are_refused(settings, message):
    with pytest.raises(InputError, match=message):
        Replan(**{"agent": agents.LinearCVaR()} | settings)


@pytest.mark.parametrize("agent", [agents.LinearCVaR, agents.LSVIUCB, agents.UCBVI])
def test_a_problem_that_changes_with_the_step_cannot_be_pooled(agent):
    problem = random_problem(0, **SIZES["per step"])
    with pytest.raises(InputError, match="changes with the step"):
        rsjax.run(problem, agent(pooled=True), "mean", episodes=10, seeds=1)

"""The counts, and the schedule of the played policy."""

import jax
import numpy as np
import pytest

import rsjax
from rsjax import InputError, envs, io, risk
from rsjax.agents import Context, NeuralDisRL, Task
from rsjax.agents.neural.agent import affordable_period, is_due
from rsjax.agents.neural.experience import Novelty, cell_of
from rsjax.mdp import Trajectory
from rsjax.sweep import program
from rsjax.sweep.arguments import SweepRequest
from rsjax.sweep.cells import prepare_sweep
from tests.neural import literal
from tests.neural.test_parts import ALLOWED, CONTEXT, MDP

pytestmark = pytest.mark.usefixtures("quick_compile")

TINY = NeuralDisRL(members=1, width=4, atoms=5, batch_size=4, capacity=64, train_every=2, updates=1)


def test_the_bonuses_are_those_of_optimistic_q_learning():
    rng, add, episodes = np.random.default_rng(0), jax.jit(Novelty.add), []
    counts = Novelty.empty(CONTEXT.task, 0.7, jax.random.key(0))
    for _ in range(40):
        states, length = rng.integers(0, 3, 4), rng.integers(1, 5)  # At 4 it meets the horizon.
        actions = np.array([rng.choice(np.flatnonzero(ALLOWED[state])) for state in states[:3]])
        counts = add(counts, Trajectory(states, actions, np.ones(3), np.ones(4), np.arange(1, 4) >= length), 0.7)
        episodes.append((states, actions[:length]))
        visits, bonuses = literal.optimistic_q_learning(episodes, np.stack([ALLOWED] * 3), 0.7)
        np.testing.assert_array_equal(counts.visits, visits)
        np.testing.assert_allclose(counts.bonuses, bonuses, rtol=1e-5)


def test_without_a_table_the_bonus_is_that_of_the_observations_cell_and_survives_saving(tmp_path):
    env, rng = envs.trading(), np.random.default_rng(0)
    context, agent = Context(Task.of(rsjax.Problem(env)), risk.CVaR(0.3)), TINY.replace(exploration=0.0)
    played = jax.jit(lambda key: agent.plan(context, agent.init(context, key), key).policy)(jax.random.key(0))
    bonuses, planes = 1e4 * rng.permuted(np.indices(played.bonuses.shape)[-1], axis=-1), np.asarray(played.planes)
    io.save_policy(tmp_path / "played.npz", played.replace(bonuses=bonuses.astype(np.float32)))
    policy, points = io.load_policy(tmp_path / "played.npz"), rng.uniform(-1, 1, (200, 2))
    cells = (points @ planes[:, :2].T + planes[:, 2] > 0) @ 2 ** np.arange(len(planes))
    assert len(set(cells)) > 10
    np.testing.assert_array_equal(jax.jit(jax.vmap(cell_of, (None, 0)))(planes, points), cells)
    assert [policy(3, point, 0.0) for point in points[:20]] == bonuses[3, cells[:20]].argmax(1).tolist()
    for name in ("bonuses", "planes"):
        with pytest.raises(InputError, match=f"{name} has shape"):
            policy.replace(**{name: getattr(policy, name)[:, 1:]})


def test_a_larger_table_is_scored_less_often():
    def period(problem, markov=False):
        return affordable_period(Task.of(rsjax.mdp.as_problem(problem).rounded()), markov, 320)

    large = envs.random_linear(states=50, actions=5, horizon=20, rewards=5)
    assert period(envs.trading()) == period(MDP) == 1 < period(large, markov=True) < 100 < period(large)
    assert np.flatnonzero(jax.vmap(lambda k: is_due(k, 50, 8))(np.arange(160))).tolist() == [0, 8, 16, 32, 50, 100, 150]


def test_regret_is_that_of_the_policy_played_which_changes_only_on_schedule():
    mdp, measure, agent = envs.history_matters(), risk.Mean(), TINY.replace(refresh_every=5, exploration=0.5)
    job = prepare_sweep(SweepRequest(mdp, agent, measure, episodes=16, seeds=1)).jobs[0]
    batch, one = job.batch([(0, 0, 0, 0)], 1), np.int32(1)
    carry, best = program.begin(job.shared, batch), rsjax.bellman.plan(mdp, measure).value
    gaps = []
    for episode in range(16):
        gaps.append(best - measure(rsjax.evaluate(mdp, jax.tree.map(lambda x: np.asarray(x)[0], carry.state.played))))
        bounds = np.array([episode] + [episode + 1] * program.STOPS, np.int32)
        carry = program.advance(job.options, job.shared, batch, carry, bounds, one, one)[0]
        assert carry.summed["cumulative_regret"].total.item() == pytest.approx(sum(gaps), rel=1e-5)
    assert (np.flatnonzero(np.diff(gaps)) + 1).tolist() == [2, 4, 5, 10, 15]

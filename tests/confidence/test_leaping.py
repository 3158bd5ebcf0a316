"""`update_many` on the counts of some episodes is `update` on each in turn, and keeps its digits at 10¹⁵ episodes."""

import decimal
import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy

import rsjax
from rsjax import Problem, agents, envs, hypotheses, risk
from rsjax.agents import Context, Task
from rsjax.core.numerics import Sum, member, to_device, to_host
from rsjax.mdp import Visits, from_arrays, rollout
from rsjax.operators.statistics.finite import Losses
from rsjax.operators.statistics.transitions import sum_over_draws

pytestmark = pytest.mark.usefixtures("quick_compile")

CVAR, KEY, EPISODES = risk.CVaR(0.4), jax.random.key(0), 80
SIZES = {"states": 2, "actions": 2, "horizon": 3, "rewards": 2}
slow = functools.partial(pytest.param, marks=pytest.mark.slow)


def counted(played, mdp, by_level):
    """The `Visits` of a stack of trajectories. Each outcome that occurred anywhere has a column."""
    paid = played.reward * 0 if played.paid is None else played.paid
    outcomes = np.stack([played.observation[:, 1:], played.shift, paid], -1)
    listed, column = np.unique(outcomes.reshape(-1, 3), axis=0, return_inverse=True)
    count = np.zeros((mdp.horizon, mdp.num_states, mdp.num_actions, len(listed), mdp.lattice.levels[-2]))
    cells = np.arange(mdp.horizon), played.observation[:, :-1], played.action
    np.add.at(count, (*cells, column.reshape(paid.shape), played.level[:, :-1]), 1)
    state, shift, paid = (np.where(count.any(-1), part, 0) for part in listed.T)
    paid, levels = None if played.paid is None else paid, count if by_level else None
    return Visits(len(outcomes) * 1.0, count.sum(-1), state.astype(np.int32), shift.astype(np.int32), paid, levels)


def learner(problem, agent, measure=CVAR):
    agent = agent.resolve(task := Task.of(problem), measure, 100)
    prepared = agent.prepare(task, measure)
    return agent, to_device(Context(task, measure, prepared))


def plain(state):
    """A state's numbers, without the rounding errors of its sums and the common offset of its losses."""

    def simple(part):
        return (
            part.total if isinstance(part, Sum) else (part.excess, part.refuted) if isinstance(part, Losses) else part
        )

    return to_host(jax.tree.map(simple, state, is_leaf=lambda part: isinstance(part, Sum | Losses)))


def models(**options):
    return envs.random_models(seed=1, models=6, **SIZES, **options)


def values(greedy):
    problem = envs.random_models(seed=3, models=2, **SIZES, known_rewards=False)
    if greedy:
        return Problem(problem.mdp, values=hypotheses.greedy_closure(problem.models, CVAR))
    utilities = np.random.default_rng(0).normal(size=(2, 3, 2, 3, 2))
    policies = hypotheses.softmax_policies(problem.mdp, utilities)
    return Problem(problem.mdp, values=hypotheses.closure_values(problem.models, policies), policies=policies)


def bandit(*chances):
    return from_arrays(np.ones((1, len(chances), 1)), [0, 1, 2], reward_probs=[chances], horizon=1)


def refuted():
    """No model allows the reward 2."""
    wrong = hypotheses.ModelClass.of([bandit([0.5, 0.5, 0]), bandit([0.3, 0.7, 0])])
    return Problem(bandit([0.4, 0.5, 0.1]), models=wrong)


@pytest.mark.parametrize(
    ("build", "agent", "measure"),
    [
        pytest.param(refuted, agents.RSDisRLM(), CVAR, id="refuted"),
        pytest.param(lambda: models(known_rewards=False), agents.RSDisRLM("lsr", 0.3), CVAR, id="lsr"),
        slow(lambda: models(discount=0.9), agents.RSDisRLM(), CVAR, id="mle, true rewards"),
        slow(lambda: models(discount=0.5), agents.RSDisRLM("lsr", 0.3), CVAR, id="lsr, shared rewards"),
        slow(models, agents.RSDisRLLowRank(), CVAR, id="low rank"),
        slow(lambda: envs.random_mixture(bases=3, **SIZES), agents.RSDisRLM("lsr"), CVAR, id="ellipsoid"),
        slow(lambda: values(False), agents.RSDisRLV("lsr", 0.3), CVAR, id="values"),
        slow(lambda: values(True), agents.RSDisRLV("lsr", 0.3), CVAR, id="greedy"),
    ],
)
def test_the_counts_of_some_episodes_update_as_the_episodes_do(build, agent, measure):
    problem = build()
    with jax.enable_x64():
        agent, context = learner(problem, agent, measure)

        @jax.jit
        def one_by_one(state, key):
            decision = agent.plan(context, state, key)

            def episode(state, key):
                play = functools.partial(rollout, problem.mdp)
                if decision.executed is None:
                    played = play(decision.policy, key)
                else:
                    played = jax.vmap(play)(decision.executed, jax.random.split(key, problem.mdp.horizon))
                return agent.update(context, state, decision, played, key), played

            return decision, *jax.lax.scan(episode, state, jax.random.split(key, EPISODES))

        state, leap, levels = agent.init(context, KEY), jax.jit(agent.update_many), agent.needs_levels(context)
        for key in jax.random.split(KEY):  # The second plan has a smaller set.
            decision, expected, played = one_by_one(state, key)
            if decision.executed is None:
                visits = counted(to_host(played), problem.mdp, levels)
            else:
                each = [
                    counted(jax.tree.map(lambda a, h=h: a[:, h], to_host(played)), problem.mdp, levels)
                    for h in range(3)
                ]
                visits = jax.tree.map(lambda *parts: np.stack(parts), *each)
            found = leap(context, state, decision, visits, key)
            jax.tree.map(functools.partial(np.testing.assert_allclose, atol=1e-9), *map(comparable, (found, expected)))
            state = expected


def comparable(state):
    """Leave out what is only one of many ways to store the same fit."""
    if hasattr(state, "root"):
        return plain((state.theta, state.root.total @ state.root.total.mT, state.log_det))
    return plain((state.losses, state.distance) if hasattr(state, "gram") else state)

"""M-Est-LSR on a linear mixture, against a literal fit, a fine grid and the planners."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import rsjax
from rsjax import agents, envs, hypotheses, risk
from rsjax.agents import Context, Task
from rsjax.mdp import from_arrays, rollout
from rsjax.operators.statistics.ridge import MixtureFit

pytestmark = pytest.mark.usefixtures("quick_compile")

HORIZON, WEIGHTS = 3, np.sqrt([2, 3, 5]) / np.sqrt([2, 3, 5]).sum()
RANDOM = np.random.default_rng(0)
MOVES, PAYS = RANDOM.dirichlet([0.5, 0.5], (2, 3, 2, 2))
KERNELS = MOVES[..., :, None] * PAYS[..., None, :]  # [base, state, action, next state, reward]
BASES = [from_arrays(to, [0, 1], reward_probs=pay, horizon=HORIZON) for to, pay in zip(MOVES, PAYS, strict=True)]
OCE = risk.OCE(lambda x: jnp.where(x < 0, x - x**2, x / 2))
MEASURES = [risk.Mean(), risk.CVaR(0.3), risk.MeanCVaR(0.2, 0.6), risk.Entropic(1.5), risk.Entropic(-1.0), OCE]


def learner(problem, measure, radius):
    agent = agents.RSDisRLM("lsr", radius=radius).resolve(task := Task.of(problem), measure, 100)
    return agent, Context(task, measure, agent.prepare(task, measure))


def fit_of(history):
    """θ̂ and Λ, by ridge regression on all of the pairs (x, y)."""
    x, y = np.reshape([x for x, _ in history], (-1, 3)), np.array([y for _, y in history])
    design = np.vstack([x - x.mean(1, keepdims=True), np.eye(3)])
    return 1 / 3 + np.linalg.lstsq(design, np.r_[y - x.mean(1), 0, 0, 0], rcond=None)[0], design.T @ design


def extended_values(last, fits, radius):
    """V[h][s, y] of extended value iteration, which minimises the expectation of ``last(return)``."""
    values = [np.tile(last(np.arange(HORIZON + 1.0)), (2, 1))]
    for step, (theta, gram) in reversed(list(enumerate(fits))):
        q = np.zeros((2, step + 1, 2))
        for state, so_far, action in np.ndindex(q.shape):
            x = (KERNELS[:, state, action] * values[0][:, so_far : so_far + 2]).sum((1, 2))
            centred = x - x.mean()
            bonus = np.sqrt(radius * centred @ np.linalg.solve(gram, centred))
            q[state, so_far, action] = np.clip(theta @ x - bonus, x.min(), x.max())
        values.insert(0, q.min(2))
    return values


def literal_plan(measure, fits, radius):
    if isinstance(measure, risk.Entropic):
        values = extended_values(lambda z: np.exp(-measure.aversion * z), fits, radius)
        return -np.log(values[0][0, 0]) / measure.aversion, values
    tables = {b: extended_values(lambda z, b=b: np.maximum(b - z, 0), fits, radius) for b in range(HORIZON + 1)}
    return max(((b - values[0][0, 0] / measure.tau, values) for b, values in tables.items()), key=lambda pair: pair[0])


@pytest.mark.parametrize(
    ("measure", "shared"), [(risk.CVaR(0.4), True), pytest.param(risk.Entropic(0.7), False, marks=pytest.mark.slow)]
)
def test_the_ellipsoid_is_a_least_squares_fit_to_the_whole_history(measure, shared):
    mixture, radius = hypotheses.linear_mixture(BASES, shared=shared), 0.05
    problem, histories = rsjax.Problem(mixture.model(WEIGHTS), models=mixture), [[] for _ in range(HORIZON)]
    histories = histories[:1] * HORIZON if shared else histories
    with jax.enable_x64():
        agent, context = learner(problem, measure, radius)

        @jax.jit
        def episode(state, key):
            decision = agent.plan(context, state, key)
            played = rollout(problem.mdp, decision.policy, key)
            return agent.update(context, state, decision, played, key), decision.note[0].value, played

        state = agent.init(context, jax.random.key(0))
        for key in jax.random.split(jax.random.key(0), 60):
            state, value, played = jax.device_get(episode(state, key))
            expected, values = literal_plan(measure, [fit_of(history) for history in histories], radius)
            assert value == pytest.approx(expected, abs=1e-9)
            states, rewards = played.observation, played.reward.astype(int)
            for step, so_far in enumerate(np.cumsum(rewards) - rewards):
                target = values[step + 1][:, so_far : so_far + 2]
                target = (target - target.min()) / (np.ptp(target) or 1)
                x = (KERNELS[:, states[step], played.action[step]] * target).sum((1, 2))
                histories[step].append((x, target[states[step + 1], rewards[step]]))
        for theta, root, log_det, history in zip(
            state.theta, state.root.total, state.log_det.total, histories, strict=False
        ):
            fitted, gram = fit_of(history)
            np.testing.assert_allclose(theta, fitted, atol=1e-9)
            np.testing.assert_allclose(root @ root.T @ gram, np.eye(3), atol=1e-9)
            assert log_det == pytest.approx(np.linalg.slogdet(gram)[1])


def optimistic_value(problem, measure, radius=0.1, state=None):
    agent, context = learner(problem, measure, radius)
    state = agent.init(context, jax.random.key(0)) if state is None else state
    plan = jax.jit(lambda state: agent.plan(context, state, jax.random.key(0)).note[0])(state)
    return float(plan.value), plan.policy


@functools.cache
def fine_grid():
    weights = np.array([(i, j, 40 - i - j) for i in range(41) for j in range(41 - i)]) / 40
    x = np.random.default_rng(1).random((40, 3))
    fit = MixtureFit.empty(1, 3).add(jnp.asarray(x), jnp.asarray(x @ WEIGHTS))
    inside = np.asarray(jax.vmap(fit.distance)(weights[:, None]))[:, 0] <= 0.1
    assert 50 < inside.sum() < len(weights) / 4
    return fit, hypotheses.mixture_models(BASES, weights=weights[inside])


@pytest.mark.slow
@pytest.mark.parametrize("measure", MEASURES, ids=lambda measure: measure.spec)
def test_the_optimistic_value_is_at_least_the_best_of_a_fine_grid_of_the_set(measure):
    fit, members = fine_grid()
    problem = rsjax.Problem(members[0], models=hypotheses.linear_mixture(BASES))
    values = np.asarray(hypotheses.optimal_plans(members, measure).values)
    assert values.max() - 1e-5 <= optimistic_value(problem, measure, state=fit)[0] <= values.max() + np.ptp(values)


@pytest.mark.slow
@pytest.mark.parametrize("measure", MEASURES[:2] + MEASURES[3:4] + [OCE], ids=lambda measure: measure.spec)
def test_with_one_base_it_is_solve(measure):
    """Costs, a discount, a random start, and a horizon that is scanned."""
    mdp = envs.queue(capacity=2, horizon=9, discount=0.9, resolution=0.25, start={0: 0.5, 2: 0.5}).mdp
    problem = rsjax.Problem(mdp, models=hypotheses.linear_mixture([mdp]))
    value, policy = optimistic_value(problem, measure)
    best = rsjax.bellman.plan(problem.mdp, measure).value
    assert value == pytest.approx(best, abs=1e-4)
    assert measure(rsjax.bellman.evaluate(problem.mdp, policy)) == pytest.approx(-best, abs=1e-4)


@pytest.mark.slow
def test_with_one_base_and_exact_rewards_it_is_solve():
    problem = rsjax.Problem(BASES[0], models=hypotheses.linear_mixture(BASES[:1]))
    for measure in MEASURES[1:3]:
        assert optimistic_value(problem, measure)[0] == pytest.approx(rsjax.solve(BASES[0], measure).value, abs=1e-5)


def test_the_penalties_of_rare_events_do_not_underflow_to_nan():
    x = jnp.array([1.2e-38, 1.3e-38, 1.25e-38], jnp.float32)
    lower, upper = jax.jit(MixtureFit.empty(1, 3).extremes)(0, x, jnp.ones(1))
    assert x.min() <= lower <= upper <= x.max()


@pytest.mark.slow
def test_an_oce_whose_best_threshold_is_a_kink_between_the_returns():
    kinked = risk.OCE(lambda x: jnp.minimum(jnp.minimum(x, 0), 4 * x + 2.4))
    mdp = from_arrays([[[1.0], [1.0]]], [0, 1, 2], reward_probs=[[[0.2, 0.44, 0.36], [0.2, 0.09, 0.71]]], horizon=1)
    value, policy = optimistic_value(rsjax.Problem(mdp, models=hypotheses.linear_mixture([mdp])), kinked)
    best = rsjax.solve(mdp, kinked).value
    assert (value, kinked(rsjax.bellman.evaluate(mdp, policy))) == pytest.approx((best, best), abs=1e-5)


def test_rounding_does_not_cost_a_strong_seeker_of_risk_its_optimism():
    bases = [from_arrays([[[1.0]]], [0, 1, 2], reward_probs=[[distribution]], horizon=1) for distribution in np.eye(3)]
    fit = MixtureFit.empty(1, 3)
    fit = fit.replace(weight=fit.weight.add(jnp.array([0, 1, 0])[None, :, None] - 1 / 3))
    problem = rsjax.Problem(bases[1], models=hypotheses.linear_mixture(bases))
    assert 1 <= optimistic_value(problem, risk.Entropic(-30), 0.0, fit)[0] <= 2

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import rsjax
from rsjax import agents, envs, risk
from rsjax.core.xla.batch_last import vmap_last
from rsjax.core.xla.compiling import compile_for
from rsjax.mdp import from_outcomes
from rsjax.operators import Ridge, best_threshold
from tests.agents import literal
from tests.agents.replay import assert_same_q, awkward, by_budget, explore, history_of, learner, sizes_of


def with_features(problem, size):
    features = np.random.default_rng(0).normal(size=(problem.mdp.num_states, 2, size)) / size
    return problem.replace(features=features)


def few_outcomes():
    """Rewards span 13 lattice points, and only 4 (next state, reward) pairs occur."""
    rows = [(s, a, t, 0.5, r) for s in range(2) for a in range(2) for t, r in ((0, -6 * a), (1, 6 - 5 * s))]
    return rsjax.Problem(from_outcomes(*zip(*rows, strict=True), horizon=2))


PROBLEMS = {
    "dense": lambda: envs.zero_mean(horizon=3),
    "more features than pairs, scanned steps": lambda: with_features(awkward(states=3, outcomes=4, horizon=9), 5),
    "observed outcomes as columns": lambda: with_features(few_outcomes(), 2),
    "one-hot": lambda: awkward(states=3, outcomes=4),
    "one-hot, sparse": lambda: awkward(states=5, outcomes=2),
}


def features_of(problem):
    pairs = problem.mdp.num_states * 2
    return np.eye(pairs).reshape(-1, 2, pairs) if problem.features is None else problem.features


@pytest.mark.parametrize(
    ("name", "pooled"),
    [
        *(pytest.param(name, False, marks=[] if name == "dense" else pytest.mark.slow) for name in PROBLEMS),
        *((name, True) for name in list(PROBLEMS)[2:]),
    ],
)
@pytest.mark.usefixtures("quick_compile", "backend")
def test_linear_cvar_is_algorithm_10(name, pooled):
    problem, tau = PROBLEMS[name](), 0.3
    played, sizes = explore(problem, 60), sizes_of(problem, pooled)
    with jax.enable_x64(True):
        agent = agents.LinearCVaR(bonus=0.2, regulariser=0.5, pooled=pooled)
        plan = jax.jit(learner(problem, agent, risk.CVaR(tau), 60)[1])(played)
        expected = literal.algorithm_10(sizes, history_of(played), features_of(problem), 0.2, 0.5)
        plan, value, policy = jax.device_get((plan, plan.cvar(tau), plan.greedy(best_threshold(plan, tau))))
    assert_same_q(plan, expected, 1e-9)
    thresholds = -np.array(sizes.budgets(0))
    objective = thresholds - problem.mdp.start @ np.maximum(expected[0].min(1), 0) / tau
    assert value == pytest.approx(objective.max(), abs=1e-9)
    assert policy.offset[0] == objective.round(9).argmax()
    for step, (rule, q) in enumerate(zip((rule for block in policy.blocks for rule in block), expected, strict=True)):
        np.testing.assert_array_equal(by_budget(plan, step, q.shape[-1], rule), q.round(9).argmin(1))


@pytest.mark.parametrize("pooled", [False, True])
@pytest.mark.parametrize("name", ["dense", "observed outcomes as columns", "one-hot, sparse"])
@pytest.mark.usefixtures("quick_compile", "backend")
def test_lsvi_ucb_is_its_rule(name, pooled):
    problem = PROBLEMS[name]()
    if pooled and not problem.mdp.stationary:
        problem = with_features(awkward(states=3, outcomes=4), 3)
    played = explore(problem, 60)
    with jax.enable_x64(True):
        plan = jax.jit(learner(problem, agents.LSVIUCB(bonus=0.7, pooled=pooled), risk.Mean(), 60)[1])(played)
    expected = literal.lsvi_ucb(sizes_of(problem, pooled), history_of(played), features_of(problem), 0.7, 1)
    assert_same_q(plan, expected, 1e-9)


@pytest.mark.slow
@pytest.mark.usefixtures("full_compile")
def test_a_production_batch_is_algorithm_10_in_every_run():
    """Float32, the run axis last, and more rows than the 32,768 at which jaxlib 0.10.2 miscompiles."""
    problem = envs.zero_mean()
    played = explore(problem, 1024, 12)
    estimate = learner(problem, agents.LinearCVaR(bonus=0.1), risk.CVaR(0.2), 12)[1]
    lanes = jax.tree.map(lambda leaf: np.moveaxis(leaf, 0, -1), played)
    batched = jax.jit(lambda lanes: vmap_last(lambda _, run: estimate(run), None, lanes))
    found = jax.device_get(compile_for(batched.lower(lanes), jax.default_backend())(lanes))
    for run in range(1024):
        history = history_of(jax.tree.map(lambda leaf, run=run: leaf[run], played))
        expected = literal.algorithm_10(sizes_of(problem), history, problem.features, 0.1, 1)
        assert_same_q(jax.tree.map(lambda leaf, run=run: leaf[..., run], found), expected, 2e-5)


@pytest.mark.usefixtures("full_compile")
def test_the_installed_jaxlib_sums_batched_squares_rightly():
    """jax#39103: this is the form of the bonus, and jaxlib 0.10.2 gets half of the rows wrong."""
    generator = np.random.default_rng(0)
    root, rows = generator.normal(size=(3, 3)), generator.normal(size=(32_769, 3))
    with jax.enable_x64(True):
        found = jax.jit(jax.vmap(lambda row: jnp.sum((jnp.asarray(root) @ row) ** 2)))(rows)
        np.testing.assert_allclose(found, ((rows @ root.T) ** 2).sum(1), rtol=1e-12)


@pytest.mark.slow
@pytest.mark.usefixtures("full_compile")
def test_regret_on_zero_mean_is_the_reference():
    expected, errors = np.array([79.3, 74.9, 81.4, 99.5]), np.array([2.2, 2.5, 4.3, 3.8])
    risks = [risk.CVaR(tau) for tau in (0.2, 0.3, 0.5, 0.7)]
    results = rsjax.run(envs.zero_mean(), agents.LinearCVaR(bonus=0.1), risks, episodes=2000, seeds=200)
    np.testing.assert_allclose(results.optimum_lower[0], [-1.4073347, -1.2605387, -0.7563232, -0.5402309], atol=1e-6)
    regret = results.cumulative_regret.isel(agent=0, problem=0, episode=-1).mean("seed").values
    assert (np.abs(regret - expected) < 4 * errors).all()


@pytest.mark.slow
@pytest.mark.usefixtures("full_compile")
def test_float32_ridge_stays_sound_after_a_million_nearly_collinear_episodes():
    problem = envs.zero_mean(horizon=1)
    task = agents.Task.of(problem)
    features = np.array([[[0.01, 0.13, 0.81], [0.81, 0.13, 0.01]]] * 3)
    played = explore(problem, 1000)
    played = played.replace(
        action=np.minimum(np.arange(1000), 1)[:, None]
    )  # Action 0 is rare, and one direction unseen.

    @jax.jit
    def fit():
        def sweep(_, ridge):
            return jax.lax.scan(lambda fit, one: (fit.add(task, jnp.asarray(features), one), None), ridge, played)[0]

        return jax.lax.fori_loop(0, 1000, sweep, Ridge.empty(task, features, 1.0))

    ridge, seen = fit(), features[0, played.action[:, 0]]
    inverse = np.linalg.inv(np.eye(3) + 1000 * seen.T @ seen)
    outcomes = np.eye(9)[played.observation[:, 1] * 3 + played.shift[:, 0]]
    exact = np.sqrt(np.einsum("ai,ij,aj->a", features[0], inverse, features[0]))
    np.testing.assert_allclose(ridge.norm(jnp.asarray(features))[0, 0], exact, rtol=1e-3)
    np.testing.assert_allclose(
        features[0] @ ridge.weight.total[0], features[0] @ inverse @ seen.T @ outcomes * 1000, atol=1e-4
    )


def test_the_theorems_bonus_is_about_144_on_the_papers_problem():
    agent = learner(envs.zero_mean(), agents.LinearCVaR(bonus="theory"), risk.CVaR(0.2), 2000)[0]
    assert agent.bonus == pytest.approx(4 * 6 * np.sqrt(3 * np.log(4 * 3 * 2000 / 0.05)))


def test_explicit_one_hot_features_take_the_diagonal_path():
    problem = awkward(states=3, outcomes=4)
    task = agents.Task.of(problem.replace(features=features_of(problem)))
    assert agents.LinearCVaR().prepare(task, risk.CVaR(0.5)) is None

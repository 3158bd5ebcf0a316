"""The samplers against exact distributions, the leap against brute force, and statistics of counts against episodes."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import stats

import rsjax
from rsjax import agents, operators, risk
from rsjax.mdp import TablePolicy, Visits, from_outcomes
from rsjax.mdp.unrounded import for_learners
from rsjax.operators import Ridge
from rsjax.operators.leap import leap
from rsjax.operators.statistics.ridge import MixtureFit
from rsjax.referee import referee_for
from tests.agents.replay import awkward, explore
from tests.backends import using
from tests.operators.problems import SIZES, random_policy, random_problem, slow_but
from tests.referee.problems import stationary

KEY = jax.random.key(0)
TRIALS = [
    (1e12, 1e-12),
    (1e12, 0.3),
    (1e15, 0.5),
    (1e15, 1.2e-14),
    (1e12, 1 - 2.0**-38),
    (25, 0.45),
    (30, 0.3),
    (1, 0.2),
]


@pytest.fixture(autouse=True)
def float64():
    with jax.enable_x64(True):
        yield


def assert_binomial(draws, n, p):
    """Bins reach tails of 10⁻⁴. SciPy's quantiles are slow for a huge variance, where the skew is below 10⁻⁵."""
    mean, variance = n * p, n * p * (1 - p)
    shares = np.array([1e-4, 1e-3, 1e-2, *np.arange(1, 20) / 20, 1 - 1e-2, 1 - 1e-3, 1 - 1e-4])
    edges = np.unique(np.floor(stats.norm.ppf(shares, mean, variance**0.5)).clip(0, n - 1))
    below = stats.norm.cdf(edges + 0.5, mean, variance**0.5) if variance > 1e10 else stats.binom.cdf(edges, n, p)
    seen = np.bincount(np.searchsorted(edges, draws), minlength=len(edges) + 1)
    assert stats.chisquare(seen, len(draws) * np.diff([0, *below, 1])).pvalue > 1e-3, (n, p)
    assert abs((draws - mean).mean()) < 4 * (variance / len(draws)) ** 0.5, (n, p)
    assert (draws == draws.round()).all()
    if variance > 1e10:  # The last digits are random too.
        assert stats.chisquare(np.bincount((draws % 16).astype(int))).pvalue > 1e-3, (n, p)


def test_binomial_draws_have_the_exact_distribution():
    for index, (n, p) in enumerate(TRIALS):
        assert_binomial(np.asarray(operators.binomial(jax.random.key(index), np.full(100_000, n, float), p)), n, p)


@pytest.mark.usefixtures("kernels")
def test_so_do_the_kernels():
    mdp, policy = from_outcomes([0, 0], [0, 0], [0, 0], [0.5, 0.5], [0, 1], horizon=1), TablePolicy.markov([[0]])

    def draw(n, p, key):
        return leap(mdp._with(probability=jnp.array([[[[p, 1 - p]]]])), policy, n, key, False).ravel()[0]

    with using("native"):
        draws = jax.jit(jax.vmap(draw, (None, None, 0)))
        for index, (n, p) in enumerate(TRIALS):
            assert_binomial(np.asarray(draws(float(n), p, jax.random.split(jax.random.key(index), 100_000))), n, p)


def test_a_multinomial_keeps_every_trial_and_its_rarest_category():
    probs = np.array([0.25, 1e-12, 0, 0.75 - 3e-12, 2e-12])
    draws = np.asarray(operators.multinomial(KEY, np.full(30_000, 1e12), probs))
    assert (draws.sum(1) == 1e12).all()
    assert not draws[:, 2].any()
    for category in (0, 1, 4):
        assert_binomial(draws[:, category], 1e12, probs[category])
    assert abs(np.corrcoef(draws[:, 1], draws[:, 4])[0, 1]) < 0.02


def occupancy(mdp, policy):
    """The chance of each (step, state, action, outcome, level), by plain loops."""
    found = np.zeros((mdp.horizon, *mdp.probability.shape[1:], mdp.lattice.levels[-2]))
    mass = {(state, 0): chance for state, chance in enumerate(mdp.start) if chance}
    for step in range(mdp.horizon):
        to, shift, chances = (table[step % len(table)] for table in (mdp.next_state, mdp.shift, mdp.probability))
        before, mass = mass, {}
        for (state, level), held in before.items():
            choice = policy._choose_by_level(step, state, level)
            part = held * (choice if policy.randomised else np.eye(mdp.num_actions)[choice])[:, None] * chances[state]
            found[step, state, ..., level] = part
            for action, outcome in np.argwhere(part):
                cell = to[state, action, outcome], level + shift[state, action, outcome]
                mass[cell] = mass.get(cell, 0) + part[action, outcome]
    return found


def assert_near(counts, n, chances):
    assert (np.abs(counts - n * chances) <= 5.5 * np.sqrt(n * chances) + 3 * (chances > 0)).all()


@pytest.mark.usefixtures("kernels", "quick_compile")
@pytest.mark.parametrize(
    ("size", "randomised", "by_level"),
    slow_but(
        [("ragged", False, False), ("per step", True, True), ("300 actions", False, True), ("one step", True, False)],
        ("ragged", False, False),
    ),
)
def test_the_back_ends_draw_alike_and_follow_the_occupancy(size, randomised, by_level):
    mdp = random_problem(0, **SIZES[size]).mdp
    policy = random_policy(mdp, 1, randomised=randomised)
    episodes, counts = np.array([1, 7, 300, 1e4, 1e6, 1e15]), {}
    for backend in ("jax", "native"):
        with using(backend):
            draw = jax.jit(jax.vmap(lambda n, key: leap(mdp, policy, n, key, by_level)))
            counts[backend] = np.asarray(draw(episodes, jax.random.split(KEY, 6)))
    np.testing.assert_array_equal(counts["jax"][:5], counts["native"][:5])
    assert (counts["native"].sum((2, 3, 4, 5)) == episodes[:, None]).all()
    chances = occupancy(mdp, policy)
    for drawn in counts.values():
        assert_near(drawn[5], 1e15, chances if by_level else chances.sum(-1, keepdims=True))


@pytest.mark.usefixtures("quick_compile")
@pytest.mark.parametrize(("horizon", "randomised", "by_level"), slow_but([(3, True, True), (14, False, False)]))
def test_on_true_rewards_a_leap_is_as_single_episodes(horizon, randomised, by_level, backend):
    """The longer horizon has too many sums to list, so its counter rounds at random."""
    original = rsjax.Problem(stationary(0, horizon=horizon))
    mdp, measure = for_learners(original).mdp, risk.CVaR(0.3)
    referee, optimum = referee_for(mdp).for_measure(measure, original.mdp, 10**9)
    referee, policy = referee._with_levels(), random_policy(mdp, 0, randomised=randomised, columns=400)
    assert referee.counter.exact == (horizon == 3)

    @jax.jit
    def both(referee):
        score = referee.score(measure, optimum, policy)._replace(stride=jnp.int32(referee.strides[0]))
        played = jax.vmap(lambda key: referee.rollout(policy, score, key))(jax.random.split(KEY, 40_000))
        return played, referee.leap(policy, score, 1e12, KEY, by_level).on_lattice()

    played, visits = jax.device_get(both(referee))
    shape = horizon, 3, 2, 3, mdp.lattice.span
    seen, leapt = np.zeros(shape), np.zeros(shape)
    np.add.at(
        seen, (range(horizon), played.observation[:, :-1], played.action, played.observation[:, 1:], played.shift), 1
    )
    np.add.at(leapt, (*np.indices(visits.count.shape, sparse=True)[:3], visits.next_state, visits.shift), visits.count)
    assert_near(seen, 40_000, leapt / 1e12)
    assert set(visits.paid[np.any(visits.count, 0, keepdims=True)]) == set(played.paid.ravel())
    if by_level:
        levels = np.zeros((horizon, 3, 2, visits.by_level.shape[-1]))
        np.add.at(levels, (range(horizon), played.observation[:, :-1], played.action, played.level[:, :-1]), 1)
        assert_near(levels, 40_000, visits.by_level.sum(3) / 1e12)


def as_visits(task, played):
    """Each transition gets a column of its own, so most outcomes are in several."""
    shape = task.horizon, task.num_states, task.num_actions, played.action.size
    tables = {"count": 1.0, "next_state": played.observation[:, 1:], "shift": played.shift, "paid": played.paid}
    where = range(task.horizon), played.observation[:, :-1], played.action, np.arange(shape[-1]).reshape(-1, shape[0])
    for name, values in tables.items():
        if values is not None:
            tables[name] = np.zeros(shape, np.result_type(values))
            tables[name][where] = values
            tables[name] = (
                tables[name] if name == "count" else tables[name].sum(0, keepdims=True, dtype=np.result_type(values))
            )
    return Visits(float(len(played.action)), **tables)


def few_outcomes():
    """Nine states, of which only two can follow a step."""
    rows = [(state, action, to, 0.5, (state + action) % 2 * 3) for state, action, to in np.ndindex(9, 2, 2)]
    return rsjax.Problem(from_outcomes(*zip(*rows, strict=True), horizon=3, start=np.full(9, 1 / 9)))


STATISTICS = {
    "dense counts": (lambda: awkward(states=3, outcomes=4), 0, True),
    "counts in slots": (lambda: awkward(states=9, outcomes=2), 0, False),
    "pooled true rewards": (lambda: rsjax.Problem(stationary(0)), 0, True),
    "a few features": (lambda: awkward(states=3, outcomes=4), 3, False),
    "features and slots": (few_outcomes, 8, True),
    "features and true rewards": (lambda: rsjax.Problem(stationary(0)), 7, False),
}


@pytest.mark.usefixtures("quick_compile")
@pytest.mark.parametrize("name", slow_but(list(STATISTICS), "counts in slots", "a few features"))
def test_adding_visits_is_adding_their_episodes(name, backend):
    make, size, pooled = STATISTICS[name]
    task = agents.Task.of(problem := for_learners(make()))
    features = np.random.default_rng(0).normal(size=(task.num_states, task.num_actions, size)) if size else None
    played = explore(problem, 12)
    halves = [as_visits(task, jax.tree.map(lambda leaf, part=part: leaf[part], played)) for part in np.s_[:2, 2:]]

    def summary(fit):
        """The bonuses, and the fitted mean of an arbitrary function of the outcome."""
        model = fit.model(features)
        outcome = jnp.cos(model.next_state + 1.7 * (model.shift if model.reward is None else model.reward))
        if features is None:
            return fit.norm(features), (model.weight * outcome).sum(-1) / model.divisor
        return fit.norm(features), (model.weight * outcome[..., None, :]).sum(-1)

    @jax.jit
    def both():
        empty = Ridge.empty(task, features, 0.3, pooled=pooled)
        one_by_one = jax.lax.scan(lambda fit, episode: (fit.add(task, features, episode), None), empty, played)[0]
        return summary(one_by_one), summary(empty.add(task, features, halves[0]).add(task, features, halves[1]))

    for ours, theirs in zip(*both(), strict=True):
        np.testing.assert_allclose(ours, theirs, atol=1e-10)
    slots = Ridge.empty(task, features).model(features).code is not None
    assert slots == ("slots" in name or "true rewards" in name)


@pytest.mark.usefixtures("quick_compile")
@pytest.mark.parametrize("bases", [3, pytest.param(8, marks=pytest.mark.slow)])
def test_a_regression_keeps_its_digits_when_a_count_jumps_to_10_to_the_15(bases):
    """One direction is never seen, one a few times, and one 10¹⁵ times. In the basis of those, Λ is diagonal."""
    basis = np.linalg.qr(np.c_[np.ones(bases), np.random.default_rng(0).normal(size=(bases, 2))])[0].T[1:]
    count, target = np.array([1e15, 5.0]), np.array([0.3, -0.2])
    fit = jax.jit(MixtureFit.add_many)(MixtureFit.empty(1, bases), basis[None], count[None], (count * target)[None])
    np.testing.assert_allclose(np.linalg.norm(basis @ fit.root.total[0], axis=1) ** -2, count + 1, rtol=1e-6)
    np.testing.assert_allclose(basis @ fit.weight.total[0, :, 0], target * count / (count + 1), rtol=1e-7)
    np.testing.assert_allclose(fit.log_det.total, np.log1p(count).sum(), rtol=1e-7)

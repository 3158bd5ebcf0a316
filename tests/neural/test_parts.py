"""The neural agent's parts, each against an independent computation. Nothing here trains."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy.special import softmax

import rsjax
from rsjax import Distribution, InputError, RsjaxWarning, envs, risk
from rsjax.agents import Context, NeuralDisRL, Task
from rsjax.agents.neural.agent import LOSSES, bellman_target
from rsjax.agents.neural.experience import TRIES, Replay, Transition
from rsjax.agents.neural.network import Support
from rsjax.agents.neural.policy import spectral_utility
from rsjax.mdp import Trajectory, from_arrays
from tests.neural import literal

pytestmark = pytest.mark.usefixtures("quick_compile")

AGENT = NeuralDisRL(members=3, width=8, capacity=8, exploration=1.0)
ALLOWED = np.array([[1, 1, 1], [0, 1, 1], [1, 0, 0]], bool)
MDP = from_arrays(np.full((3, 3, 3), 1 / 3), [[-1, 0, 2]] * 3, horizon=3, allowed=ALLOWED)
CONTEXT = Context(Task.of(rsjax.Problem(MDP)), risk.CVaR(0.3), episode=3)


@pytest.fixture(scope="module")
def state():
    return jax.jit(AGENT.init)(CONTEXT, jax.random.key(0))


@pytest.fixture(scope="module")
def policy(state):
    return jax.device_get(jax.jit(AGENT.final_policy)(CONTEXT, state, jax.random.key(0)))


def test_the_bellman_target_matches_a_literal_computation(policy):
    rng, count, atoms = np.random.default_rng(0), 60, literal.atoms_of(policy)
    step, following, surplus = rng.integers(-1, 3, count), rng.integers(0, 3, count), rng.uniform(-6, 1, count)
    reward = np.r_[-40, 40, 0, 2, -1, rng.uniform(-4, 4, count - 5)]
    last, unused = (step == 2) | (rng.random(count) < 0.2), np.zeros(count)
    transitions = Transition(step, unused, unused, unused, reward, following, last)
    targets = jax.jit(jax.vmap(bellman_target, (None, 0, 0)))(policy, transitions, surplus)
    chosen = set()
    for i, target in enumerate(targets):
        if last[i]:
            expected = literal.project(atoms, [reward[i]], [1.0])
        else:
            there = step[i] + 1, following[i], surplus[i] + reward[i]
            chosen.add(action := literal.least_shortfall(policy, *there))
            expected = literal.project(atoms, reward[i] + atoms, literal.distribution(policy, *there, action))
        np.testing.assert_allclose(target, expected.cumsum(), atol=1e-5)
    assert chosen == {0, 1, 2}


def test_the_threshold_is_chosen_from_the_distribution_before_the_start_state(policy):
    atoms = literal.atoms_of(policy)
    candidates = np.arange(atoms[0], atoms[-1] + 0.1, 0.25)
    values = [b - literal.distribution(policy, -1, 0, -b, 0) @ np.maximum(b - atoms, 0) / 0.3 for b in candidates]
    assert policy.threshold == candidates[np.argmax(values)]


def test_the_played_policy_is_the_most_optimistic_members_with_bonuses_and_random_allowed_actions(state):
    ensemble = state.ensemble.replace(value=jnp.array([0.0, 2.0, 1.0]), threshold=jnp.array([-1.0, 2.5, 0.0]))
    bonuses = np.random.default_rng(0).uniform(0, 6, (3, 3, 3)).astype(np.float32)
    state = state.replace(ensemble=ensemble, novelty=state.novelty.replace(bonuses=bonuses))
    played = jax.device_get(jax.jit(AGENT.plan)(CONTEXT, state, jax.random.key(0)).policy)
    np.testing.assert_array_equal(played.fitted, ensemble.averaged[1:2])
    swayed = False
    for step, (observation, exists) in itertools.product(range(3), enumerate(ALLOWED)):
        action = literal.least_shortfall(played, step, observation, -1 - 2.5, 0.3 * bonuses[step, observation])
        swayed |= action != literal.least_shortfall(played, step, observation, -1 - 2.5)
        expected = (np.eye(3)[action] + exists / exists.sum()) / 2
        np.testing.assert_allclose(played.action_probs(step, observation, -1.0), expected)
    assert swayed


def test_the_losses_are_cross_entropy_and_squared_cdf_error():
    logits, target = np.array([0.3, -1.0, 2.0]), np.array([0.2, 0.5, 0.3])
    losses = jax.jit(lambda *given: [LOSSES[name](*given) for name in ("mle", "lsr")])(logits, target.cumsum())
    expected = -target @ np.log(softmax(logits)), ((softmax(logits) - target).cumsum() ** 2).sum()
    np.testing.assert_allclose(losses, expected, rtol=1e-5)


@pytest.mark.parametrize("measure", [risk.CVaRMixture([0.1, 0.6], [0.7, 0.3]), risk.PowerSpectral(3)])
def test_a_spectral_utility_bounds_the_measure_from_below_and_touches_it(measure):
    """ρ(Z′) − ρ(Z) ≥ E u(Z′) − E u(Z) for every Z′, with equality to first order."""
    support, rng = Support(0.5, -3, 9), np.random.default_rng(0)
    distribution, *others = rng.dirichlet(np.ones(9), 20)
    table = jax.jit(spectral_utility, static_argnums=1)(measure, support, distribution)
    value = measure(Distribution(support.atoms, distribution))
    utilities = np.interp(support.atoms - value, support.surpluses, table)
    # Where the slope changes, the table is off by at most half a cell.
    slack = np.abs(np.diff(table, 2)).sum() / 2
    for other in others:
        assert measure(Distribution(support.atoms, other)) - value >= (other - distribution) @ utilities - slack
        change = (measure(Distribution(support.atoms, distribution + 1e-6 * (other - distribution))) - value) / 1e-6
        assert change == pytest.approx(
            (other - distribution) @ utilities, abs=slack * np.abs(other - distribution).max()
        )


def test_the_buffer_keeps_the_latest_live_steps_and_members_see_different_halves():
    def episode(first, terminated):
        observation = first + np.arange(4)
        return Trajectory(observation, np.array([1, 2, 1]), np.ones(3), np.arange(4.0), np.array(terminated, bool))

    add, key = jax.jit(Replay.add), jax.random.key(0)
    replay = add(Replay.empty(6, 40, jnp.int32(0)), episode(10, [0, 1, 1]), key)
    assert replay.size == 3
    held = jax.device_get(add(replay, episode(20, [0, 0, 0]), jax.random.key(1)))
    assert (held.size, held.cursor) == (6, 1)
    assert held.transitions.step.tolist() == [2, 0, 1, -1, 0, 1]
    assert held.transitions.observation.tolist() == [22, 10, 11, 0, 20, 21]
    assert held.transitions.next_observation.tolist() == [23, 11, 12, 20, 21, 22]
    assert held.transitions.so_far.tolist() == [2, 0, 1, 0, 0, 1]
    assert held.transitions.last.tolist() == [True, False, True, False, False, False]
    assert 0.4 < held.seen_by.mean() < 0.6

    draws = np.random.default_rng(0).integers(0, 2**32, (100, TRIES), np.uint32)
    batch, seen = jax.device_get(jax.jit(jax.vmap(Replay.sample, (None, None, 0)))(replay, draws, np.arange(40)))
    for member, mask in enumerate(np.asarray(replay.seen_by).T):
        assert set(batch.next_observation[member][seen[member]]) == set(10 + np.flatnonzero(mask[:3]))


@pytest.mark.parametrize("bounds", [(-13.05, 25.02), (3, 7), (-7, -3), (-1e-9, 1), (-0.3, 0), (-1e6, 1e-3)])
@pytest.mark.parametrize("size", [3, 51])
def test_a_support_covers_its_range_and_holds_zero(bounds, size):
    atoms = Support.covering(*bounds, size).atoms
    assert len(atoms) == size
    assert 0 in atoms
    assert atoms[0] <= np.float32(bounds[0])
    assert np.float32(bounds[1]) <= atoms[-1]


def test_a_small_lattice_is_its_own_support_for_every_step():
    def support(mdp):
        return Support.of(Task.of(rsjax.Problem(mdp)), 51).atoms.tolist()

    assert support(from_arrays([[[1.0], [1.0]]], [[1.0, 1.5]], horizon=2)) == [0, 0.5, 1, 1.5, 2, 2.5, 3]
    assert support(from_arrays([[[1.0]]], [[0.0]], horizon=2)) == [0, 1]


def test_other_measures_are_replaced_with_a_warning():
    replaced = {risk.VaR(0.2): "cvar:0.2", risk.EVaR(0.3): "cvar:0.3", risk.ExpectedUtility(jnp.tanh): "mean"}
    for measure, used in replaced.items():
        with pytest.warns(RsjaxWarning, match=f"cannot optimise {measure.spec}, so it optimises {used}"):
            assert AGENT.objective(measure).spec == used
    for measure in map(risk.parse, ["mean", "cvar:0.1", "mean-cvar:0.1,0.5", "entropic:-1", "wang:1"]):
        assert AGENT.objective(measure) is measure


@pytest.mark.parametrize(
    ("setting", "message"),
    [
        ({"estimator": "lse"}, "Did you mean"),
        ({"learning_rate": 0}, "learning_rate is 0"),
        ({"exploration": "lots"}, "exploration is 'lots'"),
        ({"bonus": -1}, "bonus is -1"),
        ({"refresh_every": 0}, "refresh_every is 0"),
        ({"members": 2.5}, "members is 2.5"),
        ({"atoms": 2}, "atoms is 2"),
        ({"support": [3, 1]}, "lowest, highest"),
    ],
)
def test_bad_settings_are_refused(setting, message):
    with pytest.raises(InputError, match=message):
        NeuralDisRL(**setting)


def test_a_buffer_too_small_for_an_episode_is_refused():
    with pytest.raises(InputError, match="capacity is 8; make it at least 11"):
        rsjax.simulate(envs.trading(), AGENT, risk.Mean(), jax.random.key(0), episodes=1)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ((3, 0, 0.0), "step is 3"),
        ((0, 3, 0.0), "observation is 3"),
        ((0, "start", 0.0), "observation"),
        ((0, [0, 1], 0.0), "jax.vmap"),
        ((0, 0, np.nan), "so_far"),
        ((0, 0, [0.0, 1.0]), "so_far"),
    ],
)
def test_a_policy_refuses_what_it_cannot_answer(policy, arguments, message):
    with pytest.raises(InputError, match=message):
        policy(*arguments)


def test_a_policy_with_broken_weights_is_refused(policy):
    with pytest.raises(InputError, match="fitted has shape"):
        policy.replace(fitted=policy.fitted[:, 1:])
    with pytest.raises(InputError, match=r"prior.* is nan"):
        policy.replace(prior=np.nan * policy.prior)

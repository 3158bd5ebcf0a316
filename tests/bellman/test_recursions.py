"""The forms of the forward and backward recursions agree with one another."""

import jax
import numpy as np
import pytest

import rsjax
from rsjax import InputError, TablePolicy, bellman, risk
from rsjax.bellman.planners import planner_for
from rsjax.bellman.planners.penalties import Penalty, recurse, recurse_in_tiles
from rsjax.core.numerics import once_on_host
from rsjax.operators import forward_push
from rsjax.operators import host_push as host
from rsjax.operators.push import Reachable, prepare_push
from tests.backends import using
from tests.bellman.brute_force import random_mdp, tiny_mdps, true_distribution

pytestmark = pytest.mark.usefixtures("quick_compile")


def random_policy(mdp, seed, *, randomised):
    random = np.random.default_rng(seed)
    weights = random.random((mdp.horizon, mdp.num_states, mdp.lattice.size, mdp.num_actions)) * mdp.allowed[:, :, None]
    table = weights / weights.sum(-1, keepdims=True) if randomised else weights.argmax(-1)
    return TablePolicy.from_levels(table, mdp.lattice, mdp.num_actions)


@once_on_host
def traced_forward(mdp, policy):
    """The distribution by each form of the operator in JAX."""
    with using("jax"):
        forms = None, prepare_push(mdp), Reachable.of(mdp)
        return jax.jit(lambda *given: [forward_push(*given[:2], form) for form in given[2]])(mdp, policy, forms)


@pytest.mark.usefixtures("kernels")
def test_the_native_push_agrees_with_following_every_path():
    for seed, mdp in enumerate(tiny_mdps("exact")):
        policy = random_policy(mdp, seed, randomised=False)
        returns, probs = true_distribution(mdp, policy)
        expected = np.bincount((returns[0] - mdp.lattice.lowest).astype(int), probs[0], mdp.lattice.size)
        with using("native"), jax.enable_x64(True):
            np.testing.assert_allclose(jax.jit(forward_push)(mdp, policy), expected, atol=1e-14)


@pytest.mark.parametrize("randomised", [False, True])
@pytest.mark.slow
def test_forward_and_backward_recursions_agree_with_following_every_path(randomised, monkeypatch):
    for seed, mdp in enumerate(tiny_mdps("exact")):
        policy = random_policy(mdp, seed, randomised=randomised)
        returns, probs = true_distribution(mdp, policy)
        expected = np.bincount((returns[0] - mdp.lattice.lowest).astype(int), probs[0], mdp.lattice.size)

        rule = policy.blocks[0][0, :, 0]
        first = mdp.start[:, None] * (rule if randomised else np.eye(mdp.num_actions)[rule])
        backward = np.einsum("sa,sax->x", first, bellman.reward_to_go(mdp, policy)[0][:, 0])
        np.testing.assert_allclose(backward, expected, atol=1e-14)
        np.testing.assert_allclose(traced_forward(mdp, policy), [expected] * 3, atol=1e-14)
        for cost in (0, 10**9):  # By slices, then by scattering.
            monkeypatch.setattr(host, "SLICE_COST", cost)
            np.testing.assert_allclose(host.push_on_host(mdp, policy).probs, expected, atol=1e-14)


def test_the_operator_is_definition_5_1():
    mdp = tiny_mdps("exact")[0]
    policy, levels = random_policy(mdp, 0, randomised=True), mdp.lattice.levels
    distributions = bellman.reward_to_go(mdp, policy)
    rule = policy.blocks[0][2, :, : levels[2]]
    expected = np.zeros_like(distributions[1])
    for state, action, outcome in np.argwhere(mdp.probability[1] > 0):
        to, shift, p = (table[1, state, action, outcome] for table in (mdp.next_state, mdp.shift, mdp.probability))
        for level in range(levels[1]):
            following = rule[to, level + shift] @ distributions[2][to, level + shift]
            expected[state, level, action, shift : shift + len(following)] += p * following
    np.testing.assert_allclose(distributions[1], expected, atol=1e-14)
    np.testing.assert_allclose(bellman.backup(mdp, 1, distributions[2], rule), expected, atol=1e-14)
    np.testing.assert_allclose(bellman.backup(mdp, 2), distributions[2], atol=1e-14)
    with pytest.raises(InputError, match="at step 0 they must be"):
        bellman.backup(mdp, 0, distributions[2], rule)


def test_unrounded_rewards_count_in_the_mean_after_the_level_has_stopped_moving():
    mdp = random_mdp(0, real=True, horizon=6, discount=0.3, resolution=0.5)
    assert mdp.lattice.levels[3] == mdp.lattice.size
    for policy in (random_policy(mdp, 0, randomised=False), TablePolicy.markov(np.ones((6, 3), int))):
        returns, probs = true_distribution(mdp, policy)
        assert host.push_on_host(mdp, policy).mean == pytest.approx((returns * probs).sum(), abs=1e-13)


def penalties(mdp):
    levels = np.arange(mdp.lattice.size, dtype=float)
    middle = mdp.lattice.size // 2
    return {
        **{m.spec: planner_for(m).penalty(mdp, m) for m in (risk.CVaR(0.1), risk.MeanCVaR(0.1, 0.3), risk.VaR(0.1))},
        "wavy": Penalty(np.sin(levels / 9)),
        "straight": Penalty(-0.1 * levels),
        "convex": Penalty(0.3 * np.maximum(middle - levels, 0) + np.maximum(middle - 40 - levels, 0) - 0.1 * levels),
        "cliff": Penalty(np.where(levels < middle, 5.0 + middle - levels, 0)),
        "rising": Penalty(np.abs(levels - middle)),
    }


@pytest.mark.slow
def test_tiles_on_narrow_windows_agree_with_the_recursion_on_the_whole_lattice(monkeypatch):
    monkeypatch.setattr("rsjax.bellman.planners.penalties._STAGE_COST", 3e4)  # Several stages, of several steps.
    mdp = random_mdp(1, horizon=9, actions=3, outcomes=11, most=60, discount=0.8, resolution=1.0)
    for name, penalty in penalties(mdp).items():
        whole, tiled = (once_on_host(function)(mdp, penalty) for function in (recurse, recurse_in_tiles))
        assert len(whole.policy.blocks) > 1
        start = tiled.first - whole.first
        if name == "var:0.1":
            assert tiled.expected[[0, -1]] == pytest.approx([1, 0])
        np.testing.assert_allclose(
            tiled.expected, whole.expected[start:][: len(tiled.expected)], atol=1e-8, err_msg=name
        )

        # The tables give that expected penalty, even from thresholds beyond the window.
        for position in np.linspace(whole.first, whole.first + len(whole.expected) - 1, 5).astype(int):
            columns = np.arange(mdp.lattice.size) + position - penalty.origin
            inside = np.clip(columns, 0, len(penalty.values) - 1)
            paid = penalty.values[inside] + np.where(columns < 0, penalty.left, penalty.right) * (columns - inside)
            for found in (whole, tiled):
                probs = host.push_on_host(mdp, found.policy.replace(offset=found.policy.offset + position)).probs
                assert probs @ paid == pytest.approx(whole.expected[position - whole.first], abs=1e-8), name


@pytest.mark.slow
def test_planners_trace_over_parameters_and_models_in_float32():
    mdps, taus = tiny_mdps("exact")[:3], np.array([0.1, 0.5, 0.9], np.float32)

    def values(mdp, tau):
        measures = (risk.CVaR(tau), risk.MeanCVaR(tau, tau), risk.VaR(tau), risk.Entropic(tau - 0.5), risk.EVaR(tau))
        return [bellman.plan(mdp, measure).value for measure in measures]

    models = jax.tree.map(lambda *leaves: np.stack(leaves), *mdps)
    traced = np.array(jax.jit(jax.vmap(values))(models, taus)).T
    assert traced.dtype == np.float32
    np.testing.assert_allclose(traced, [values(*pair) for pair in zip(mdps, taus.tolist(), strict=True)], atol=2e-4)


def test_a_host_planner_works_inside_jit_unless_its_arguments_are_traced():
    mdp, measure = tiny_mdps("exact")[0], risk.PowerSpectral(2.5)
    inside = jax.jit(lambda x: x + bellman.plan(mdp, measure).value)(0.0)
    with pytest.warns(rsjax.RsjaxWarning, match="the search is local"):
        assert inside == pytest.approx(rsjax.solve(mdp, measure).value, abs=1e-6)
    with pytest.raises(InputError, match="searches on the host"):
        jax.jit(bellman.plan)(mdp, measure)


def test_using_an_mdp_in_a_float32_trace_does_not_cost_later_plans_their_precision():
    mdp = tiny_mdps("exact")[1]
    exact = bellman.plan(mdp, risk.CVaR(0.3)).value
    traced = jax.jit(lambda tau: bellman.plan(mdp, risk.CVaR(tau)).value)
    assert traced(0.3) == pytest.approx(exact, abs=1e-5)
    assert bellman.plan(mdp, risk.CVaR(0.3)).value == exact

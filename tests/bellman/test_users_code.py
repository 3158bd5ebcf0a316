"""Users' own measures and policies, as people write them and then edit them."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import rsjax
from rsjax import bellman, envs, io, risk

COINS = rsjax.mdp.from_arrays([[[1.0]]], [0, 1], reward_probs=[[[0.5, 0.5]]], horizon=6)
ONLY = rsjax.TablePolicy.markov(np.zeros((6, 1), int), 1)


@pytest.mark.parametrize(
    "value",
    [
        lambda measure: bellman.score(COINS, ONLY, measure).value,
        pytest.param(lambda measure: rsjax.solve(COINS, measure).value, marks=pytest.mark.slow),
    ],
)
def test_an_edit_that_only_a_long_distribution_shows_is_seen(value):
    count = [4]
    lowest = risk.Functional(lambda atoms, probs: (probs * atoms)[: count[0]].sum())
    assert value(lowest) == pytest.approx((6 + 2 * 15 + 3 * 20) / 64)
    count[0] = 7
    assert value(lowest) == pytest.approx(3)


def test_a_measure_may_need_more_than_a_few_atoms():
    class Likeliest(risk.RiskMeasure):
        def value(self, atoms, probs):
            return jax.lax.top_k(probs, 5)[0].sum()

    assert bellman.score(COINS, ONLY, Likeliest()).value == pytest.approx(62 / 64)


def test_a_policy_may_branch_on_its_fields_and_hold_a_function():
    class Plain(rsjax.Policy):
        count: int
        bold: bool
        rule: object

        def action_probs(self, step, observation, so_far):
            return jax.nn.one_hot(self.rule(step) if self.bold else 0, self.count)

    mdp, table = envs.history_matters(), rsjax.TablePolicy.markov(np.array([[0] * 3, [1] * 3]), 2)
    found, expected = (bellman.score(mdp, one, "cvar:0.1").value for one in (Plain(2, True, lambda step: step), table))
    assert found == expected


def test_an_exported_policy_shows_an_edit_within_a_jitted_helper():
    chosen = [0]
    helper = jax.jit(lambda step: jax.nn.one_hot(step * chosen[0], 2))

    class Edited(rsjax.Policy):
        def action_probs(self, step, observation, so_far):
            return helper(step)

    assert set(io.policy_table(envs.history_matters(), Edited()).action) == {"hold"}
    chosen[0] = 1
    assert set(io.policy_table(envs.history_matters(), Edited()).action) == {"hold", "gamble"}


def test_planners_may_be_listed_for_a_subclass_replaced_or_left_out(monkeypatch):
    class Average(risk.Mean):
        def value(self, atoms, probs):
            return atoms @ probs

    monkeypatch.setitem(bellman.PLANNERS, Average, bellman.PLANNERS[risk.Mean])
    assert rsjax.solve(COINS, Average()).value == pytest.approx(3)
    endless = COINS.replace(horizon=np.inf, discount=0.5)
    expected = rsjax.solve(endless, "entropic:1").value
    monkeypatch.setitem(bellman.PLANNERS, risk.Entropic, bellman.PLANNERS[risk.RiskMeasure])
    assert rsjax.solve(endless, "entropic:1").value == expected
    monkeypatch.delitem(bellman.PLANNERS, risk.MeanCVaR)
    assert rsjax.solve(COINS, risk.MeanCVaR(0.5, 0)).value == pytest.approx(3)


def test_rounding_in_float32_does_not_spoil_a_traced_distribution():
    def mean(a, b):
        return risk.Mean()(rsjax.Distribution(jnp.arange(3.0), jnp.stack([a, b, 1 - a - b])))

    assert jax.jit(mean)(0.6, 0.4) == pytest.approx(0.4)

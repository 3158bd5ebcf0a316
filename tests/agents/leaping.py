"""The test that leaping and playing one by one give regrets with the same distribution."""

import jax
import numpy as np
from scipy import stats

import rsjax
from rsjax.agents import Replan
from rsjax.operators import binomial


def with_bias(agent, bias):
    """The agent, but in a leap it sees each transition twice with this probability."""
    return _biased(type(agent))(**vars(agent), bias=bias)


def _biased(kind, made={}):  # noqa: B006
    class Biased(kind, kw_only=True):
        __module__ = kind.__module__  # The sweep then spends no time on hashing it as a user's code.
        bias: float

        def update_many(self, context, state, decision, visits, key):
            finest = visits.count[..., None] if visits.by_level is None else visits.by_level
            finest += binomial(jax.random.fold_in(key, 99), finest, self.bias)
            by_level = None if visits.by_level is None else finest
            return super().update_many(
                context, state, decision, visits.replace(count=finest.sum(-1), by_level=by_level), key
            )

    return made.setdefault(kind, Biased)


def assert_same_law(problem, agent, risk, *, seeds=1024, episodes=120, growth=1.5, bias=0.5):
    """Kolmogorov and Smirnov's test, and a t-test, pass the leap and fail a biased one."""
    compared = {
        "one by one": Replan(agent, growth, leap=False),
        "leap": Replan(with_bias(agent, 0.0), growth),
        "biased": Replan(with_bias(agent, bias), growth),
    }
    options = {"episodes": episodes, "seeds": seeds, "record": episodes // 3, "block_size": seeds, "dtype": "float64"}
    assert agent.can_leap
    regret = rsjax.run(problem, compared, risk, **options).cumulative_regret.values[:, 0, 0].round(7)
    assert (regret[0] != regret[1]).any()

    def least_p(ours):
        return min(
            test(ours, regret[0], **more).pvalue.min()
            for test, more in [(stats.ks_2samp, {"method": "asymp"}), (stats.ttest_ind, {})]
        )

    found = {name: least_p(ours) for name, ours in zip(compared, regret, strict=True)}
    assert found["leap"] > 1e-3 and found["biased"] < 1e-5, (found, np.mean(regret, 1))  # noqa: PT018

"""The trial of an environment before a run."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import rsjax
from rsjax import InputError, RsjaxWarning, agents
from rsjax.sweep import check_environment
from rsjax.sweep.loop import prepare_problem

pytestmark = pytest.mark.usefixtures("quick_compile")


class Counter(rsjax.Environment):
    """It ends after the step numbered 2."""

    pay: Callable = rsjax.static(default=lambda count, action: 1.0)
    show: Callable = rsjax.static(default=lambda count: count)
    reward_range: object = rsjax.static(default=None)
    return_range: object = rsjax.static(default=(0.0, 1.0))
    scale: float = 1.0
    horizon, num_actions, resolution = 5, 2, (640, 480)

    def reset(self, key):
        return jnp.array([0.0, self.show(0.0)]), 0.0

    def step(self, key, count, action):
        return jnp.array([0.0, self.show(count + 1)]), count + 1, self.scale * self.pay(count, action), count == 2


class Own(agents.Uniform):
    def plan(self, context, state, key):
        return super().plan(context, state, key)


def holey(count, action):
    return jnp.where((count == 1) & (action == 1), jnp.nan, 0)


def before_a_run(env, agent=None):
    return prepare_problem(rsjax.Problem(env), [agent or agents.Uniform()])


@pytest.mark.parametrize(
    ("env", "message"),
    [
        (Counter(pay=holey), r"Counter.step, at step 1 with action 1 and observation \[0. 1.\], gave the reward nan"),
        (Counter(show=lambda count: jnp.log(count)), "Counter.reset gave an observation whose entry 1 is -inf"),
        (Counter(show=lambda count: jnp.sqrt(1 - count)), "at step 1 .* gave an observation whose entry 1 is nan"),
        (Counter(reward_range=(0, 0.5), return_range=None), r"reward 1, outside its reward_range of \(0, 0.5\)"),
        (Counter(pay=lambda count, action: 1.0 if action else 0.0), "step cannot be traced.*test_check.py.*if action"),
        (Counter(pay=lambda count, action: np.array([1, 2])[action]), "step cannot be traced"),
        (Counter(pay=lambda count, action: jnp.ones(2)), r"float32\[2\] as its reward"),
    ],
)
def test_a_fault_is_named(env, message):
    for check in (check_environment, before_a_run):
        with pytest.raises(InputError, match=message):
            check(env)


def test_what_follows_termination_is_no_fault():
    env = Counter(lambda count, action: 1 / (count <= 2), lambda count: jnp.sqrt(2 - count), reward_range=(1, 1))
    assert check_environment(env).so_far[:, -1].tolist() == [3] * 32


@pytest.mark.slow
def test_a_run_refuses_only_what_it_depends_on():
    before_a_run(Counter(reward_range="wide"))
    with pytest.warns(RsjaxWarning, match="outside its reward_range"):
        before_a_run(Counter(reward_range=(2, np.inf)))
    with (
        pytest.warns(RsjaxWarning, match="gave the reward nan"),
        pytest.raises(InputError, match=r"episode \d+: the environment gave a reward that is not finite"),
    ):
        rsjax.simulate(Counter(pay=holey), Own(), "mean", jax.random.key(0), episodes=20)


@pytest.mark.slow
def test_under_a_transformation_shapes_are_still_checked():
    def trace(make):
        def simulate(scale):
            return rsjax.simulate(make(scale), agents.Uniform(), "mean", jax.random.key(0), episodes=1).optimum

        jax.eval_shape(simulate, 1.0)

    trace(lambda scale: Counter(scale=scale))
    trace(lambda scale: Counter())
    trace(lambda scale: Counter(pay=lambda count, action: scale))
    with pytest.raises(InputError, match="as its reward"):
        trace(lambda scale: Counter(scale=scale * jnp.ones(2)))
    jax.vmap(lambda scale: before_a_run(Counter(pay=lambda count, action: scale)) and scale)(jnp.ones(2))

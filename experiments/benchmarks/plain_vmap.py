"""Linear-CVaR with exact regret as one would write it without rsjax: a scan over episodes, under one `jax.vmap`.

It has the savings that a careful reader of Algorithm 10 would find: sufficient statistics, rank-one updates of Λ⁻¹, and
one recursion for all thresholds. It takes only the problem's arrays and its optimum from rsjax. Run as a script, it
checks that its regret is that of `rsjax.run`.
"""

import functools

import jax
import jax.numpy as jnp
import numpy as np
from timing import Rate, timed

import rsjax

TAU, BONUS = 0.2, 0.1


def learner(problem, episodes):
    """The function from a key to the CVaR of each episode's policy, on a stationary MDP with one start state."""
    mdp = problem.mdp
    horizon, states, rewards, returns = mdp.horizon, mdp.num_states, mdp.lattice.span, mdp.lattice.size
    joint, atoms, start = jnp.asarray(mdp.joint()[0]), jnp.asarray(mdp.lattice.atoms), int(mdp.start.argmax())
    psi = jnp.asarray(problem.features[..., :, None] * problem.features[..., None, :]).reshape(*joint.shape[:2], -1)
    # Column c stands for a reward so far that lies c − (returns − 1) points above the threshold.
    columns = jnp.arange(2 * returns - 1)
    onward = jnp.minimum(columns + jnp.arange(rewards)[:, None], columns[-1])
    final = jnp.broadcast_to(mdp.lattice.step * jnp.maximum(returns - 1 - columns, 0), (states, len(columns)))

    def plan(inverses, moments):
        def step(shortfall, regression):
            inverse, moment = regression
            fitted = psi @ inverse @ moment @ shortfall[:, onward].reshape(states * rewards, -1)
            q = fitted - BONUS * jnp.sqrt((psi @ inverse * psi).sum(-1, keepdims=True))
            least = q.min(1)
            return least.clip(0), (q <= least[:, None] + 1e-7).argmax(1)  # Ties go to the lowest action.

        shortfall, rules = jax.lax.scan(step, final, (inverses, moments), reverse=True)
        return rules, jnp.argmax(jnp.flip(atoms) - shortfall[start, :returns] / TAU)

    def score(rules, first):
        def step(mass, rule):
            flow = (mass[..., None, None] * joint[jnp.arange(states)[:, None], rule]).sum(0)
            return sum(jnp.pad(flow[: len(flow) - r, :, r], ((r, 0), (0, 0))) for r in range(rewards)).T, None

        mass, _ = jax.lax.scan(step, jnp.zeros(final.shape).at[start, first].set(1), rules)
        below = mass.sum(0)[first + jnp.arange(returns)].cumsum()
        return atoms[0] + mdp.lattice.step * (1 - below[:-1] / TAU).clip(0).sum()

    def play(rules, first, key):
        def step(place, inputs):
            (state, column), (rule, draw) = place, inputs
            action = rule[state, column]
            outcome = (joint[state, action].ravel().cumsum()[:-1] < draw).sum()
            return (outcome // rewards, column + outcome % rewards), (psi[state, action], outcome)

        return jax.lax.scan(step, (start, first), (rules, jax.random.uniform(key, (horizon,))))[1]

    def episode(regressions, key):
        inverses, moments = regressions
        rules, first = plan(inverses, moments)
        seen, outcomes = play(rules, first, key)
        gain = jnp.einsum("hij,hj->hi", inverses, seen)
        inverses -= gain[:, :, None] * gain[:, None] / (1 + (gain * seen).sum(-1))[:, None, None]
        moments += seen[:, :, None] * jax.nn.one_hot(outcomes, states * rewards)[:, None]
        return (inverses, moments), score(rules, first)

    size = psi.shape[-1]
    empty = jnp.broadcast_to(jnp.eye(size), (horizon, size, size)), jnp.zeros((horizon, size, states * rewards))
    return lambda key: jax.lax.scan(episode, empty, jax.random.split(key, episodes))[1]


@functools.cache
def compiled(runs, episodes):
    """A function of no arguments that plays these runs of `zero-mean`."""
    keys = jax.random.split(jax.random.key(0), runs)
    program = jax.jit(jax.vmap(learner(rsjax.envs.zero_mean(), episodes))).lower(keys).compile()
    return lambda: np.asarray(program(keys))


def rate(runs=1024, episodes=500):
    """The speed on `zero-mean`, once compiled. Every episode costs the same, so a few hundred are enough."""
    return Rate.of(runs * episodes, *timed(compiled(runs, episodes)))


def check(runs=1024, episodes=500):
    """Require the mean regret of `rsjax.run`, to within four standard errors, since the two draw other episodes."""
    agent, risk = rsjax.agents.LinearCVaR(bonus=BONUS), rsjax.risk.CVaR(TAU)
    results = rsjax.run(rsjax.envs.zero_mean(), agent, risk, episodes=episodes, seeds=runs, record="all").squeeze()
    library = results.cumulative_regret.transpose("seed", "episode").values
    plain = (float(results.optimum_lower) - compiled(runs, episodes)()).cumsum(1, float)
    errors = [regret.std(0, ddof=1) / runs**0.5 for regret in (plain, library)]
    np.testing.assert_array_less(abs(plain.mean(0) - library.mean(0)), 4 * np.hypot(*errors) + 1e-4)
    print(
        f"The mean regret after {episodes:,} episodes, with one standard error, is {plain[:, -1].mean():.2f} ± "
        f"{errors[0][-1]:.2f} for the plain `vmap` and {library[:, -1].mean():.2f} ± {errors[1][-1]:.2f} for rsjax.\n"
    )


if __name__ == "__main__":
    check()

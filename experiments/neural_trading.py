"""How much of the gap between the risk-neutral policy's CVaR and the best CVaR does NeuralDisRL close on `trading`?

Both ends of the gap come from the exact planner on a fine grid of prices. The agent is scored by Monte Carlo in the
continuous environment, as are the planned policies, to check the grid. The script fails if the agent's mean over seeds
closes less than 80% of the gap, or if a constant action closes half.
"""

import argparse
import sys

import jax
import numpy as np

import rsjax
from rsjax import agents, bellman, envs, risk

MEASURE = risk.CVaR(0.1)
CHECK_ROLLOUTS = 400_000


def sampled(env, policy):
    """The CVaR of `policy` in the continuous environment, and its standard error."""
    play = jax.vmap(lambda policy, key: rsjax.mdp.rollout(env, policy, key).so_far[-1], (None, 0))
    returns = np.asarray(jax.jit(play)(policy, jax.random.split(jax.random.key(0), CHECK_ROLLOUTS)), np.float64)
    threshold = np.quantile(returns, MEASURE.tau)
    terms = threshold + np.minimum(returns - threshold, 0) / MEASURE.tau
    return terms.mean(), terms.std() / np.sqrt(len(terms))


def print_references(env, spacing):
    """Print the planned and constant policies' table. Return the two ends of the gap, and the best constant."""
    mdp = env.discretise(spacing)
    policies = {"best CVaR": bellman.plan(mdp, MEASURE).policy, "risk-neutral": bellman.plan(mdp, risk.Mean()).policy}
    for action, lots in enumerate(mdp.labels.actions):
        table = np.full((mdp.horizon, mdp.num_states), action)
        policies[f"always hold {lots}"] = rsjax.TablePolicy.markov(table, mdp.num_actions)
    laws = {name: rsjax.evaluate(mdp, policy) for name, policy in policies.items()}
    best, neutral, *constants = (float(MEASURE(law)) for law in laws.values())
    print("| policy | mean | CVaR on the grid | CVaR off it, ± 1 s.e. | gap closed |\n|---|---|---|---|---|")
    for name, law in laws.items():
        value, error = sampled(env, env.off_grid(policies[name], spacing))
        closed = (MEASURE(law) - neutral) / (best - neutral)
        print(f"| {name} | {risk.Mean()(law):.3f} | {MEASURE(law):.3f} | {value:.3f} ± {error:.3f} | {closed:.0%} |")
    return neutral, best, max(constants)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", help="a folder for the results, checkpoints and policies")
    parser.add_argument("--estimator", choices=["mle", "lsr"], default="mle")
    parser.add_argument("--seeds", type=int, default=8)
    parser.add_argument("--episodes", type=int, default=8000)
    parser.add_argument("--spacing", type=float, default=0.1, help="of the grid of prices, in volatilities")
    options = parser.parse_args()
    env = envs.trading()
    neutral, best, constant = print_references(env, options.spacing)
    results = rsjax.run(
        env,
        {"neural": agents.NeuralDisRL(estimator=options.estimator)},
        [MEASURE],
        episodes=options.episodes,
        seeds=options.seeds,
        record=max(1, options.episodes // 2),
        rollouts=30_000,
        out=options.out,
        keep_policies=options.out is not None,
    )
    values = results.monte_carlo_value.isel(agent=0, problem=0, risk=0).transpose("episode", "seed")
    print("\n| episodes | CVaR, ± 1 s.e. over seeds | gap closed | worst seed | best seed |\n|---|---|---|---|---|")
    for episode, row in zip(values.episode.values, values.values, strict=True):
        closed, error = (row - neutral) / (best - neutral), row.std() / np.sqrt(max(len(row) - 1, 1))
        shares = f"{closed.mean():.0%} | {closed.min():.0%} | {closed.max():.0%}"
        print(f"| {episode:,} | {row.mean():.3f} ± {error:.3f} | {shares} |")
    if not closed.mean() >= 0.8 or constant - neutral >= (best - neutral) / 2:
        sys.exit("The agent closed less than 80% of the gap, or a constant action closed half.")


if __name__ == "__main__":
    main()

"""How Linear-CVaR's time from features grows with the episodes, when it plans each time that they have doubled."""

import time

import jax

import rsjax
from rsjax import agents, envs, features, risk


def seconds(problem, episodes):
    """The least CPU time of two runs, without compiling. The last plan is part of the run."""
    agent = agents.Replan(agents.LinearCVaR(), rule="doubling")
    run = jax.jit(lambda key: rsjax.simulate(problem, agent, risk.CVaR(0.2), key, episodes=episodes).policy)
    compiled, timings = run.lower(jax.random.key(0)).compile(), []
    for seed in range(2):
        started = time.process_time()
        jax.block_until_ready(compiled(jax.random.key(seed)))
        timings.append(time.process_time() - started)
    return min(timings)


def main():
    print("| features | seconds for 1,000 episodes | 10,000 | 100,000 | ratios |\n|---|---|---|---|---|")
    for given in features.RadialBases(-4, 2, centres=12), features.Tiles(-4, 2, bins=96):
        problem = rsjax.Problem(envs.american_put(), features=given)
        few, more, most = (seconds(problem, episodes) for episodes in (1000, 10_000, 100_000))
        print(f"| {type(given).__name__} | {few:.2f} | {more:.2f} | {most:.1f} | {more / few:.1f}, {most / more:.1f} |")


if __name__ == "__main__":
    main()

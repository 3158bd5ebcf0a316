"""Where Linear-CVaR's features pay: grow the states of random linear MDPs at a fixed dimension, with equal tuning."""

from report import options, print_table, with_interval

import rsjax
from rsjax import Grid, agents, analysis, envs

STATES, BONUSES, EPISODES = [3, 6, 12, 24, 48], [0.003, 0.03, 0.3, 3.0], 2000


def main():
    out, rows = options(__doc__).parse_args().out, []
    for states in STATES:
        linear = {
            f"instance {seed}": envs.random_linear(seed=seed, states=states, actions=3, dimension=3, horizon=4)
            for seed in range(8)
        }
        plain = {label: problem.mdp for label, problem in linear.items()}
        contests = {
            "linear-cvar": (linear, agents.LinearCVaR()),
            "linear-cvar, one-hot": (plain, agents.LinearCVaR()),
            "optimistic-mdp": (plain, agents.OptimisticMDP(log_term="theory")),
        }
        rows.append([states])
        for label, (problems, agent) in contests.items():
            results = rsjax.tune(
                problems,
                Grid(agent, bonus=BONUSES),
                "cvar:0.3",
                episodes=EPISODES,
                seeds=8,
                tuning_seeds=range(1000, 1002),
                over="problem",
                block_size=8,
                out=out / f"{label} {states}",
            )
            rows[-1].append(with_interval(analysis.summary(results, over="problem").iloc[0]))
    print_table(["states", *contests], rows)


if __name__ == "__main__":
    main()

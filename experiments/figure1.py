"""The paper's Figure 1 and its three claims: the demo's tuned sweep, beside pooled counts and the theorems' bonuses."""

from report import figure, options, print_table, with_choice, with_interval

import rsjax
from rsjax import agents, analysis, envs, plot

BONUSES = [0, 0.001, 0.003, 0.01, 0.03, 0.1, 0.3, 1]
RISKS = ["cvar:0.2", "cvar:0.3", "cvar:0.5", "cvar:0.7"]
AGENTS = {"linear-cvar": agents.LinearCVaR(), "optimistic-mdp": agents.OptimisticMDP(), "lsvi-ucb": agents.LSVIUCB()}
POOLED = {"optimistic-mdp, pooled": agents.OptimisticMDP(pooled=True)}


def main():
    out = options(__doc__).parse_args().out
    learners = {label: rsjax.Grid(agent, bonus=BONUSES) for label, agent in (AGENTS | POOLED).items()}
    learners |= {f"{label}, theory": agent.replace(bonus="theory") for label, agent in AGENTS.items()}
    learners |= {"uniform": agents.Uniform()}
    results = rsjax.tune(
        envs.zero_mean(), learners, RISKS, episodes=2000, seeds=256, tuning_seeds=64, out=out / "tuned"
    )
    means, slopes = analysis.summary(results).groupby("agent"), analysis.exponent(results, first=500).groupby("agent")
    rows = []
    for label in learners:
        exponents = slopes.get_group(label).exponent
        cells = [with_choice(row) if row["chosen"] else with_interval(row) for row in means.get_group(label).iloc]
        rows.append([label, *cells, f"{figure(exponents.min())} to {figure(exponents.max())}"])
    print_table(["agent", *RISKS, "exponent from episode 500"], rows)
    plot.regret(results.sel(agent=list(AGENTS)))[0].figure.savefig(out / "figure1.png", dpi=110)


if __name__ == "__main__":
    main()

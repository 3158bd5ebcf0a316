"""The paper's Figure 1 and its three claims: choose each agent's bonus, then run the demo's sweep and the theorems'."""

from report import figure, options, print_table, tuned, with_interval

import rsjax
from rsjax import agents, analysis, envs, plot

BONUSES = [0.001, 0.003, 0.01, 0.03, 0.1, 0.3, 1.0, 3.0]
RISKS = ["cvar:0.2", "cvar:0.3", "cvar:0.5", "cvar:0.7"]
AGENTS = {"linear-cvar": agents.LinearCVaR(), "optimistic-mdp": agents.OptimisticMDP(), "lsvi-ucb": agents.LSVIUCB()}
POOLED = {"optimistic-mdp, pooled": agents.OptimisticMDP(pooled=True)}


def main():
    out, problem = options(__doc__).parse_args().out, envs.zero_mean()
    grids = {label: rsjax.Grid(agent, bonus=BONUSES) for label, agent in (AGENTS | POOLED).items()}
    best = tuned(problem, grids, RISKS, episodes=2000, seeds=64, out=out / "tuning")
    shown = {label: agent for label, (agent, _) in best.items()}
    shown |= {f"{label} theory": agent.replace(bonus="theory") for label, agent in AGENTS.items()}
    results = rsjax.run(
        problem, shown | {"uniform": agents.Uniform()}, RISKS, episodes=2000, seeds=256, out=out / "shown"
    )
    means, slopes = analysis.summary(results).groupby("agent"), analysis.exponent(results, first=500).groupby("agent")
    rows = []
    for name in results.agent.values:
        label, bonus = name.removesuffix(" theory"), best[name][1] if name in best else "theory" * ("theory" in name)
        exponents = slopes.get_group(name).exponent
        cells = [with_interval(row) for _, row in means.get_group(name).iterrows()]
        rows.append([label, bonus, *cells, f"{figure(exponents.min())} to {figure(exponents.max())}"])
    print_table(["agent", "bonus", *RISKS, "exponent from episode 500"], rows)
    plot.regret(results.sel(agent=list(AGENTS)))[0].figure.savefig(out / "figure1.png", dpi=110)


if __name__ == "__main__":
    main()

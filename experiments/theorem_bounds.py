"""Theorems 6.5, 6.6 and 7.5 beside the measured regret, on a problem so small that the bounds say something."""

from report import figure, options, print_table

import rsjax
from rsjax import agents, analysis, envs, hypotheses

RISKS, EPISODES, SEEDS = ["mean", "cvar:0.5"], 100_000, 16
AGENTS = {"M-LSR": agents.RSDisRLM("lsr"), "V-LSR": agents.RSDisRLV("lsr"), "M-MLE": agents.RSDisRLM("mle")}


def main():
    out = options(__doc__).parse_args().out
    problem = envs.hidden_arm(gap=0.1)
    policies = hypotheses.optimal_policies(problem.models, "mean")  # Always the same arm: optimal under any measure.
    problem = problem.replace(policies=policies, values=hypotheses.closure_values(problem.models, policies))
    results = rsjax.run(problem, AGENTS, RISKS, episodes=EPISODES, seeds=SEEDS, record={"log": 150}, out=out / "sweep")
    rsjax.plot.bound(results, problem=problem, agents=AGENTS)[0].figure.savefig(out / "theorem-bounds.png", dpi=130)
    rows = []
    for name in ("M-LSR", "V-LSR"):
        for risk in RISKS:
            found = analysis.regret_bound(problem, AGENTS[name], risk, results.episode.values)
            regret = results.cumulative_regret.sel(agent=name, risk=risk).isel(episode=-1).max().item()
            useful = [f"{count:,}" for count in found.episodes[~found.vacuous]] or ["none"]
            rows.append([name, risk, found.dimension.upper, figure(regret), figure(found.regret[-1]), useful[0]])
    print_table(["agent", "risk", "eluder dimension", "largest regret", "bound", "first episode not vacuous"], rows)


if __name__ == "__main__":
    main()

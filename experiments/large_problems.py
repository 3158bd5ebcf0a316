"""Three CVaR learners on four large problems, with the preset "practical" and no other setting."""

import matplotlib.pyplot as plt
from real_rewards import plant
from report import options, print_table

import rsjax
from rsjax import agents, analysis, plot

PROBLEMS = {  # The source, the horizon and the risk.
    "lake": ("gym:FrozenLake8x8-v1", 100, "cvar:0.9"),
    "cliff": ("gym:CliffWalkingSlippery-v1", 50, "cvar:0.3"),
    "taxi": ("gym:Taxi-v4", 30, "cvar:0.3"),
}
LEARNERS = {
    "linear-cvar": agents.LinearCVaR(),
    "cvar-ucbvi": agents.CVaRUCBVI(),
    "optimistic-mdp": agents.OptimisticMDP(),
}
EPISODES, SEEDS = 10**7, 2


def curves(out):
    picture, axes = plt.subplots(1, len(PROBLEMS), figsize=(13, 4.5), layout="constrained")
    columns = []
    for ax, (name, (source, horizon, risk)) in zip(axes, PROBLEMS.items(), strict=True):
        problem = rsjax.load(source, horizon=horizon)
        results = rsjax.run(problem, LEARNERS, risk, episodes=EPISODES, seeds=SEEDS, preset="practical", out=out / name)
        totals, ratios = analysis.summary(results)["mean"], analysis.quarters(results)["ratio"]
        columns.append([f"{total:,.0f} ({ratio:.1%})" for total, ratio in zip(totals, ratios, strict=True)])
        plot.regret(results, axes=[ax], title=f"{name}, {risk}")
    picture.savefig(out / "large-problems.png", dpi=100)
    print_table(["agent", *PROBLEMS], zip(LEARNERS, *columns, strict=True))


def on_the_plant(out):
    """The mean regret of an episode in the last quarter, as a share of the optimum, for one seed."""
    plant().to_csv(out / "plant.csv", index=False)
    problem, rows = rsjax.load(out / "plant.csv", horizon=52, start="wear 0, 0 spare"), []
    for label, agent in LEARNERS.items():
        results = rsjax.run(
            problem, agent, "cvar:0.05", episodes=EPISODES, seeds=1, preset="practical", out=out / "plant" / label
        )
        late = results[["cumulative_regret", "regret_error"]].sel(episode=[EPISODES * 3 // 4, EPISODES]).diff("episode")
        regret, error = (value.item() / (EPISODES / 4) / abs(results.optimum_lower.item()) for value in late.values())
        rows.append([label, f"{regret:.1%} ± {error:.1%}"])
    print_table(["agent", "plant"], rows)


if __name__ == "__main__":
    folder = options(__doc__).parse_args().out
    curves(folder)
    on_the_plant(folder)

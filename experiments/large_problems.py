"""Learning curves on three Gymnasium problems, with pooled steps and rare plans, and what such a sweep costs."""

import sys

import matplotlib.pyplot as plt
from benchmarks.timing import call
from report import options, print_table, with_choice

import rsjax
from rsjax import Grid, agents, analysis, plot

PROBLEMS = {  # The source, the horizon and the risk.
    "lake": ("gym:FrozenLake8x8-v1", 100, "cvar:0.9"),
    "cliff": ("gym:CliffWalkingSlippery-v1", 50, "cvar:0.3"),
    "taxi": ("gym:Taxi-v4", 30, "cvar:0.3"),
}
LEARNERS = {
    "linear-cvar": agents.LinearCVaR,
    "cvar-ucbvi": agents.CVaRUCBVI,
    "optimistic-mdp": agents.OptimisticMDP,
    "lsvi-ucb": agents.LSVIUCB,
    "ucbvi": agents.UCBVI,
}
BONUSES, EPISODES, SEEDS = [0.001, 0.01, 0.1, 1.0], 100_000, 8
CONFIG = """
episodes = {}
seeds = {}
risk = "{risk}"
env = {{source = "{source}", horizon = {horizon}}}
agents.linear = {{kind = "linear-cvar", pooled = true, replan = 1.01}}
"""


def late_share(results):
    """Each agent's mean regret in the last quarter of the episodes, in per cent of that in the first."""
    regret = results.cumulative_regret.mean(["problem", "risk", "seed"])
    first, third, fourth = (regret.sel(episode=EPISODES * quarter // 4).values for quarter in (1, 3, 4))
    return [f"{share:.1f}" for share in 100 * (fourth - third) / first]


def cost_with_defaults(out):
    """Linear-CVaR with its default bonus, through the command line and with nothing compiled beforehand."""
    rows = []
    for name, (source, horizon, risk) in PROBLEMS.items():
        folder = out / name
        folder.mkdir(parents=True, exist_ok=True)
        (folder / "sweep.toml").write_text(CONFIG.format(EPISODES, SEEDS, risk=risk, source=source, horizon=horizon))
        command = sys.executable, "-m", "rsjax", "run", folder / "sweep.toml", "--out", folder / "default"
        process = call(*command, JAX_COMPILATION_CACHE_DIR=str(folder / "compiled"))
        share = late_share(rsjax.open_results(folder / "default"))
        rows.append([name, f"{process.seconds:.0f}", f"{process.peak_bytes / 1e9:.2f}", *share])
    print_table(["problem", "start to exit, s", "peak memory, GB", "last quarter's regret, % of the first's"], rows)


def curves(out):
    picture, axes = plt.subplots(1, len(PROBLEMS), figsize=(13, 5), layout="constrained")
    grids = {label: Grid(agents.Replan(kind(pooled=True)), bonus=BONUSES) for label, kind in LEARNERS.items()}
    columns = []
    for ax, (name, (source, horizon, risk)) in zip(axes, PROBLEMS.items(), strict=True):
        problem = rsjax.load(source, horizon=horizon)
        results = rsjax.tune(
            problem, grids, risk, episodes=EPISODES, seeds=SEEDS, tuning_seeds=[1000], out=out / name / "tuned"
        )
        columns.append([with_choice(row) for row in analysis.summary(results).iloc])
        plot.regret(results, axes=[ax], title=f"{name}, {risk}")
    picture.savefig(out / "large-problems.png", dpi=100)
    print_table(["agent", *PROBLEMS], zip(LEARNERS, *columns, strict=True))


if __name__ == "__main__":
    folder = options(__doc__).parse_args().out
    cost_with_defaults(folder)
    curves(folder)

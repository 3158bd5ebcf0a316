"""RS-DisRL-M on linear mixtures: its time, how often the truth stays, and its regret against d, τ and S.

Each point of the picture is the mean over 16 runs: two seeds on each of eight random problems.
"""

import time

import matplotlib.pyplot as plt
import numpy as np
from report import figure, options, print_table

import rsjax
from rsjax import agents, analysis, envs, risk
from rsjax.analysis.samples import bootstrap
from rsjax.plot.look import line_styles

EPISODES, PROBLEMS, SEEDS = 40_000, 8, 2
LEARNERS = {name.upper(): agents.Replan(agents.RSDisRLM(name), growth=1.05, leap=False) for name in ("lsr", "mle")}
USUAL = {"bases": 6, "tau": 0.3, "states": 12}
VARIED = {"bases": [3, 6, 12], "tau": [0.1, 0.3, 0.6, 1.0], "states": [6, 12, 24, 48]}
AXES = {"bases": "bases, d", "tau": "tail mass, τ", "states": "states, S"}


def findings(runs):
    """The last mean regret, its fitted exponent, the runs that kept the truth, and the share of optimistic episodes."""
    last = runs.isel(episode=-1)
    return [
        figure(float(last.cumulative_regret.mean())),
        f"{analysis.exponent(runs, over='problem' if runs.sizes['problem'] > 1 else 'seed').exponent.item():.2f}",
        f"{int(last.truth_in_set.sum())} of {last.truth_in_set.size}",
        f"{float(last.optimistic_episodes.mean()) / EPISODES:.2%}",
    ]


def timed_rows():
    cases = [("random-mixture", envs.random_mixture, name) for name in LEARNERS] + [("queue", envs.queue, "MLE")]
    for label, make, name in cases:
        started = time.perf_counter()
        results = rsjax.run(make(), LEARNERS[name], [risk.CVaR(USUAL["tau"])], episodes=EPISODES, seeds=16)
        seconds = time.perf_counter() - started
        yield [f"`{label}`", name, *findings(results), f"{seconds:.0f}"]


def swept(name, out):
    """The runs of one learner at each value of each varied quantity."""

    def sweep(bases, states, taus):
        problems = {str(seed): envs.random_mixture(seed=seed, bases=bases, states=states) for seed in range(PROBLEMS)}
        folder, risks = out / f"{name}-{bases}-{states}", [risk.CVaR(tau) for tau in taus]
        runs = rsjax.run(problems, LEARNERS[name], risks, episodes=EPISODES, seeds=SEEDS, out=folder)
        return {(bases, tau, states): runs.isel(risk=[index]) for index, tau in enumerate(taus)}

    runs = sweep(USUAL["bases"], USUAL["states"], VARIED["tau"])
    for key in (tuple((USUAL | {axis: value}).values()) for axis, values in VARIED.items() for value in values):
        if key not in runs:
            runs |= sweep(key[0], key[2], [key[1]])
    return runs


def main():
    parser = options(__doc__)
    parser.add_argument("--only", choices=["times", "picture"], help="only this part")
    given = parser.parse_args()
    header = ["regret", "exponent", "runs that kept the truth", "optimistic episodes"]
    if given.only != "picture":
        print_table(["problem", "estimator", *header, "seconds"], list(timed_rows()))
    if given.only == "times":
        return
    picture, panels = plt.subplots(1, 3, figsize=(8.5, 3.2), sharey=True, layout="constrained")
    for name, style in zip(LEARNERS, line_styles(), strict=False):
        runs = swept(name, given.out)
        rows = [[name, *key, *findings(each)] for key, each in runs.items()]
        print_table(["estimator", "d", "τ", "S", *header], rows)
        for ax, (axis, values) in zip(panels, VARIED.items(), strict=True):
            chosen = [runs[tuple((USUAL | {axis: value}).values())] for value in values]
            last = [each.cumulative_regret.isel(episode=-1).mean("seed").values.ravel() for each in chosen]
            mean, low, high = bootstrap(np.stack(last, 1))
            ax.loglog(values, mean, label=name, **style | {"markevery": None})
            ax.fill_between(values, low, high, color=style["color"], alpha=0.2, linewidth=0)
            ax.set(xlabel=AXES[axis])
            ax.set_xticks(values, [f"{value:g}" for value in values])
            ax.set_xticks([], minor=True)
    panels[0].set_ylabel(f"regret after {EPISODES:,} episodes")
    picture.legend(*panels[0].get_legend_handles_labels(), loc="outside lower center", ncols=2, frameon=False)
    picture.savefig(given.out / "infinite-classes.png", dpi=130)


if __name__ == "__main__":
    main()

"""The √K claim: for each K, the worst mean regret over `hidden-arm` problems with shrinking gaps, and its exponent.

On one finite class regret stops growing, so the rate shows only in the worst case over a family. The gaps shrink by √2
as K doubles, so the grid of gaps is equally coarse at every K and does not tilt the fit.
"""

import argparse
from pathlib import Path

import matplotlib.pyplot as plt
import numpy as np

import rsjax
from rsjax import agents, envs, hypotheses
from rsjax.analysis.samples import bootstrap
from rsjax.plot.look import line_styles

RISK, GAPS, EPISODES = "cvar:0.5", 0.48 * 0.5 ** (np.arange(13) / 2), 500 * 2 ** np.arange(5)
AGENTS = {
    "M-LSR": agents.RSDisRLM("lsr"),
    "M-MLE": agents.RSDisRLM("mle"),
    "V-LSR": agents.RSDisRLV("lsr"),
    "V-MLE": agents.RSDisRLV("mle"),
}


def problem_with(gap):
    problem = envs.hidden_arm(gap=float(gap))
    policies = hypotheses.optimal_policies(problem.models, "mean")  # Always the same arm: optimal under any measure.
    return problem.replace(policies=policies, values=hypotheses.closure_values(problem.models, policies))


def regrets(problems, learners, episodes, seeds):
    results = rsjax.run(problems, learners, [RISK], episodes=int(episodes), seeds=seeds, record=int(EPISODES[0]))
    return results.cumulative_regret.squeeze("risk").transpose("agent", "seed", "problem", "episode")


def worst(means):
    """[..., gaps × K] mean regrets to the worst at each K, followed by the slope of its logarithm in log K."""
    highest = means.reshape(*means.shape[:-1], len(GAPS), len(EPISODES)).max(-2)
    centred = np.log(EPISODES) - np.log(EPISODES).mean()
    return np.concatenate([highest, (np.log(highest) @ centred / (centred @ centred))[..., None]], -1)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, required=True, help="the folder for sqrt-k.png")
    parser.add_argument("--seeds", type=int, default=32)
    options = parser.parse_args()
    problems = {f"gap {gap:.4f}": problem_with(gap) for gap in GAPS}

    # A tight radius does not depend on K, so one run serves every K. A theorem's radius does.
    tight = regrets(problems, AGENTS | {"low rank": agents.RSDisRLLowRank()}, EPISODES[-1], options.seeds)
    rows = {(name, "tight"): tight.sel(agent=name, episode=EPISODES).values for name in tight.agent.values}
    cautious = {name: agent.replace(radius="theory") for name, agent in AGENTS.items()}
    theory = [regrets(problems, cautious, count, options.seeds).isel(episode=-1) for count in EPISODES]
    rows |= {(name, "theory"): np.stack([each.sel(agent=name) for each in theory], -1) for name in cautious}

    figure, axes = plt.subplots(1, 2, figsize=(7.5, 3.8), sharey=True, layout="constrained")
    panels, styles = dict(zip(["tight", "theory"], axes, strict=True)), {}
    styles.update(zip(tight.agent.values, line_styles(), strict=False))
    print(f"| agent | radius | worst regret, K = {EPISODES[0]:,} | K = {EPISODES[-1]:,} | exponent | 95% interval |")
    print("|---|---|---|---|---|---|")
    for (name, radius), values in sorted(rows.items()):
        mean, low, high = bootstrap(values.reshape(options.seeds, -1), worst)
        print(
            f"| {name} | {radius} | {mean[0]:.1f} | {mean[-2]:.1f} | {mean[-1]:.2f} | {low[-1]:.2f} to {high[-1]:.2f} |"
        )
        panels[radius].loglog(EPISODES, mean[:-1], label=name, **styles[name] | {"markevery": None})
        panels[radius].fill_between(EPISODES, low[:-1], high[:-1], color=styles[name]["color"], alpha=0.2, linewidth=0)
    for radius, ax in panels.items():
        ax.plot(EPISODES, 25 * np.sqrt(EPISODES), color="0.6", linewidth=0.8, label="slope ½")
        ax.set(title=f'radius = "{radius}"', xlabel="episodes, K")
        ax.set_xticks(EPISODES, [f"{count:,}" for count in EPISODES])
        ax.set_xticks([], minor=True)
    axes[0].set_ylabel("worst mean regret over the gaps")
    figure.legend(*axes[0].get_legend_handles_labels(), loc="outside lower center", ncols=6, frameon=False)
    options.out.mkdir(parents=True, exist_ok=True)
    figure.savefig(options.out / "sqrt-k.png", dpi=130)


if __name__ == "__main__":
    main()

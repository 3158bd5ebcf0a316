"""The complexity of the built-in classes, and the theorems beside the regret on problems where they say something."""

import numpy as np
from report import figure, options, print_table

import rsjax
from rsjax import agents, analysis, envs, hypotheses

RISK, EPISODES, SEEDS = "cvar:0.5", 200_000, 8
BY_MODELS = {"M-LSR": agents.RSDisRLM("lsr"), "M-MLE": agents.RSDisRLM("mle")}
BY_VALUES = {"V-LSR": agents.RSDisRLV("lsr")}
COUNTS = np.unique(np.geomspace(1, 1e12, 1201).round().astype(int))


def interval(bounds):
    """One number if the bounds meet."""
    return " to ".join(dict.fromkeys(f"{end:,}" if end < 10**6 else f"10^{np.log10(float(end)):.1f}" for end in bounds))


def first_useful(problem, agent):
    """The least K, to within 2.3%, whose bound at K is not vacuous."""
    low, high = 0, len(COUNTS) - 1
    while high - low > 1:
        middle = (low + high) // 2
        vacuous = analysis.regret_bound(problem, agent, RISK, COUNTS[middle]).vacuous.item()
        low, high = (middle, high) if vacuous else (low, middle)
    return f"{float(f'{COUNTS[high]:.2g}'):,.0f}"


def measures():
    rows = []
    for build in (envs.hidden_arm, envs.random_models, envs.random_mixture, envs.queue):
        problem = build()
        found = [
            hypotheses.eluder_dimension(problem, 0.01),
            hypotheses.witness_rank(problem, RISK),
            hypotheses.covering_number(problem, 1e-4),
            hypotheses.bracketing_number(problem, 1e-4),
        ]
        useful = "" if build is envs.queue else first_useful(problem, BY_MODELS["M-LSR"])
        rows.append([build.__name__, *map(interval, found), useful])
    print_table(["problem", "eluder", "witness rank", "covering", "bracketing", "Theorem 6.5 is vacuous below"], rows)


def sweep(problems, learners, out):
    """Run, draw, and give a row for each bound."""
    results = rsjax.run(problems, learners, [RISK], episodes=EPISODES, seeds=SEEDS, record={"log": 150}, out=out)
    rsjax.plot.bound(results, problem=problems, agents=learners)[0].figure.savefig(f"{out}.png", dpi=130)
    for label, problem in problems.items():
        for name in (name for name in learners if name.endswith("LSR")):
            found = analysis.regret_bound(problem, learners[name], RISK, results.episode.values)
            regret = results.cumulative_regret.sel(problem=label, agent=name).isel(episode=-1).max().item()
            ends = regret, found.regret[-1], found.trivial[-1]
            yield [label, name, interval(found.dimension), *map(figure, ends)]


def main():
    out, arms = options(__doc__).parse_args().out, envs.hidden_arm()
    measures()
    policies = hypotheses.optimal_policies(arms.models, "mean")  # Always the same arm: optimal under any measure.
    closure = arms.replace(policies=policies, values=hypotheses.closure_values(arms.models, policies))
    mixtures = arms.replace(models=hypotheses.linear_mixture(list(arms.models)))
    rows = [
        *sweep({"two models": arms, "their mixtures": mixtures}, BY_MODELS, out / "theorem-bounds"),
        *sweep({"their closure": closure}, BY_VALUES, out / "theorem-bounds-values"),
    ]
    print_table(["class", "agent", "eluder dimension", "largest regret", "bound", "K × range"], rows)


if __name__ == "__main__":
    main()

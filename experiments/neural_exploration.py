"""What counts, priors, random actions and an elliptical bonus are worth to NeuralDisRL: optimal seeds, and regret."""

import argparse
import tempfile
from pathlib import Path

import numpy as np
from combination_lock import lock
from elliptical_bonus import Elliptical

import rsjax
from rsjax import agents, envs, risk


def summarise(mdp, measure, folder, episodes, seeds):
    """A cell of the table for each setting."""
    grids = {
        "neural": rsjax.Grid(agents.NeuralDisRL(), bonus=[0, 1], prior_scale=[0, 3], exploration=[0, 16]),
        "elliptical": rsjax.Grid(Elliptical(), bonus=[1, 10, 100]),
    }
    options = {"episodes": episodes, "seeds": seeds, "out": folder, "keep_policies": True}
    results = rsjax.run(mdp, grids, [measure], **options)
    best, cells = results.optimum_lower.item(), {}
    for agent in results.agent.values.tolist():
        policies = (rsjax.sweep.open_policy(folder, agent=agent, seed=seed) for seed in range(seeds))
        solved = sum(np.isclose(measure(rsjax.evaluate(mdp, policy)), best) for policy in policies)
        regret = results.cumulative_regret.sel(agent=agent, episode=episodes).mean().item() / episodes
        cells[agent] = f"{solved} of {seeds} | {regret:,.{0 if regret > 100 else 2}f}"
    return cells


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", help="a folder for the results and policies")
    parser.add_argument("--seeds", type=int, default=10)
    parser.add_argument("--episodes", type=int, default=1000)
    parser.add_argument("--depth", type=int, default=10, help="of the lock")
    options = parser.parse_args()
    cases = {"history-matters": (envs.history_matters(), risk.CVaR(0.1)), "lock": (lock(options.depth), risk.Mean())}
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(options.out or scratch)
        columns = [summarise(*case, folder / name, options.episodes, options.seeds) for name, case in cases.items()]
    print("| setting |", *(f"{name}: optimal | regret an episode |" for name in cases))
    print("|---" * (1 + 2 * len(cases)) + "|")
    for agent in columns[0]:
        print(f"| `{agent}` |", *(f"{column[agent]} |" for column in columns))


if __name__ == "__main__":
    main()

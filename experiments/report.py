"""What the experiments share: their options, their tables, and equal tuning."""

import argparse
from pathlib import Path

import rsjax

FIRST_TUNING_SEED = 1000
"""Settings are chosen on seeds from here up, and reported on seeds from 0."""


def options(description):
    """A parser with `--out`, the folder in which an experiment keeps its sweeps and pictures, and resumes."""
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--out", type=Path, required=True, help="the folder for results and pictures")
    return parser


def print_table(header, rows):
    """Print a Markdown table."""
    for row in [header, ["---"] * len(header), *rows]:
        print("| " + " | ".join(map(str, row)) + " |")
    print(flush=True)


def figure(value):
    """About three significant digits."""
    return f"{value:,.0f}" if abs(value) >= 100 else f"{value:.3g}"


def with_interval(row):
    """A summary's mean with half the width of its 95% interval."""
    return f"{figure(row['mean'])} ± {(row['high'] - row['low']) / 2:,.{0 if row['mean'] >= 100 else 1}f}"


def tuned(problem, grids, risks, *, episodes, seeds, **settings):
    """For each label, the agent of its one-parameter grid with the least mean regret, and the chosen value."""
    tuning = range(FIRST_TUNING_SEED, FIRST_TUNING_SEED + seeds)
    results = rsjax.run(problem, grids, risks, episodes=episodes, seeds=tuning, record=episodes, **settings)
    regret = results.cumulative_regret.mean(["problem", "risk", "seed", "episode"]).values
    best = {}
    for label, grid in grids.items():
        ((name, values),) = grid.values.items()
        value = values[regret[results.label.values == label].argmin()]
        best[label] = grid.agent.replace(**{name: value}), value
    return best

"""What the experiments share: their options and their tables."""

import argparse
from pathlib import Path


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


def with_choice(row):
    """The same for a tuned agent, with the value of its one chosen setting in brackets."""
    return f"{with_interval(row)} ({row['chosen'].partition('=')[2]})"

"""Sweeps that leap: the time and memory of 10¹² episodes, and short sweeps beside playing every episode."""

import argparse
import sys
import tempfile
from pathlib import Path

from timing import call

PROBLEMS = {  # The source, and the risk measures.
    "zero-mean": ('source = "zero-mean"', '["cvar:0.2", "cvar:0.3", "cvar:0.5", "cvar:0.7"]'),
    "lake": ('source = "gym:FrozenLake8x8-v1", horizon = 100', '"cvar:0.9"'),
    "cliff": ('source = "gym:CliffWalkingSlippery-v1", horizon = 50', '"cvar:0.3"'),
    "taxi": ('source = "gym:Taxi-v4", horizon = 30', '"cvar:0.3"'),
}


def sweep(name, episodes, leap=True):
    """Linear-CVaR through the command line, from start to exit, with nothing compiled beforehand."""
    source, risks = PROBLEMS[name]
    seeds, settings = (256, 'bonus = "theory"') if name == "zero-mean" else (8, "pooled = true")
    agent = f'kind = "linear-cvar", replan = 1.01, leap = {str(leap).lower()}, {settings}'
    lines = f"episodes = {episodes}", f"seeds = {seeds}", f"risk = {risks}", f"env = {{{source}}}"
    with tempfile.TemporaryDirectory() as folder:
        (config := Path(folder, "sweep.toml")).write_text("\n".join([*lines, f"agents.linear = {{{agent}}}"]))
        command = sys.executable, "-m", "rsjax", "run", config, "--out", Path(folder, "out")
        return call(*command, JAX_COMPILATION_CACHE_DIR=str(Path(folder, "compiled")))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("problems", nargs="*", default=list(PROBLEMS))
    parser.add_argument("--beside", type=int, help="time this many episodes, leaping and one by one")
    options = parser.parse_args()
    for name in options.problems:
        if options.beside:
            ours, theirs = (sweep(name, options.beside, leap).cpu_seconds for leap in (True, False))
            print(f"{name}: {ours:.1f} CPU s leaping, and {theirs / ours:.2f} times that one by one", flush=True)
        else:
            run = sweep(name, 10**12)
            print(
                f"{name}: {run.seconds:.0f} s, {run.cpu_seconds:.0f} CPU s, {run.peak_bytes / 1e9:.2f} GB", flush=True
            )

"""Check that every agent of finished sweeps learned, and draw each sweep's regret bound and confidence sets.

An agent has learned if its mean regret in the last quarter of the episodes is under a quarter of that in the first.
The exit status is 1 if one has not.
"""

import argparse
from pathlib import Path

import rsjax
from rsjax.plot.curves import bound, set_size


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sweeps", type=Path, nargs="+", help="folders written by rsjax run")
    parser.add_argument("--out", type=Path, required=True, help="the folder for the figures")
    options, learned = parser.parse_args(), True
    options.out.mkdir(parents=True, exist_ok=True)
    print("| agent | risk | first quarter | last quarter | runs that kept the truth |\n|---|---|---|---|---|")
    for folder in options.sweeps:
        results = rsjax.open_results(folder)
        episodes = int(results.episode[-1])
        for agent in results.agent.values:
            for risk in results.risk.values:
                cell = results.sel(agent=agent, risk=risk)
                regret = cell.cumulative_regret.mean(("problem", "seed"))
                first, third, last = regret.interp(episode=[episodes / 4, 3 * episodes / 4, episodes]).values
                kept = cell.truth_in_set.isel(episode=-1)
                print(f"| `{agent}` | `{risk}` | {first:.2f} | {last - third:.2f} | {int(kept.sum())} of {kept.size} |")
                learned &= bool(last - third < first / 4)
        for draw in (bound, set_size):
            name = f"{folder.name}-{draw.__name__}.png".replace("_", "-")
            draw(results)[0].figure.savefig(options.out / name, dpi=110)
    raise SystemExit(0 if learned else "some agent's last quarter is not under a quarter of its first.")


if __name__ == "__main__":
    main()

"""Section 8.1 of Liang and Luo (JMLR 25, 2024), who report regret in the order RODI < RSVI2 < UCBVI."""

from report import options, print_table, with_interval

import rsjax
from rsjax import agents, analysis, envs

BONUSES = [0.03, 1.0]


def main():
    out = options(__doc__).parse_args().out
    kinds = {"rodi": agents.RODI, "rsvi2": agents.RSVI2, "ucbvi": agents.UCBVI}
    grids = {label: rsjax.Grid(kind(delta=0.005, log_term="theory"), bonus=BONUSES) for label, kind in kinds.items()}
    results = rsjax.run(envs.liang_luo(), grids, "entropic:1.1", episodes=10_000, seeds=32, out=out)
    table, rows = analysis.summary(results).set_index("agent"), []
    for bonus in BONUSES:
        found = {label: table.loc[f"{label}[bonus={bonus:g}]"] for label in kinds}
        order = " < ".join(sorted(kinds, key=lambda label, found=found: found[label]["mean"]))
        rows.append([f"{bonus:g}", *map(with_interval, found.values()), order])
    print_table(["bonus", *kinds, "order"], rows)


if __name__ == "__main__":
    main()

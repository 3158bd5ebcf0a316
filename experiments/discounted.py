"""The best mean, EVaR and CVaR at tail mass 0.1 on five discounted domains, beside the published figures.

    python experiments/discounted.py --data DIR [--out DIR]

The files are from github.com/MonkieDein/DRA-Q-LA (experiment/domain/csv): DIR/dra-q-la at commit 1860664e, and
DIR/dra-q-la-2024 at commit 2b11178f. The published figures are Monte Carlo estimates, for particular policies, by Hau,
Petrik and Ghavamzadeh (AISTATS 2023). The discounts are those of RiskMDPs.jl.
"""

import argparse
from pathlib import Path
from typing import NamedTuple

import rsjax


class Domain(NamedTuple):
    file: str
    start: int
    discount: float
    horizon: int
    resolution: float
    published: tuple[str, str, str]  # Mean, EVaR, CVaR.


DOMAINS = [
    Domain("dra-q-la/machine.csv", 1, 0.8, 100, 0.001, ("-0.98", "-6.73", "-4.56")),
    Domain("dra-q-la/ruin.csv", 8, 0.95, 200, 0.0005, ("17.10", "5.34", "8.27")),
    Domain("dra-q-la/inventory1.csv", 1, 0.9, 100, 0.02, ("219", "189", "195")),
    Domain("dra-q-la/riverswim.csv", 1, 0.98, 100, 0.05, ("871", "303", "382")),
    Domain("dra-q-la-2024/inventory2.csv", 1, 0.8, 100, 0.013, ("128", "67.4", "76.6")),
]
COLUMNS = (
    "domain",
    "start, discount, horizon",
    "mean (published)",
    "EVaR (published)",
    "CVaR (published)",
    "CVaR's bracket",
    "its width",
    "resolution",
)


def cells(domain, data):
    options = {name: getattr(domain, name) for name in ("start", "discount", "horizon", "resolution")}
    mdp = rsjax.load(data / domain.file, **options)
    *_, cvar = solutions = [rsjax.solve(mdp, spec) for spec in ("mean", "evar:0.1", "cvar:0.1")]
    return (
        Path(domain.file).stem,
        f"{domain.start}, {domain.discount}, {domain.horizon}",
        *(f"{solution.value:.4f} ({figure})" for solution, figure in zip(solutions, domain.published, strict=True)),
        f"{cvar.lower:.3f} to {cvar.upper:.3f}",
        f"{(cvar.upper - cvar.lower) / abs(cvar.value):.2%}",
        f"{domain.resolution:g}",
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--data", type=Path, required=True, help="the folder that holds dra-q-la/ and dra-q-la-2024/")
    parser.add_argument("--out", type=Path, help="also write the table to OUT/discounted.md")
    options = parser.parse_args()
    for domain in DOMAINS:
        if not (options.data / domain.file).is_file():
            parser.error(f"{options.data / domain.file} is missing; --help says where to get it.")
    table = ""
    for row in (COLUMNS, ["---"] * len(COLUMNS), *DOMAINS):
        table += (line := f"| {' | '.join(cells(row, options.data) if isinstance(row, Domain) else row)} |\n")
        print(line, end="", flush=True)
    if options.out:
        options.out.mkdir(parents=True, exist_ok=True)
        (options.out / "discounted.md").write_text(table, encoding="utf-8")


if __name__ == "__main__":
    main()

"""The README's picture: a year's cost of a 2,000-state maintenance model, under the best mean and the best CVaR."""

import sys
from pathlib import Path

import matplotlib.pyplot as plt
from report import options, print_table

import rsjax
from rsjax import bellman

sys.path.insert(0, str(Path(__file__).parents[1]))
from tests.bellman.models import maintenance

RISK = "cvar:0.05"


def main():
    out, mdp = options(__doc__).parse_args().out, maintenance()
    usual, careful = rsjax.solve(mdp, "mean"), rsjax.solve(mdp, RISK)
    rows = {
        "best mean": (usual.mean, bellman.score(mdp, usual.policy, RISK).value),
        "best CVaR": (careful.mean, careful.value),
    }
    print_table(["policy", "mean", RISK], [[name, *(f"{cost:,.0f}" for cost in row)] for name, row in rows.items()])
    print(f"The best CVaR lies between {careful.lower:,.0f} and {careful.upper:,.0f}.")
    picture, ax = plt.subplots(figsize=(9, 3.4), layout="constrained")
    for solution, (name, (mean, cvar)), style in zip([usual, careful], rows.items(), ["k--", "C0-"], strict=True):
        order = solution.distribution.atoms.argsort()
        costs, probs = solution.distribution.atoms[order], solution.distribution.probs[order]
        label = f"{name}: {mean:,.0f} on average, and {cvar:,.0f} in the worst 5%"
        ax.plot(costs, 1 - probs.cumsum(), style, drawstyle="steps-post", label=label)
    ax.set(
        xlabel="a year's cost", xlim=(2500, 11_000), ylabel="chance of a higher cost", yscale="log", ylim=(1e-3, 1.2)
    )
    ax.set_yticks([0.001, 0.01, 0.05, 0.1, 1], ["0.1%", "1%", "5%", "10%", "100%"])
    ax.grid(alpha=0.3)
    ax.legend(title="the policy with the", alignment="left")
    out.mkdir(parents=True, exist_ok=True)
    picture.savefig(out / "maintenance.png", dpi=110)


if __name__ == "__main__":
    main()

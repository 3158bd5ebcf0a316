"""Linear-CVaR on three problems with real rewards, and its last policies under a simulation in plain NumPy.

Each sweep sets `pooled`, `replan`, and a bonus of tau / 20 times one reward's range, which suits runs this short. Its
time includes the start, the solver and an empty compilation cache, so give a new folder.
inventory1.csv is the file that discounted.py describes, and is left out without --data.
"""

import itertools
import sys
import tempfile
from pathlib import Path

import numpy as np
import pandas as pd
from benchmarks.timing import call
from report import options, print_table

import rsjax

SEEDS, EPISODES, SIMULATED = 4, 100_000, 1_000_000


def plant():
    """The manual's plant.csv."""
    rows = []
    for wear, spares, fit, order in itertools.product(range(100), range(5), (0, 1), (0, 1)):
        left, age = spares - fit + order, 0 if fit else wear
        if fit <= spares and spares + order <= 4:
            pair = f"wear {wear}, {spares} spare", ["wait", "order", "fit", "fit and order"][2 * fit + order]
            cost, breaks = 3.17 * spares + 212.40 * order + 95.35 * fit + 0.83 * age, 0.002 + 0.35 * (age / 99) ** 3
            rows.append((*pair, f"wear 0, {max(left - 1, 0)} spare", breaks, cost + (1480.60 if left else 4975.25)))
            for more, chance in enumerate([0.1, 0.25, 0.3, 0.25, 0.1]):
                rows.append((*pair, f"wear {min(age + 3 * more, 99)}, {left} spare", (1 - breaks) * chance, cost))
    return pd.DataFrame(rows, columns=["state", "action", "next_state", "probability", "cost"]).round({"cost": 2})


def put():
    """An American put with strike 100. The price starts at 100, and rises by 2% with probability 0.45 or else falls."""
    rows = []
    for node in range(101):
        rows += [(node, 0, min(node + 1, 100), 0.45, 0), (node, 0, max(node - 1, 0), 0.55, 0)]
        rows.append((node, 1, 101, 1, max(0, 100 - 100 * 1.02 ** (node - 50))))
    return pd.DataFrame(rows, columns=["state", "action", "next_state", "probability", "reward"])


def simulated_cvar(mdp, policy, tau):
    """The mean of the worst share tau of simulated returns, as rewards. It reads only the two objects' arrays."""
    random, total = np.random.default_rng(0), np.zeros(SIMULATED)
    state, cumulative = random.choice(mdp.num_states, SIMULATED, p=mdp.start), mdp.probability[0].cumsum(-1)
    for step in range(mdp.horizon):
        cell = np.floor((total - policy.origin[step, state]) * policy.density).clip(0, policy.table.shape[2] - 1)
        action = policy.table[step, state, cell.astype(int)]
        outcome = (random.random((SIMULATED, 1)) >= cumulative[state, action, :-1]).sum(1)
        total += mdp.discount**step * mdp.reward[0, state, action, outcome]
        state = mdp.next_state[0, state, action, outcome]
    return np.sort(total)[: round(tau * SIMULATED)].mean()


def row(out, source, tau, **env):
    config, folder = out / f"{source.stem}.toml", out / source.stem
    settings = ", ".join(f"{name} = {value!r}" for name, value in {"source": str(source.resolve()), **env}.items())
    mdp = rsjax.load(source, **env)
    bonus = tau * rsjax.agents.Task.of(rsjax.Problem(mdp)).reward_width / 20
    config.write_text(
        f'episodes = {EPISODES}\nseeds = {SEEDS}\nrisk = "cvar:{tau}"\nkeep_policies = true\nenv = {{{settings}}}\n'
        f'agents.linear = {{kind = "linear-cvar", bonus = {bonus}, pooled = true, replan = 1.01, leap = false}}\n'
    )
    with tempfile.TemporaryDirectory() as cache:
        process = call(sys.executable, "-m", "rsjax", "run", config, "--out", folder, JAX_COMPILATION_CACHE_DIR=cache)
    last = rsjax.open_results(folder).isel(episode=-1)
    optimum, policies = (
        rsjax.solve(mdp, f"cvar:{tau}").value,
        (rsjax.sweep.open_policy(folder, seed=n) for n in range(SEEDS)),
    )
    values = np.abs([simulated_cvar(mdp, policy, tau) for policy in policies])
    return (
        f"{source.stem}, CVaR {tau}",
        f"{optimum:,.5g}",
        f"{values.min():,.5g} to {values.max():,.5g}",
        f"{np.abs(values / optimum - 1).max():.1%}",
        f"{last.cumulative_regret.mean() / EPISODES:.3g} ± {last.regret_error.mean() / EPISODES:.2g}",
        f"{process.seconds:.0f} s",
        f"{process.peak_bytes / 1e9:.2f} GB",
    )


def main():
    parser = options(__doc__)
    parser.add_argument("--data", type=Path, help="the folder that holds dra-q-la/")
    given = parser.parse_args()
    (out := given.out).mkdir(parents=True, exist_ok=True)
    for table in plant, put:
        table().to_csv(out / f"{table.__name__}.csv", index=False)
    rows = [row(out, out / "plant.csv", 0.05, horizon=52, start="wear 0, 0 spare")]
    rows.append(row(out, out / "put.csv", 0.7, horizon=50, start=50))
    if given.data:
        rows.append(row(out, given.data / "dra-q-la/inventory1.csv", 0.1, horizon=100, start=1, discount=0.9))
    print_table(["problem", "optimum", "last policies", "worst gap", "regret an episode", "time", "memory"], rows)


if __name__ == "__main__":
    main()

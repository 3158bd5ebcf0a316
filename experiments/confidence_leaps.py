"""Every confidence-set agent at its theorem's own radius, to 10¹² episodes."""

import time

from report import figure, options, print_table

import rsjax
from rsjax import agents, envs, hypotheses

RISK, EPISODES, SEEDS, GROWTH = "cvar:0.3", 10**12, 4, 1.1
DISCOUNTED = {"states": 2, "rewards": 2, "horizon": 2, "discount": 0.9}


def greedy_values():
    problem = envs.random_values()
    return rsjax.Problem(problem.mdp, values=hypotheses.greedy_closure(problem.models, RISK))


CASES = [
    ("M-MLE", "random-models", agents.RSDisRLM("mle"), envs.random_models),
    ("M-LSR", "random-models", agents.RSDisRLM("lsr"), envs.random_models),
    ("low rank", "random-low-rank", agents.RSDisRLLowRank(), lambda: envs.random_low_rank(seed=2)),
    ("V-MLE", "random-values", agents.RSDisRLV("mle"), envs.random_values),
    ("V-LSR", "random-values", agents.RSDisRLV("lsr"), envs.random_values),
    ("V-MLE", "its greedy closure", agents.RSDisRLV("mle"), greedy_values),
    ("M-MLE", "random-mixture", agents.RSDisRLM("mle"), envs.random_mixture),
    ("M-LSR", "random-mixture", agents.RSDisRLM("lsr"), envs.random_mixture),
    ("M-MLE", "discounted models", agents.RSDisRLM("mle"), lambda: envs.random_models(discount=0.9)),
    ("M-LSR", "small discounted mixture", agents.RSDisRLM("lsr"), lambda: envs.random_mixture(**DISCOUNTED)),
]


def row(name, label, agent, build, out):
    start, learner = time.process_time(), agents.Replan(agent.replace(radius="theory"), GROWTH)
    folder = out / f"{name}-{label}".replace(" ", "-")
    results = rsjax.run(build(), learner, RISK, episodes=EPISODES, seeds=SEEDS, out=folder, progress=False).squeeze()
    regret = results.cumulative_regret.mean("seed").interp(episode=[1e3, 1e6, 1e9, EPISODES])
    kept = f"{int(results.truth_in_set[:, -1].sum())} of {SEEDS}"
    return [name, label, *map(figure, regret.values), kept, f"{time.process_time() - start:.0f}"]


if __name__ == "__main__":
    out = options(__doc__).parse_args().out
    header = ["agent", "problem", "regret at 10³", "10⁶", "10⁹", "10¹²", "kept the truth", "CPU seconds"]
    print_table(header, (row(*case, out) for case in CASES))

"""Episodes a second of CPU time for every agent, with exact regret, at the demo's size and at a larger one."""

import argparse

import jax

from rsjax.agents.registry import KINDS
from rsjax.sweep.benchmark import SIZES, case, episodes_a_second
from rsjax.sweep.plan.jobs import prepare_sweep
from rsjax.sweep.request.arguments import Request


def rate(kind, size):
    job = prepare_sweep(Request.of(*case(kind, size), episodes=1000, seeds=1)).jobs[0]
    # The neural agent's policy may be scored only once in hundreds of episodes.
    return episodes_a_second(job, job.width, 1000 if kind == "neural-disrl" else 1)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("kinds", nargs="*", default=list(KINDS))
    columns = [
        "S = {states}, A = {actions}, d = {dimension}, H = {horizon}, M = {rewards}".format(**sizes)
        for sizes in SIZES.values()
    ]
    print(f"jax {jax.__version__} on {jax.devices()[0].device_kind}\n\n| agent | {' | '.join(columns)} |\n|---|---|---|")
    for kind in parser.parse_args().kinds:
        print(f"| `{kind}` | " + " | ".join(f"{rate(kind, size):,.0f}" for size in SIZES) + " |", flush=True)


if __name__ == "__main__":
    main()

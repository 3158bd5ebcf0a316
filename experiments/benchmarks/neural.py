"""Environment steps a CPU second on `trading`, training included: NeuralDisRL, a plain DQN, and an earlier rsjax.

Each contender is compiled in a process of its own. They then take turns, so that a ratio compares neighbouring moments.
"""

import argparse
import contextlib
import os
import subprocess
import sys
import time

import jax
import numpy as np
import plain_dqn

import rsjax
from rsjax import agents, envs, risk

ENSEMBLES = (10, 3, 1)


def serve(learner, networks, seeds, episodes):
    """Answer each line of input with the steps a second of one training run."""
    env = envs.trading()

    def one_run(key):
        if learner == "dqn":  # As many gradient steps as all of the members take together.
            return plain_dqn.train(env, key, episodes, networks * agents.NeuralDisRL().updates)
        return rsjax.simulate(env, agents.NeuralDisRL(members=networks), risk.CVaR(0.1), key, episodes=episodes).policy

    keys = jax.random.split(jax.random.key(0), seeds)
    function, keys = (one_run, keys[0]) if seeds == 1 else (jax.vmap(one_run), keys)
    compiled = jax.jit(function).lower(keys).compile()
    for _ in sys.stdin:
        started = time.process_time()
        jax.block_until_ready(compiled(keys))
        print(seeds * episodes * env.horizon / (time.process_time() - started), flush=True)


def race(contenders, options):
    """The speed of each (learner, networks) in each turn."""
    with contextlib.ExitStack() as stack:
        children = {}
        for learner, networks in contenders:
            sizes = f"--seeds={options.seeds}", f"--episodes={options.episodes}"
            children[learner, networks] = stack.enter_context(
                subprocess.Popen(
                    [sys.executable, __file__, "--serve", learner, str(networks), *sizes],
                    env=os.environ | ({"PYTHONPATH": options.earlier} if learner == "earlier" else {}),
                    stdin=subprocess.PIPE,
                    stdout=subprocess.PIPE,
                    text=True,
                )
            )
            turn(children[learner, networks])
        speeds = np.array([[turn(child) for child in children.values()] for _ in range(options.turns)])
    return dict(zip(contenders, speeds.T, strict=True))


def turn(child):
    print(file=child.stdin, flush=True)
    return float(child.stdout.readline())


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--earlier", help="a folder that holds another version's package, to run with its defaults")
    parser.add_argument("--members", type=int, nargs="+", default=ENSEMBLES)
    parser.add_argument("--seeds", type=int, default=1, help="that are batched together")
    parser.add_argument("--episodes", type=int, default=800)
    parser.add_argument("--turns", type=int, default=9)
    parser.add_argument("--serve", nargs=2, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.serve:
        serve(options.serve[0], int(options.serve[1]), options.seeds, options.episodes)
        return
    earlier = [("earlier", agents.NeuralDisRL().members)] if options.earlier else []
    speeds = race([(learner, count) for count in options.members for learner in ("neural", "dqn")] + earlier, options)
    print(f"jax {jax.__version__} on {jax.devices()[0].device_kind}; medians of {options.turns} turns\n")
    print("| members | steps a second | the DQN's | over the DQN |" + " over the earlier version |" * len(earlier))
    print("|---" * (4 + len(earlier)) + "|")
    for count in options.members:
        ours, dqn = speeds["neural", count], speeds["dqn", count]
        ratios = "".join(f" {np.median(ours / other):.2f} |" for other in [dqn, *map(speeds.get, earlier)])
        print(f"| {count} | {np.median(ours):,.0f} | {np.median(dqn):,.0f} |{ratios}")
    for contender in earlier:
        print(f"\nThe earlier version takes {np.median(speeds[contender]):,.0f} steps a second.")


if __name__ == "__main__":
    main()

"""Environment steps a second of NeuralDisRL on `trading`, training included: seeds batched, and one at a time."""

import argparse
import time

import jax
import numpy as np

import rsjax
from rsjax import agents, envs, risk


def measure(function, calls, repeats):
    """Seconds to compile `function`, and the least (wall, CPU) seconds to call it on each of `calls`."""
    started = time.perf_counter()
    compiled = jax.jit(function).lower(calls[0]).compile()
    compiling, timings = time.perf_counter() - started, []
    for _ in range(repeats):
        wall, cpu = time.perf_counter(), time.process_time()
        for argument in calls:
            jax.block_until_ready(compiled(argument))
        timings.append((time.perf_counter() - wall, time.process_time() - cpu))
    return compiling, *np.min(timings, axis=0)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, default=8)
    parser.add_argument("--episodes", type=int, default=240)
    parser.add_argument("--repeats", type=int, default=2)
    options = parser.parse_args()
    env, keys = envs.trading(), jax.vmap(jax.random.key)(np.arange(options.seeds))

    def one_run(key):
        return rsjax.simulate(env, agents.NeuralDisRL(), risk.CVaR(0.1), key, episodes=options.episodes).state

    forms = {
        "one seed at a time": measure(one_run, list(keys), options.repeats),
        f"{options.seeds} seeds batched": measure(jax.vmap(one_run), [keys], options.repeats),
    }
    steps, (_, base_wall, base_cpu) = options.seeds * options.episodes * env.horizon, forms["one seed at a time"]
    print(f"jax {jax.__version__} on {jax.devices()[0].device_kind}\n")
    print("| form | steps/s | ratio | steps per CPU second | ratio | compile (s) |\n|---|---|---|---|---|---|")
    for name, (compiling, wall, cpu) in forms.items():
        speeds = f"{steps / wall:,.0f} | {base_wall / wall:.2f} | {steps / cpu:,.0f} | {base_cpu / cpu:.2f}"
        print(f"| {name} | {speeds} | {compiling:.1f} |")


if __name__ == "__main__":
    main()

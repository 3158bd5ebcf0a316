"""How time and memory grow with seeds, episodes and horizon, and what the demo costs. All through the command line."""

import sys
import tempfile
from pathlib import Path

from timing import call, rsjax_run


def main():
    print("| sweep | whole process (s) | playing (s) | compiling (s) | peak memory (GB) |\n|---|---|---|---|---|")

    def show(name, sweep):
        seconds = f"{sweep.process.seconds:.1f} | {sweep.playing:.2f} | {sweep.compiling:.1f}"
        print(f"| {name} | {seconds} | {sweep.process.peak_bytes / 1e9:.2f} |", flush=True)

    with tempfile.TemporaryDirectory() as cache:
        show(
            "horizon 200, one episode, nothing cached",
            rsjax_run(cache, seeds=1, episodes=1, env='source = "zero-mean", horizon = 200'),
        )
        show("horizon 6, one episode, nothing cached", rsjax_run(cache, seeds=1, episodes=1))
        for seeds, episodes in ((1024, 1000), (10_240, 1000), (1024, 10_000), (10_000, 10_000)):
            show(
                f"{seeds:,} runs of {episodes:,} episodes",
                rsjax_run(cache, seeds=seeds, episodes=episodes, top='memory = "2GB"'),
            )
    print("\n| `rsjax demo` | seconds | programs compiled | peak memory (GB) |\n|---|---|---|---|")
    with tempfile.TemporaryDirectory() as folder:
        for start in ("first start", "second start"):
            environment = {"JAX_COMPILATION_CACHE_DIR": f"{folder}/cache", "JAX_LOG_COMPILES": "1"}
            demo = call(sys.executable, "-m", "rsjax", "demo", "--out", Path(folder, start), **environment)
            compiled = demo.output.count("Finished XLA compilation") - demo.output.count("compilation cache hit")
            print(f"| {start} | {demo.seconds:.0f} | {compiled} | {demo.peak_bytes / 1e9:.2f} |", flush=True)


if __name__ == "__main__":
    main()

"""Peak memory and time of the confidence-set agents on two finite classes of a useful size, each in its own process."""

import argparse
import json
import runpy
import sys
import warnings
from pathlib import Path

import numpy as np
from timing import call

import rsjax
from rsjax import agents, hypotheses, io

LEARNERS = {
    "m-lsr": agents.RSDisRLM("lsr"),
    "m-mle": agents.RSDisRLM("mle"),
    "v-lsr": agents.RSDisRLV("lsr"),
    "v-mle": agents.RSDisRLV("mle"),
}
COLUMNS = ["class", "agent", "peak memory", "seconds in all", "ms an episode", "regret", "in the last tenth", "kept"]


def lava(data, horizon=30):
    """The 10 × 10 grid at 27 values of `slip`, of which the truth has 0.2."""
    family = runpy.run_path(str(Path(__file__).parents[2] / "tests" / "bellman" / "models.py"))["lava"]
    slips = np.arange(1, 28) / 100
    return family(horizon=horizon, slip=0.2), hypotheses.ModelClass.of(family(horizon=horizon, slip=s) for s in slips)


def riverswim(data, horizon=40):
    """The 100 models of MDPs.jl, of which the first is the truth."""
    path, options = data / "mdps-jl" / "riverswim.csv", {"horizon": horizon, "start": 0, "resolution": 5}
    return rsjax.load(path, model=0, **options), hypotheses.ModelClass.of(io.load_models(path, **options))


CLASSES = {"lava": lava, "riverswim": riverswim}


def measure(arguments, name, learner):
    """Seconds an episode of one run, the mean regret in all and in the last tenth, and the runs that kept the truth."""
    truth, models = CLASSES[name](arguments.data, *arguments.horizon)
    classes = {"models": models} if learner[0] == "m" else {"values": hypotheses.optimal_values(models, arguments.risk)}
    sizes = {"episodes": arguments.episodes, "seeds": arguments.seeds}
    results = rsjax.run(rsjax.Problem(truth, **classes), LEARNERS[learner], arguments.risk, **sizes, progress=False)
    regret = results.cumulative_regret.mean("seed").squeeze()
    late = regret[-1] - regret.interp(episode=0.9 * arguments.episodes)
    playing = (results.wall_seconds - results.compile_seconds) / results.played_episodes
    return [playing, float(regret[-1]), float(late), int(results.truth_in_set.isel(episode=-1).sum())]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", default=list(CLASSES))
    parser.add_argument("--data", type=Path, required=True, help="the folder of third-party MDP files")
    parser.add_argument("--agents", nargs="+", choices=LEARNERS, default=["m-lsr"])
    parser.add_argument("--risk", default="cvar:0.5")
    parser.add_argument("--horizon", type=int, nargs=1, default=[], help="in place of 30 for lava and 40 for riverswim")
    parser.add_argument("--episodes", type=int, default=200)
    parser.add_argument("--seeds", type=int, default=8)
    parser.add_argument("--one", nargs=2, help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    warnings.filterwarnings("ignore", "the value class is not Bellman complete", rsjax.RsjaxWarning)
    if arguments.one:
        print("\n" + json.dumps(measure(arguments, *arguments.one)))
        return
    print(f"| {' | '.join(COLUMNS)} |\n|{'---|' * len(COLUMNS)}")
    for name in arguments.names:
        for learner in arguments.agents:
            process = call(sys.executable, *sys.argv, "--one", name, learner)
            playing, regret, late, kept = json.loads(process.output.splitlines()[-1])
            cells = f"{process.peak_bytes / 1e9:.2f} GB", f"{process.seconds:.0f}", f"{1e3 * playing:.2f}"
            learning = f"{regret:,.1f}", f"{late:,.1f}", f"{kept} of {arguments.seeds}"
            print(f"| {' | '.join([name, learner, *cells, *learning])} |", flush=True)


if __name__ == "__main__":
    main()

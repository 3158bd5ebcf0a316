"""Episodes a second of an rlberry-scool agent on a model of `zero-mean`. Run it with that package's own Python.

Usage: python rlberry_peer.py lsvi-ucb|ucbvi MODEL.npz EPISODES
"""

import sys
import time

import numpy as np
from rlberry.envs import FiniteMDP
from rlberry_scool.agents import LSVIUCBAgent, UCBVIAgent
from rlberry_scool.agents.features import FeatureMap

name, model, episodes = sys.argv[1], dict(np.load(sys.argv[2])), int(sys.argv[3])


class Env(FiniteMDP):
    def reward_fn(self, state, action, next_state):
        return self.rng.choice(3, p=model["pays"][state, action]) / 2  # These agents take rewards in [0, 1].


class Features(FeatureMap):
    def __init__(self, env):
        self.shape = model["features"].shape[-1:]

    def map(self, observation, action):
        return model["features"][observation, action]


def agent():
    env = Env(model["pays"] @ [0, 0.5, 1], model["moves"])
    env.reward_range = (0, 1)
    if name == "ucbvi":
        return UCBVIAgent(env, horizon=6, stage_dependent=True)
    return LSVIUCBAgent(env, horizon=6, feature_map_fn=Features, gamma=1.0)


agent().fit(3)  # numba compiles here.
started = time.perf_counter()
agent().fit(episodes)
print(f"{episodes / (time.perf_counter() - started):.1f} episodes/s")

"""MDPs as plain dictionaries, so that tests compare what a reader found without using the library's recursions."""

from collections import defaultdict

import numpy as np


def outcomes(mdp, step=0):
    """{(state, action, next state, reward or cost): probability} in the user's ids, without the terminal states."""
    states, actions, sign = mdp.labels.states, mdp.labels.actions, 1 if mdp.labels.sense == "reward" else -1
    step = 0 if mdp.stationary else step
    return {
        (states[s], actions[a], states[mdp.next_state[step, s, a, o]], sign * float(mdp.reward[step, s, a, o])): round(
            float(mdp.probability[step, s, a, o]), 14
        )
        for s, a, o in np.argwhere(mdp.probability[step] > 0)
        if not mdp.terminal[s]
    }


def terminal(mdp):
    return [mdp.labels.states[index] for index in np.flatnonzero(mdp.terminal)]


def start(mdp):
    return {mdp.labels.states[index]: float(mdp.start[index]) for index in np.flatnonzero(mdp.start)}


def best_mean(mdp):
    """The best expected total reward, by value iteration over the dictionaries."""
    values, sign = defaultdict(float), 1 if mdp.labels.sense == "reward" else -1
    if mdp.terminal_reward is not None:
        values.update(zip(mdp.labels.states, mdp.terminal_reward, strict=True))
    for step in reversed(range(mdp.horizon)):
        q = defaultdict(lambda: defaultdict(float))
        for (state, action, to, reward), probability in outcomes(mdp, step).items():
            q[state][action] += probability * (sign * reward + mdp.discount * values[to])
        ended = {state: mdp.discount * values[state] for state in terminal(mdp)}
        values = defaultdict(float, ended | {state: max(row.values()) for state, row in q.items()})
    return sum(probability * values[state] for state, probability in start(mdp).items())

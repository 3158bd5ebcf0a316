"""Textbook problems and those of papers, written from their descriptions."""

import math
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from rsjax.core import check_count, check_number
from rsjax.mdp import MDP, Id, Problem, from_arrays, from_linear, from_outcomes
from rsjax.mdp.model import check_horizon


def _from_rows(rows: Iterable[Sequence[float]], states: Sequence[Id], actions: Sequence[Id], **options: Any) -> MDP:
    """An MDP from rows of (state, action, next state, probability, reward), by index."""
    return from_outcomes(*zip(*rows, strict=True), states=states, actions=actions, **options)


def riverswim(*, horizon: int = 20, states: int = 6, small: float = 1, large: float = 5) -> MDP:
    """A chain with a small sure reward at the near bank and a large one upstream: a test of exploration.

    After Strehl and Littman (2008), with this library's numbers. "left" always moves one state downstream, and pays
    `small` in state 0. "right" moves upstream with probability 0.6, stays with 0.35 and slips back with 0.05. In the
    last state it pays `large`, and slips back with probability 0.4.
    """
    last = check_count("states", states, at_least=2, at_most=10**6) - 1
    check_horizon(horizon)
    check_number("small", small)
    check_number("large", large)
    rows = [(state, 0, max(state - 1, 0), 1.0, small * (state == 0)) for state in range(states)]
    for state in range(last):
        rows += [(state, 1, max(state + move, 0), chance, 0) for move, chance in [(1, 0.6), (0, 0.35), (-1, 0.05)]]
    rows += [(last, 1, last, 0.6, large), (last, 1, last - 1, 0.4, large)]
    return _from_rows(rows, range(states), ["left", "right"], horizon=horizon)


def machine_replacement(
    *, horizon: int = 12, states: int = 5, failure: float = 0.2, replacement: float = 2, breakdown: float = 8
) -> MDP:
    """Replace a wearing machine at a known price, or run it and risk a costly breakdown.

    The state is the wear. Under "run" the machine breaks with a probability that rises evenly from 0 when new to
    `failure` when most worn, which pays ``-breakdown`` and brings a new one. Otherwise its wear grows by one with
    probability 0.5. "replace" pays ``-replacement``.
    """
    last = check_count("states", states, at_least=2, at_most=10**6) - 1
    check_horizon(horizon)
    check_number("failure", failure, at_least=0, at_most=1)
    check_number("replacement", replacement)
    check_number("breakdown", breakdown)
    rows: list[tuple[float, ...]] = []
    for wear in range(states):
        breaks = failure * wear / last
        rows += [(wear, 0, after, (1 - breaks) / 2, 0) for after in (wear, min(wear + 1, last))]
        rows += [(wear, 0, 0, breaks, -breakdown), (wear, 1, 0, 1, -replacement)]
    return _from_rows(rows, range(states), ["run", "replace"], horizon=horizon)


def gamblers_ruin(*, horizon: int = 10, target: int = 8, win: float = 0.6) -> MDP:
    """Stake part of a capital on a biased coin until it is lost or reaches a target.

    The state is the capital, at first half of `target`. The action is the stake, from 0 to what can be paid and no
    more than the target needs. It is won with probability `win`. The return is the change in capital.
    """
    check_count("target", target, at_least=2, at_most=2000)
    check_horizon(horizon)
    check_number("win", win, at_least=0, at_most=1)
    rows = [
        (capital, stake, capital + gain, chance, gain)
        for capital in range(1, target)
        for stake in range(min(capital, target - capital) + 1)
        for gain, chance in [(stake, win), (-stake, 1 - win)]
    ]
    return _from_rows(rows, range(target + 1), range(target // 2 + 1), horizon=horizon, start=target // 2)


def inventory(
    *, horizon: int = 6, capacity: int = 3, demand: float = 0.5, price: float = 3, cost: float = 1, holding: float = 1
) -> MDP:
    """Order stock for a random demand; unmet demand is lost and unsold stock costs money to hold.

    The state is the stock, at first 0, and the action is the order, which arrives at once and must fit in
    `capacity`. Demand is Binomial(`capacity`, `demand`). A step pays `price` for each sale, less `cost` for each unit
    ordered and `holding` for each unit left.
    """
    check_count("capacity", capacity, at_most=150)
    check_horizon(horizon)
    check_number("demand", demand, at_least=0, at_most=1)
    for name, value in [("price", price), ("cost", cost), ("holding", holding)]:
        check_number(name, value)
    sizes = range(capacity + 1)
    probs = [math.comb(capacity, wanted) * demand**wanted * (1 - demand) ** (capacity - wanted) for wanted in sizes]
    rows = []
    for stock in sizes:
        for order in range(capacity - stock + 1):
            for wanted, chance in enumerate(probs):
                sold = min(wanted, stock + order)
                left = stock + order - sold
                rows.append((stock, order, left, chance, price * sold - cost * order - holding * left))
    return _from_rows(rows, sizes, sizes, horizon=horizon)


def betting_game(*, horizon: int = 10) -> MDP:
    """The betting game of Rigter, Duckworth, Lacerda and Hawes: favourable bets with a rare jackpot.

    The state is the money, at first 5 and at most 100. A bet of 0 to min(5, money) is won (0.7), won ten times over
    (0.05) or lost (0.25). The last step pays the final money less 100, and the others pay 0.
    """
    check_count("horizon", horizon, at_most=1000)
    rows = [
        (step, money, bet, after, chance, (after - 100) * (step == horizon - 1))
        for step in range(horizon)
        for money in range(101)
        for bet in range(min(5, money) + 1)
        for after, chance in [(min(money + bet, 100), 0.7), (min(money + 10 * bet, 100), 0.05), (money - bet, 0.25)]
    ]
    step, *outcomes = zip(*rows, strict=True)
    return from_outcomes(*outcomes, step=step, horizon=horizon, start=5)


def history_matters(*, horizon: int = 2) -> MDP:
    """Two steps in which the best CVaR policy must remember its first reward, so that no Markov policy is optimal.

    The first step pays 5000 (0.88) or −5000 (0.12). Then "hold" pays 0, and "gamble" pays −10000 (0.25) or 20000
    (0.75). The best CVaR at 0.1 is −1000, by gambling only after the loss; the best Markov policy gets −5000.
    """
    rows = [
        (0, 0, 1, 0.88, 5000),
        (0, 0, 1, 0.12, -5000),
        (1, 0, 2, 1.0, 0),
        (1, 1, 2, 0.25, -10000),
        (1, 1, 2, 0.75, 20000),
    ]
    return _from_rows(rows, ["start", "choice", "end"], ["hold", "gamble"], horizon=horizon)


def liang_luo(*, horizon: int = 5) -> MDP:
    """Four risky actions and a safe one: the experiment in §8.1 of Liang and Luo (JMLR 25, 2024).

    Actions 1 to 4 lead to state 1 with probability 0.5, and otherwise evenly to states 2 to 4. Action 5 leads to
    state 5 with probability 0.999, and otherwise evenly to states 1 to 4. Leaving state 1 pays 1, and leaving state 5
    pays 0.4. The start, state 0, is assumed to move like the others.
    """
    risky, safe = [0, 0.5, *[0.5 / 3] * 3, 0], [0, *[0.001 / 4] * 4, 0.999]
    transitions = np.broadcast_to([*[risky] * 4, safe], (6, 5, 6))
    rewards = np.broadcast_to(np.array([0, 1, 0, 0, 0, 0.4])[:, None], (6, 5))
    return from_arrays(transitions, rewards, horizon=horizon, actions=range(1, 6))


def zero_mean(*, horizon: int = 6) -> Problem:
    """A linear MDP in which every action has mean reward 0, so that only risk tells policies apart.

    Appendix I.6 gives the sizes (S = 3, A = 2, d = 2, H = 6, M = 3). The numbers are this library's.
    """
    weight = np.array([[0.1, 0.9], [0.8, 0.2], [0.3, 1.0]])
    return from_linear(
        np.stack([weight, 1 - weight], -1),
        next_state_laws=[[0.1, 0.3, 0.6], [0.6, 0.3, 0.1]],
        reward_laws=[[0.5, 0, 0.5], [0.02, 0.96, 0.02]],
        rewards=[-1, 0, 1],
        horizon=horizon,
    )

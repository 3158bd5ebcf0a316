"""The five confidence-set algorithms as one would write them in NumPy: a loop over episodes, vectorised over the class.

These are the baselines of confidence.py. Each function does once what no seed changes, and returns ``run(seed,
episodes)``, which gives the cumulative regret. They keep running statistics, record no diagnostics, and assume a
stationary truth with every outcome listed, a fixed start, and models that differ in their transitions only (LSR).
"""

import numpy as np

import rsjax
from rsjax import bellman, hypotheses
from rsjax.agents import ModelLSR, Task
from rsjax.hypotheses.policy_class import step_rules
from rsjax.operators.host_push import push_on_host


def simulator(mdp, risk, policies):
    """``play(policy, draws)``, which yields each step's (h, s, y, a, outcome, s', r), and each policy's regret."""
    cumulative, next_state, shift = mdp.probability[0].cumsum(-1), mdp.next_state[0].tolist(), mdp.shift[0].tolist()
    cumulative[..., -1] = 1
    shape = (mdp.num_states, mdp.lattice.size)
    actions = np.zeros((len(policies), mdp.horizon, *shape), np.int8)
    for index, policy in enumerate(policies):
        for step, rule in enumerate(step_rules(mdp, policy)):
            actions[index, step] = rule.argmax(-1)[:, np.minimum(np.arange(shape[1]), rule.shape[1] - 1)]
    laws = [rsjax.Distribution(mdp.lattice.atoms, push_on_host(mdp, policy).probs) for policy in policies]
    gaps = bellman.plan(mdp, risk).value - np.array([cvar(law, risk.tau) for law in laws])

    def play(policy, draws, uniform=()):
        state = level = 0
        for step, draw in enumerate(draws):
            action = uniform[step] if len(uniform) and uniform[step] >= 0 else actions[policy, step, state, level]
            outcome = cumulative[state, action].searchsorted(draw)
            following, reward = next_state[state][action][outcome], shift[state][action][outcome]
            yield step, state, level, action, outcome, following, reward
            state, level = following, level + reward

    return play, gaps


def cvar(law, tau):
    return law.atoms @ np.clip(tau - (law.probs.cumsum() - law.probs), 0, law.probs) / tau


def planned(problem, risk):
    plans = hypotheses.optimal_plans(problem.models, risk)
    return plans.values, *simulator(problem.mdp, risk, [plans.copy_policy(i) for i in range(len(problem.models))])


def model_mle(problem, risk, radius, *, explore=False):
    values, play, gaps = planned(problem, risk)
    log_probs, horizon = problem.models.log_probs[0], problem.mdp.horizon

    def run(seed, episodes):
        rng, likelihood, regret = np.random.default_rng(seed), np.zeros(len(values)), 0.0
        for _ in range(episodes):
            model = np.where(likelihood >= likelihood.max() - radius, values, -np.inf).argmax()
            regret += gaps[model]
            for first in range(horizon) if explore else [horizon]:
                uniform = [-1] * first + rng.integers(problem.mdp.num_actions, size=horizon).tolist() if explore else ()
                for _, state, _, action, outcome, _, _ in play(model, rng.random(horizon), uniform):
                    likelihood += log_probs[state, action, outcome]
        return regret

    return run


def low_rank(problem, risk, radius):
    return model_mle(problem, risk, radius, explore=True)


def model_lsr(problem, risk, radius):
    values, play, gaps = planned(problem, risk)
    mdp, tables = problem.mdp, ModelLSR().prepare(Task.of(problem), risk)
    probs, mixing, returns = tables.probs[0], tables.mixing[0], np.arange(mdp.lattice.size) + mdp.lattice.span - 1
    cdfs = tables.cdfs.table
    flat = probs.reshape(-1, len(values))

    def run(seed, episodes):
        rng, regret = np.random.default_rng(seed), 0.0
        losses, distance = np.zeros((2, mdp.horizon, len(values)))
        moment = np.zeros((mdp.horizon, *probs.shape[:3]))
        gram = np.zeros((*moment.shape, probs.shape[2]))
        for _ in range(episodes):
            worst = distance.max(0)
            model = np.where(worst <= max(radius, worst.min()), values, -np.inf).argmax()
            regret += gaps[model]
            for h, s, y, a, _, following, _ in play(model, rng.random(mdp.horizon)):
                to, shift = mdp.next_state[0, s, a, :, None], mdp.shift[0, s, a, :, None]
                rows = cdfs[model, h, to, np.minimum(y + shift, cdfs.shape[3] - 1), returns - shift]
                predicted = rows.T @ probs[s, a]
                x = np.ptp(predicted[:, distance[h] <= radius], axis=1).argmax()
                target = (mixing[s, a] * (to[:, 0] == following)) @ rows[:, x]
                losses[h] += (predicted[x] - target) ** 2
                gram[h, s, a] += np.outer(rows[:, x], rows[:, x])
                moment[h, s, a] += target * rows[:, x]
                centre = losses[h].argmin()
                shifted = losses[h] + 2 * (moment[h] - (gram[h] @ probs[..., centre, None])[..., 0]).ravel() @ flat
                distance[h] = shifted - shifted[centre]
        return regret

    return run


def value_based(problem, risk, radius, update):
    mdp, classes, laws = problem.mdp, problem.policies, problem.values.laws
    play, gaps = simulator(mdp, risk, list(classes))
    first = np.einsum("ga,jax->gjx", classes.rules[0][:, 0, 0], laws[0][:, 0, 0])[classes.rule_of[0]]
    values = np.array([[cvar(rsjax.Distribution(mdp.lattice.atoms, law), risk.tau) for law in row] for row in first])
    cdfs, shapes = [step.cumsum(-1) for step in laws], rsjax.agents.ValueEstimator.shapes(Task.of(problem))

    def at(table, state, level):
        return table[:, state, min(level, table.shape[2] - 1)]

    def run(seed, episodes):
        rng, regret = np.random.default_rng(seed), 0.0
        losses, excess = ([np.zeros(shape) for shape in shapes] for _ in range(2))
        counts = [np.zeros((*shape[:2], *step.shape[1:])) for shape, step in zip(shapes, laws, strict=True)]
        for _ in range(episodes):
            feasible = excess[-1][0] <= radius
            for h in reversed(range(mdp.horizon - 1)):
                links = (excess[h] <= radius)[classes.rule_of[h + 1]] & feasible[classes.rest_of[h + 1], :, None]
                feasible = links.any(1)
            policy = np.where(feasible[classes.rest_of[0]], values, -np.inf).argmax() // values.shape[1]
            regret += gaps[policy]
            for h, s, y, a, _, following, r in play(policy, rng.random(mdp.horizon)):
                targets = np.ones((1, 1, 1))
                if h + 1 < mdp.horizon:
                    rules, after = at(classes.rules[h + 1], following, y + r), at(cdfs[h + 1], following, y + r)
                    targets = (rules @ after).swapaxes(0, 1)
                cell = (s, min(y, laws[h].shape[2] - 1), a)
                excess[h] = update(rng, h, cell, r, targets, losses[h], counts[h], excess[h])
        return regret

    return run


def value_mle(problem, risk, radius):
    log_laws = [np.log(np.moveaxis(step, 0, -1)).copy() for step in problem.values.laws]

    def update(rng, step, cell, reward, targets, losses, counts, excess):
        losses -= log_laws[step][cell][reward + (targets[..., :-1] <= rng.random((*targets.shape[:2], 1))).sum(-1)]
        return losses - losses.min(-1, keepdims=True)

    return value_based(problem, risk, radius, update)


def value_lsr(problem, risk, radius):
    tables = [np.moveaxis(step.cumsum(-1), 0, -1).copy() for step in problem.values.laws]

    def update(rng, step, cell, reward, targets, losses, counts, distance):
        cdfs, inside, pairs = tables[step][cell], (distance <= radius)[:, :, None], np.indices(losses.shape[:2])
        x = (np.where(inside, cdfs, 0).max(-1) - np.where(inside, cdfs, 1).min(-1)).argmax(-1)
        target = targets[*pairs, np.clip(x - reward, 0, targets.shape[2] - 1)] * (x >= reward)
        losses += (cdfs[x] - target[..., None]) ** 2
        counts[*pairs, *cell, x] += 1
        flat, weights = tables[step].reshape(-1, losses.shape[2]), counts.reshape(*losses.shape[:2], -1)
        centre = losses.argmin(-1)
        shifted = weights @ flat**2 - 2 * (weights * flat.T[centre]) @ flat
        return shifted - shifted[*pairs, centre, None]

    return value_based(problem, risk, radius, update)

"""The opponents: tabular Monte Carlo as a sequential loop compiled with Numba.

`textbook` is the loop that a practised user writes. `tuned` is the same job with no data-dependent
branch in the sampler: alias tables, and one 64-bit draw a step. Both estimate first-visit Q alone,
without V or standard errors, and stop an episode at `max_steps`.
"""

from typing import NamedTuple

import numba
import numpy as np

U64 = np.uint64


class Job(NamedTuple):
    """Act epsilon-greedily about `greedy` `[S]`, which changes only if `improve` holds."""

    greedy: np.ndarray
    epsilon: float
    improve: bool = False
    exploring_starts: bool = False


@numba.njit(inline="always")
def _splitmix(counter):
    z = (counter ^ (counter >> U64(30))) * U64(0xBF58476D1CE4E5B9)
    z = (z ^ (z >> U64(27))) * U64(0x94D049BB133111EB)
    return z ^ (z >> U64(31))


@numba.njit(nogil=True)
def _textbook(
    cdf, next_states, rewards, terminated, start_cdf, live, horizon, discount, job, episodes, seed
):
    np.random.seed(seed)
    states, actions, width = cdf.shape
    greedy, epsilon, improve, exploring = (
        job.greedy.copy(),
        job.epsilon,
        job.improve,
        job.exploring_starts,
    )
    q, count = np.zeros((states, actions)), np.zeros((states, actions))
    last_seen = np.full((states, actions), -1)
    path, gains = np.empty((horizon, 3), np.int64), np.empty(horizon)
    steps = 0
    for episode in range(episodes):
        u, length, chance = np.random.random(), 0, 1.0 if exploring else epsilon
        if exploring:
            state = live[int(u * len(live))]
        else:
            state = min(np.searchsorted(start_cdf, u, "right"), states - 1)
        while length < horizon:
            u = np.random.random()
            action = int(u / chance * actions) if u < chance else greedy[state]
            u, k, chance = np.random.random(), 0, epsilon
            while k < width - 1 and u >= cdf[state, action, k]:
                k += 1
            path[length, 0], path[length, 1] = state, action
            path[length, 2] = last_seen[state, action] != episode
            last_seen[state, action], gains[length] = episode, rewards[state, action, k]
            length += 1
            if terminated[state, action, k]:
                break
            state = next_states[state, action, k]
        steps += length
        total = 0.0
        for t in range(length - 1, -1, -1):
            total = gains[t] + discount * total
            if path[t, 2]:
                state, action = path[t, 0], path[t, 1]
                count[state, action] += 1
                q[state, action] += (total - q[state, action]) / count[state, action]
                if improve:
                    greedy[state] = np.argmax(q[state])
    return q, steps


@numba.njit
def _alias(probs):
    rows, width = probs.shape
    keep, other = np.ones((rows, width)), np.zeros((rows, width), np.int64)
    for row in range(rows):
        mass = probs[row] * width
        small = [k for k in range(width) if mass[k] < 1]
        large = [k for k in range(width) if mass[k] >= 1]
        while small and large:
            low, high = small.pop(), large.pop()
            keep[row, low], other[row, low] = mass[low], high
            mass[high] -= 1 - mass[low]
            (small if mass[high] < 1 else large).append(high)
    return keep, other


def _thresholds(keep):
    return np.minimum(keep * 2**32, 2**32 - 1).astype(np.uint32).ravel()


@numba.njit(nogil=True, error_model="numpy")
def _tuned(
    keep, links, gains, start_keep, starts, actions, width, horizon, discount, job, episodes, seed
):
    states = len(start_keep)
    sums, greedy = np.zeros((states * actions, 2)), job.greedy.astype(np.uint64)
    epsilon, improve = job.epsilon, job.improve
    at_start = U64(65536 if job.exploring_starts else epsilon * 65536)
    last_seen = np.full(states * actions, -1, np.int32)
    pairs, outcomes, first = (
        np.empty(horizon, np.uint64),
        np.empty(horizon, np.uint64),
        np.empty(horizon),
    )
    counter, gap, explore = _splitmix(U64(seed + 1)), U64(0x9E3779B97F4A7C15), U64(epsilon * 65536)
    steps = 0
    for episode in range(episodes):
        counter += gap
        z = _splitmix(counter)
        slot = ((z >> U64(32)) * U64(states)) >> U64(32)
        state, length = (
            U64(starts[slot * U64(2) + U64((z & U64(0xFFFFFFFF)) >= start_keep[slot])]),
            0,
        )
        chance = at_start
        while length < horizon:
            counter += gap
            z = _splitmix(counter)
            uniform = (((z >> U64(16)) & U64(0xFFFF)) * U64(actions)) >> U64(16)
            best = greedy[state]
            pair = state * U64(actions) + (uniform if (z & U64(0xFFFF)) < chance else best)
            chance = explore
            scaled = (z >> U64(32)) * U64(width)
            slot = pair * U64(width) + (scaled >> U64(32))
            outcome = slot * U64(2) + U64((scaled & U64(0xFFFFFFFF)) >= keep[slot])
            pairs[length], outcomes[length], first[length] = (
                pair,
                outcome,
                last_seen[pair] != episode,
            )
            last_seen[pair] = episode
            length += 1
            if links[outcome] < 0:
                break
            state = U64(links[outcome])
        steps += length
        total = 0.0
        for t in range(length - 1, -1, -1):
            total = gains[outcomes[t]] + discount * total
            sums[pairs[t], 0] += first[t] * total
            sums[pairs[t], 1] += first[t]
        if improve and episode % 256 == 255:
            for s in range(states):
                top = -np.inf
                for a in range(actions):
                    value = sums[s * actions + a, 0] / max(sums[s * actions + a, 1], 1.0)
                    if value > top:
                        top, greedy[s] = value, a
    return (sums[:, 0] / np.maximum(sums[:, 1], 1)).reshape(states, actions), steps


def textbook(env, job):
    """Return `run(episodes, seed) -> (q, steps)` for an `mcjax.MDP`."""
    tables = map(np.ascontiguousarray, (env.next_states, env.rewards, env.terminated))
    starts = env.start_probs.cumsum(), np.flatnonzero(env.live_states)
    fixed = (env.probs.cumsum(-1), *tables, *starts, env.max_steps, env.discount, job)
    return lambda episodes, seed: _textbook(*fixed, episodes, seed)


def tuned(env, job):
    """Like `textbook`, but it improves the policy once every 256 episodes."""
    states, actions, width = env.probs.shape
    keep, other = _alias(np.ascontiguousarray(env.probs).reshape(-1, width))

    def both_choices(table):
        rows = table.reshape(-1, width)
        return np.stack([rows, np.take_along_axis(rows, other, 1)], -1).ravel()

    links = both_choices(np.where(env.terminated, -1, env.next_states)).astype(np.int32)
    gains = both_choices(env.rewards).astype(np.float32)
    live = env.live_states / env.live_states.sum()
    start_keep, start_other = _alias((live if job.exploring_starts else env.start_probs)[None])
    starts = np.stack([np.arange(states), start_other[0]], -1).ravel()
    tables = (_thresholds(keep), links, gains, _thresholds(start_keep), starts, actions, width)
    fixed = (*tables, env.max_steps, env.discount, job)
    return lambda episodes, seed: _tuned(*fixed, episodes, seed)

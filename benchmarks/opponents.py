"""The opponents: tabular Monte Carlo as a sequential loop compiled with Numba.

`textbook` is the loop that a practised user writes. `tuned` is the same job with no data-dependent
branch in the sampler: alias tables, and one 64-bit draw a step. Both estimate first-visit Q alone,
without V or standard errors, and stop an episode at `max_steps`. Each kind of job is compiled
apart, so that none pays for another's branches.
"""

import functools

import numba
import numpy as np

from benchmarks import meadow

U64 = np.uint64

_meadow_step = numba.njit(meadow.move, inline="always")


@numba.njit(inline="always")
def _splitmix(counter):
    z = (counter ^ (counter >> U64(30))) * U64(0xBF58476D1CE4E5B9)
    z = (z ^ (z >> U64(27))) * U64(0x94D049BB133111EB)
    return z ^ (z >> U64(31))


@functools.cache
def _textbook_loop(off_policy, in_meadow):
    @numba.njit(nogil=True)
    def loop(
        cdf,
        next_states,
        rewards,
        terminated,
        start_cdf,
        live,
        horizon,
        discount,
        job,
        episodes,
        seed,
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
            if in_meadow:
                state = 0
            elif exploring:
                state = live[int(u * len(live))]
            else:
                state = min(np.searchsorted(start_cdf, u, "right"), states - 1)
            while length < horizon:
                u = np.random.random()
                action = int(u / chance * actions) if u < chance else greedy[state]
                u, k, chance = np.random.random(), 0, epsilon
                if in_meadow:
                    following, gain, ends = _meadow_step(u, state, action)
                else:
                    while k < width - 1 and u >= cdf[state, action, k]:
                        k += 1
                    following, gain = next_states[state, action, k], rewards[state, action, k]
                    ends = terminated[state, action, k]
                path[length, 0], path[length, 1] = state, action
                path[length, 2] = last_seen[state, action] != episode
                last_seen[state, action], gains[length] = episode, gain
                length += 1
                if ends:
                    break
                state = following
            steps += length
            total, weight = 0.0, 1.0
            for t in range(length - 1, -1, -1):
                total = gains[t] + discount * total
                if path[t, 2]:
                    state, action = path[t, 0], path[t, 1]
                    count[state, action] += weight
                    q[state, action] += weight * (total - q[state, action]) / count[state, action]
                    if improve:
                        greedy[state] = np.argmax(q[state])
                if off_policy:
                    if path[t, 1] != greedy[path[t, 0]]:
                        break
                    weight *= actions
        return q, steps

    return loop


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


@functools.cache
def _tuned_loop(off_policy, in_meadow):
    @numba.njit(nogil=True, error_model="numpy")
    def loop(
        keep,
        links,
        gains,
        start_keep,
        starts,
        actions,
        width,
        horizon,
        discount,
        job,
        episodes,
        seed,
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
        paid, is_greedy = np.empty(horizon), np.zeros(states * actions)
        is_greedy[np.arange(states) * actions + job.greedy] = 1
        counter, gap, explore = (
            _splitmix(U64(seed + 1)),
            U64(0x9E3779B97F4A7C15),
            U64(epsilon * 65536),
        )
        steps = 0
        for episode in range(episodes):
            counter += gap
            z = _splitmix(counter)
            slot = ((z >> U64(32)) * U64(states)) >> U64(32)
            state, length = (
                U64(starts[slot * U64(2) + U64((z & U64(0xFFFFFFFF)) >= start_keep[slot])]),
                0,
            )
            state, chance = U64(0) if in_meadow else state, at_start
            while length < horizon:
                counter += gap
                z = _splitmix(counter)
                uniform = (((z >> U64(16)) & U64(0xFFFF)) * U64(actions)) >> U64(16)
                best = greedy[state]
                pair = state * U64(actions) + (uniform if (z & U64(0xFFFF)) < chance else best)
                chance = explore
                if in_meadow:
                    draw, action = (z >> U64(32)) * 2.0**-32, np.int64(pair - state * U64(actions))
                    following, paid[length], ends = _meadow_step(draw, np.int64(state), action)
                    link = -1 if ends else following
                else:
                    scaled = (z >> U64(32)) * U64(width)
                    slot = pair * U64(width) + (scaled >> U64(32))
                    outcome = slot * U64(2) + U64((scaled & U64(0xFFFFFFFF)) >= keep[slot])
                    outcomes[length], link = outcome, np.int64(links[outcome])
                pairs[length], first[length] = pair, last_seen[pair] != episode
                last_seen[pair] = episode
                length += 1
                if link < 0:
                    break
                state = U64(link)
            steps += length
            total, weight = 0.0, 1.0
            for t in range(length - 1, -1, -1):
                total = (paid[t] if in_meadow else gains[outcomes[t]]) + discount * total
                sums[pairs[t], 0] += weight * first[t] * total
                sums[pairs[t], 1] += weight * first[t]
                if off_policy:
                    weight *= actions * is_greedy[pairs[t]]
            if improve and episode % 256 == 255:
                for s in range(states):
                    top = -np.inf
                    for a in range(actions):
                        value = sums[s * actions + a, 0] / max(sums[s * actions + a, 1], 1.0)
                        if value > top:
                            top, greedy[s] = value, a
        return (sums[:, 0] / np.maximum(sums[:, 1], 1)).reshape(states, actions), steps

    return loop


def textbook(env, job):
    """Return `run(episodes, seed) -> (q, steps)` for an `mcjax.MDP`."""
    tables = map(np.ascontiguousarray, (env.next_states, env.rewards, env.terminated))
    starts = env.start_probs.cumsum(), np.flatnonzero(env.live_states)
    fixed = (env.probs.cumsum(-1), *tables, *starts, env.max_steps, env.discount, job)
    return functools.partial(_textbook_loop(job.off_policy, job.in_meadow), *fixed)


def alias_tables(env):
    """For each outcome, the chance to keep it; for it and its alias, the next state and reward."""
    width = env.probs.shape[2]
    keep, other = _alias(np.ascontiguousarray(env.probs).reshape(-1, width))

    def both_choices(table):
        rows = table.reshape(-1, width)
        return np.stack([rows, np.take_along_axis(rows, other, 1)], -1).ravel()

    links = both_choices(np.where(env.terminated, -1, env.next_states)).astype(np.int32)
    return _thresholds(keep), links, both_choices(env.rewards).astype(np.float32)


def tuned(env, job):
    """Like `textbook`, but it improves the policy once every 256 episodes."""
    states, actions, width = env.probs.shape
    live = env.live_states / env.live_states.sum()
    start_keep, start_other = _alias((live if job.exploring_starts else env.start_probs)[None])
    starts = np.stack([np.arange(states), start_other[0]], -1).ravel()
    tables = (*alias_tables(env), _thresholds(start_keep), starts, actions, width)
    fixed = (*tables, env.max_steps, env.discount, job)
    return functools.partial(_tuned_loop(job.off_policy, job.in_meadow), *fixed)

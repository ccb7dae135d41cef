"""`solve`, `exact_values`, and what they return."""

import dataclasses
import sys

import numpy as np
from numpy.typing import ArrayLike

from mcjax.core import checks
from mcjax.core.policies import as_policy
from mcjax.envs import MDP, Env, check_settings, follows_tables
from mcjax.envs.tables import reachable
from mcjax.exact.evaluation import LONGEST_EPISODE, evaluate_chain
from mcjax.exact.graphs import row_numbers
from mcjax.exact.horizon import Plan, best_plan, limited_values
from mcjax.exact.iteration import PolicyIteration
from mcjax.exact.model import model_of

_REMEDY = "Give the environment a discount below 1, or pass horizon=."


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Solution:
    """A policy and its exact values, as NumPy float64.

    Attributes:
        v: `[S]`, 0 in terminal states.
        q: `[S, A]`, 0 in terminal states, and elsewhere NaN for illegal actions.
        policy: `[S, A]` probabilities. From `solve` with a horizon, those of the first step.
        start_value: the mean of `v` over the start distribution.
        plan: from `solve` with a horizon, the greedy actions of every step; otherwise None.
    """

    v: np.ndarray
    q: np.ndarray
    policy: np.ndarray
    start_value: float
    plan: Plan | None = None

    def __repr__(self) -> str:
        states, actions = self.q.shape
        limit = "" if self.plan is None else f", horizon={len(self.plan)}"
        return f"Solution(start_value={self.start_value:.8g}, {states=}, {actions=}{limit})"


def solve(env: Env, *, epsilon: float = 0.0, horizon: int | None = None) -> Solution:
    """The best policy and its values (Sutton and Barto, sections 4.3 and 5.4).

        q(s, a) = E[R + discount * v(S')], with v(S') = 0 if the outcome terminates
        v(s) = (1 - epsilon) * max_a q(s, a) + epsilon * mean_a q(s, a)

    The policy earns the values that come with it, also at discount 1, where not every greedy
    policy does. It has one greedy action in each state; ties go the same way on every call.

    Args:
        env: an `MDP`. Its `max_steps` plays no part.
        epsilon: search only the policies that give each legal action `epsilon / |A(s)|` or more.
        horizon: count only this many rewards. The best action then depends on the clock:
            `.policy` is that of the first step, and `.plan[t]` holds the actions of step `t`.

    Raises:
        ValueError: at discount 1 with no horizon, if the best start value is not finite.
    """
    env = _as_mdp("solve", env, epsilon=epsilon)
    checks.check_fraction("epsilon", epsilon)
    model, discount, epsilon = model_of(env), float(env.discount), float(epsilon)
    if horizon is not None:
        horizon = checks.check_count("horizon", horizon, most=sys.maxsize)  # the plan's length
        v, later, plan = best_plan(model, discount, epsilon, horizon)
        return _solution(env, model.soft_policy(plan[0], epsilon), v, later, plan)
    search = PolicyIteration(model, discount, epsilon)
    doomed = search.parked & (np.asarray(env.start_probs) > 0)
    if (gaining := search.run() & env.live_states).any():
        raise ValueError(
            f"The best return is unbounded: a policy can loop through {_name(env, gaining)} "
            f"for ever, and gain reward on every lap. {_REMEDY}"
        )
    if doomed.any():
        raise ValueError(
            f"No {'epsilon-soft ' if epsilon else ''}policy has a finite value: from "
            f"{_name(env, doomed)}, each can reach a loop that never ends and keeps paying. "
            f"{_REMEDY}"
        )
    return _without_horizon(env, model.soft_policy(search.actions, epsilon), "The best policy")


def exact_values(env: Env, policy: ArrayLike, *, horizon: int | None = None) -> Solution:
    """The values of `policy` (Sutton and Barto, section 4.1).

        q(s, a) = E[R + discount * v(S')], with v(S') = 0 if the outcome terminates
        v(s) = sum_a policy(s, a) * q(s, a)

    At discount 1, a loop with no rewards is worth 0. A loop that keeps paying makes the entries
    that lead to it -inf or +inf, or NaN where gains and losses leave the sum undefined.

    Args:
        env: an `MDP`. Its `max_steps` plays no part.
        policy: probabilities `[S, A]`, or action numbers `[S]`.
        horizon: count only this many rewards; in `q`, the first action's is one of them.

    Raises:
        ValueError: at discount 1 with no horizon, if a start leads to a loop that keeps paying.
    """
    env = _as_mdp("exact_values", env, policy=policy)
    policy = as_policy("policy", policy, env.legal_actions, env.live_states)
    if horizon is None:
        return _without_horizon(env, policy, "The policy")
    chain, horizon = model_of(env).under(policy), checks.check_count("horizon", horizon)
    return _solution(env, policy, *limited_values(chain, float(env.discount), horizon))


def _as_mdp(caller: str, env: Env, **others: object) -> MDP:
    for name, value in {"env": env, **others}.items():
        # Flattening a long list of numbers just to look for tracers would be slow.
        if checks.is_traced(value if name == "env" else checks.as_array(name, value)):
            raise TypeError(
                f"{name} is traced, but {caller} runs on the host in NumPy: call it outside "
                "jit, vmap and grad, in a Python loop if there are several cases."
            )
    check_settings(env)
    if not isinstance(env, MDP):
        raise TypeError(
            f"{caller} needs outcome tables, and {type(env).__name__} has only a step function: "
            "build it with mcjax.MDP or mcjax.MDP.from_dense, or estimate its values with "
            "mcjax.train."
        )
    if not follows_tables(env):
        raise TypeError(
            f"{caller} reads the tables, but {type(env).__name__} overrides how they are sampled: "
            "build an MDP from changed tables instead."
        )
    return env


def _without_horizon(env: MDP, policy: np.ndarray, subject: str) -> Solution:
    chain, starts = model_of(env).under(policy), np.asarray(env.start_probs) > 0
    v, _, too_long, looping = evaluate_chain(chain, float(env.discount))
    if not np.isfinite(v[starts]).all():
        reached = reachable(starts, row_numbers(chain.moves), chain.moves.indices)
        raise ValueError(
            f"{subject} never ends once it reaches {_name(env, looping & reached)}, and rewards "
            f"keep coming there, so it has no finite value. {_REMEDY}"
        )
    if too_long[starts].any():
        raise ValueError(
            f"{subject} almost never ends from {_name(env, too_long & starts)}: it can take "
            f"{LONGEST_EPISODE:.0e} steps or more, too many to sum in float64. {_REMEDY}"
        )
    v = np.where(too_long, np.nan, v)
    return _solution(env, policy, v, v)


def _solution(
    env: MDP, policy: np.ndarray, v: np.ndarray, later: np.ndarray, plan: Plan | None = None
) -> Solution:
    """Add `q`, from the values `later` `[S]` that follow the first step."""
    model = model_of(env)
    q = model.rewards + float(env.discount) * model.ahead(later)
    q[~env.legal_actions] = np.nan
    terminal, start_probs = env.terminal_states, np.asarray(env.start_probs, float)
    q[terminal], v = 0, np.where(terminal, 0, v)
    starts = start_probs > 0
    return Solution(v, q, policy, float(np.average(v[starts], weights=start_probs[starts])), plan)


def _name(env: MDP, states: np.ndarray) -> str:
    """The first of `states`, by number and by the environment's own description."""
    state = int(np.argmax(states))
    plain, meaning = f"state {state}", env.describe_state(state)
    return plain if meaning == plain else f"{plain} ({meaning})"

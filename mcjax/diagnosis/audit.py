"""Whether a learned policy can be relied on, going by its Q and by a short trial of it.

Doubts are weighed against the stake: the policy's value or, if that is less, its lead over random
play. So the audit needs no unit of reward.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from mcjax.core.policies import under_policy
from mcjax.diagnosis.trial import LANES, Trial, try_policy
from mcjax.envs import Env, follows_tables
from mcjax.estimation.table import Table, rounding_error
from mcjax.results import Result

# A doubt is reported if it could cost this share of the stake. The aim is to report every loss over
# 10%, and few under 2%.
_SERIOUS = 0.05
_SERIOUS_BOUND = 0.1  # for a cost that is a worst case
_NO_LEAD = 1e-3  # of the most that one random action costs

# The trials take this share of the run's steps, within these bounds on the steps of a lane.
_TRIAL_SHARE, _TRIAL_STEPS = 1 / 64, (128, 2**16)
_LONG_TRIAL = 2048
_SECOND_TRIAL = 16  # times as long as the first

_DRAWS = 2**13


class Readings(NamedTuple):
    """What only the algorithm can tell."""

    noise: Array  # [S, A], the part of Q's error that comes from the spread of its returns
    gain: Array  # [S], how much V has surely risen of late
    epsilon: Array  # [], of the policy whose values Q estimates

    @staticmethod
    def of(
        noise: Array, gain: Array | float, best: Array, q: Table, epsilon: ArrayLike
    ) -> Readings:
        sure_gain = gain - 4 * under_policy(best, q.stderr)
        return Readings(noise, sure_gain, jnp.asarray(epsilon, float))


class Audit:
    """Each sign gives a line that names a cause and its remedy, or nothing."""

    def __init__(
        self,
        env: Env,
        result: Result,
        readings: Readings,
        more_data: str,
        *,
        only_initial_visits: bool = False,
    ) -> None:
        self.env, self._more_data, self._iterates = env, more_data, only_initial_visits
        self.stderr, self.gain, self.exploring = jax.device_get(readings)
        self.q, self.v, self.policy = jax.device_get((result.q, result.v, result.policy))
        steps = int(np.clip(_TRIAL_SHARE * int(result.num_steps) / (2 * LANES), *_TRIAL_STEPS))
        self.trial, random = (try_policy(env, self.policy, self.v, steps, e) for e in (0.0, 1.0))
        self.v_stderr = np.asarray(result.v_stderr)
        self.tried = env.legal_actions & (result.visits > 0)
        # What one random action costs. Summed along random play, it is the lead over that.
        gaps = np.where(self.tried, self.v[:, None] - self.q, 0)
        self.lapse = np.nan_to_num(gaps.sum(-1) / np.maximum(self.tried.sum(-1), 1))
        self.lead, self.length = abs(random.occupancy @ self.lapse), self.trial.occupancy.sum()
        self.blur = float(rounding_error(self.trial.claimed, self.length))
        self.stake = max(min(abs(self.trial.claimed), self.lead), 16 * self.blur)

    def causes(self) -> list[str]:
        """The first of these signs explains the later ones."""
        in_order = self.rounding, self.never_ends, self.noise, self.rising, self.no_lead
        first = next(filter(None, (sign() for sign in (*in_order, self.mismatch))), None)
        return [line for line in (first, self.exploration()) if line]

    def rounding(self) -> str | None:
        worth = max(self.lead, self.lapse.max())
        if self.q.dtype != np.float32 or not 0 < _SERIOUS * worth < self.blur:
            return None
        return (
            f"The values are near {self.trial.claimed:.3g}, where float32 rounds them by about "
            f"{self.blur:.2g}, and the choice of actions is worth only {worth:.2g}. Subtract a "
            "constant from the rewards if that keeps the task the same, or turn on jax_enable_x64."
        )

    def never_ends(self) -> str | None:
        trial, state = self.trial, int(self.trial.occupancy.argmax())
        # The values that complete its cut episodes have no known error if those never end either.
        endless = np.isnan(self.v_stderr[state]) or trial.num_steps >= _LONG_TRIAL
        if self.env.discount < 1 or trial.stuck <= 0.5 or not endless:
            return None
        return (
            f"In a trial the policy's episodes had not ended after {trial.num_steps // 2:,} steps, "
            f"and kept returning to {self.env.describe_state(state)}. Use a discount below 1 if "
            "the task has no end, and otherwise raise num_episodes."
        )

    def noise(self) -> str | None:
        """If Q is as far off as its errors allow, how much better could other actions be?"""
        # An action that is taken many times an episode costs that many times as much, but its
        # mistakes are also plainer in a running mean. MC Basic sees only the first of them.
        visits, rng = self.trial.occupancy, np.random.default_rng(0)
        damped = visits if self._iterates else np.minimum(visits, np.sqrt(visits))
        weights = np.cumsum(damped, dtype=float)
        count = max(_DRAWS // self.env.num_actions, 16)
        states = weights.searchsorted((np.arange(count) + 0.5) / count * weights[-1])
        tried, policy = self.tried[states], self.policy[states]
        possible = self.q[states] + np.nan_to_num(self.stderr[states]) * rng.normal(
            size=tried.shape
        )
        taken = np.where(tried, policy * possible, 0).sum(-1)
        regrets = np.where(tried, possible - taken[:, None], 0).max(-1)
        if weights[-1] * regrets.mean() <= _SERIOUS * self.stake:
            return None
        worst = self.env.describe_state(int(np.bincount(states, regrets).argmax()))
        return (
            f"The returns are too noisy to rank the actions, above all in {worst}, so another "
            f"policy may be clearly better. {self._more_data}"
        )

    def rising(self) -> str | None:
        """News of a far reward comes back a state at a time, so it shows first far away."""
        if (gain := np.nan_to_num(self.gain)).max() <= self.stake:
            return None
        return (
            f"Learning had not settled: the value of {self.env.describe_state(int(gain.argmax()))} "
            f"was still rising, by at least {gain.max():.2g}. {self._more_data}"
        )

    def no_lead(self) -> str | None:
        if self.lead >= _NO_LEAD * self.lapse.max():
            return None
        return (
            "The policy is no better than random play, although the actions matter in "
            f"{self.env.describe_state(int(self.lapse.argmax()))}. That may not have reached the "
            f"values of the start yet. {self._more_data}"
        )

    def mismatch(self) -> str | None:
        def excess(trial: Trial, errors: float) -> float:
            # Q is that of earlier policies, so it may claim a little less. On-policy it should.
            gap = max(trial.shortfall, 0 if self.exploring else -trial.shortfall / 3)
            return gap - errors * trial.shortfall_stderr - _SERIOUS * self.stake

        trial, remedy = self.trial, self._more_data
        if excess(trial, 0) > 0 >= excess(trial, 4):
            trial = try_policy(self.env, self.policy, self.v, _SECOND_TRIAL * int(trial.num_steps))
        if not excess(trial, 4) > 0:
            return None
        if trial.shortfall > 0 and not follows_tables(self.env):
            remedy += " If it stays, observe may merge states that need different actions."
        return (
            f"In a trial the policy earned {trial.claimed - trial.shortfall:.3g} +- "
            f"{trial.shortfall_stderr:.2g}, but v claims {trial.claimed:.3g}. {remedy}"
        )

    def exploration(self) -> str | None:
        """On-policy, Q is that of a policy which explores, and shuns routes where that is dear."""
        cost = self.exploring * self.length * self.lapse.max()
        if cost <= _SERIOUS_BOUND * self.stake:
            return None
        return (
            f"q counts the cost of exploring with epsilon={self.exploring:.2g}, so the policy may "
            "avoid routes that are best without it. For the optimum, let epsilon shrink further, "
            "or use OffPolicyControl."
        )

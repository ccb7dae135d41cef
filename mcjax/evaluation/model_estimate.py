"""The target's value in the log's model, and each episode's part in its error."""

import numpy as np

from mcjax.core import Steps
from mcjax.evaluation.estimators import Ratio
from mcjax.evaluation.model import LogModel, next_states
from mcjax.exact.evaluation import occupancy


class ModelEstimate:
    """Fitted Q evaluation, which in a table equals marginalised importance sampling.

    A step's weight is the target's occupancy of its pair over the pair's count. Its residual is
    `R + discount * v(S') - q(S, A)`. To first order, their products add up to the value's error.

    Attributes:
        ratio: its terms hold each episode's part in that error.
        occupancy: `[S, A]`, the discounted visits of one episode of the target, in the model.
        in_state: `[S]`, the same for states.
        pairs: `[steps]`, as are `weights` and `residuals`.
    """

    def __init__(self, model: LogModel, steps: Steps, target: np.ndarray, discount: float) -> None:
        self.model, self.target, self.discount, firsts = model, target, discount, steps.firsts
        self.v, self.q = v, q = model.values(target, discount)
        policy, starts = model.acting(target), steps.states[firsts]
        shares = np.bincount(starts, minlength=len(policy)) / len(starts)
        self.in_state = occupancy(model.task.under(policy), shares, discount)[:-1]
        self.occupancy = self.in_state[:, None] * policy[:-1] * (model.visits > 0)

        self.pairs = pairs = steps.states * target.shape[1] + steps.actions
        following = next_states(steps, len(v))
        self.weights = (self.occupancy / np.maximum(model.visits, 1)).take(pairs)
        residuals = steps.rewards + discount * np.append(v, [0, 0])[following] - q.take(pairs)
        unknown = np.flatnonzero(following > len(v))
        residuals[unknown] = steps.rewards[unknown] - model.task.rewards.take(pairs[unknown])
        self.residuals = np.where(self.weights > 0, residuals, 0)
        # A residual is too small, since its own step has drawn q toward it.
        unshrunk = np.sqrt(model.visits / np.maximum(model.visits - 1, 1)).take(pairs)
        errors = np.add.reduceat(self.weights * self.residuals * unshrunk, firsts)
        self.ratio = Ratio(v[starts] + len(starts) * (errors - errors.mean()))

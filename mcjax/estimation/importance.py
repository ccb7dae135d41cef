"""Importance sampling (Sutton and Barto, sections 5.5 to 5.9).

Weights are kept as logarithms: a product of 64 ratios of 4 already overflows float32.
"""

from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from mcjax.core import checks, unguarded
from mcjax.core.columns import as_column, for_any_length
from mcjax.core.draws import lookup
from mcjax.core.episodes import ACTIVE, Episodes
from mcjax.core.returns import as_ends, scan_returns
from mcjax.core.rows import Lazy, scan_back

WEIGHTED_ESTIMATORS = ("weighted", "weighted_discounting_aware")
ESTIMATORS = ("ordinary", "per_decision", "discounting_aware", *WEIGHTED_ESTIMATORS)


class Weighted(NamedTuple):
    """What each step contributes to an estimate. Fields are `[time, ...]`.

    A weighted estimator averages `returns` by the weights; an ordinary one averages the products.
    Per-decision `returns` already hold their ratios, and its weights only tell how even they are.
    """

    returns: Any
    log_weights: Any


@unguarded
def importance_ratios(target_probs: Any, behavior_probs: Any, *, ends: Any = None) -> Array:
    """`rho[t]`, the product of target over behaviour probability from t to the episode's end.

    The arguments are `[time, ...]`: each taken action's probability under the two policies, and
    optionally true at each episode's last step (Sutton and Barto, eq. 5.3).
    """
    target = checks.as_array("target_probs", target_probs)
    behavior = checks.as_array("behavior_probs", behavior_probs)
    checks.check_shape("behavior_probs", behavior, target.shape, "the shape of target_probs")
    checks.check_entries("target_probs", target, ~(target >= 0), "give a probability")
    remedy = "an action that was taken has a probability above 0"
    checks.check_entries("behavior_probs", behavior, ~(behavior > 0), remedy)
    ratios = as_column("target_probs", target / behavior, float)
    return _products((ratios, as_ends(ends, ratios)), 1, None)


@for_any_length
def _products(rows: tuple[Array, Array], discount: ArrayLike, num_rows: Any) -> Array:
    ratios, ends = rows
    return jnp.exp(scan_returns((jnp.log(ratios), ends), discount, num_rows))


@unguarded
def importance_returns(
    rewards: Any,
    log_ratios: Any,
    discount: ArrayLike,
    *,
    estimator: str = "weighted",
    ends: Any = None,
    tails: Weighted | None = None,
    num_rows: Any = None,
) -> tuple[Weighted, Weighted]:
    """What each step contributes to V and to Q, by one reversed scan.

    V's weights take in the ratio of the step itself, and Q's start with the next one. With c a
    step's ratio, and D = 1 and N = P = 0 after the last step:

        ordinary, weighted:  weight rho[t] = c * rho[t+1], return G[t]
        per-decision:        P[t] = c * (R + discount * P[t+1])
        discounting-aware:   weight D[t] = c * (1 - discount + discount * D[t+1]), return N / D,
                             where N[t] = R * D[t] + discount * c * N[t+1]

    Args:
        rewards: `[time, ...]`.
        log_ratios: `[time, ...]`, the logarithm of target over behaviour probability.
        discount: in [0, 1].
        estimator: as for `OffPolicyPrediction`.
        ends: as for `returns`.
        tails: what follows each end, if not termination.
        num_rows: as for `returns`.
    """
    checks.check_choice("estimator", estimator, ESTIMATORS)
    checks.check_fraction("discount", discount)
    rewards = as_column("rewards", rewards, float)
    checks.check_shape("log_ratios", log_ratios, rewards.shape, "the shape of rewards")
    rows = rewards, as_column("log_ratios", log_ratios, float), as_ends(ends, rewards), tails
    return _contributions(rows, discount, num_rows, estimator=estimator)


@for_any_length
def _contributions(
    rows: Any, discount: ArrayLike, num_rows: Any, *, estimator: str
) -> tuple[Weighted, Weighted]:
    zero, discount = jnp.zeros(rows[0].shape[1:]), jnp.asarray(discount, float)
    per_decision = estimator == "per_decision"

    def step(later: Weighted, row: Any) -> tuple[Weighted, tuple[Weighted, Weighted]]:
        reward, log_ratio, end, tail = row
        tail = tail or Weighted(zero, zero)
        tail_return = _product(tail) if per_decision else tail.returns
        later_return = jnp.where(end, tail_return, later.returns)
        log_weight, carried = jnp.where(end, tail.log_weights, later.log_weights), discount
        if estimator not in ("ordinary", "weighted"):
            log_going_on = jnp.log(discount) + log_weight
            log_weight = jnp.logaddexp(jnp.log1p(-discount), log_going_on)
            if not per_decision:
                carried = jnp.where(log_weight == -jnp.inf, 0, jnp.exp(log_going_on - log_weight))
        q = Weighted(reward + carried * later_return, log_weight)
        v_return = _product(Weighted(q.returns, log_ratio)) if per_decision else q.returns
        v = Weighted(v_return, log_weight + log_ratio)
        return v, (v, q)

    return scan_back(step, Weighted(zero, zero), rows, num_rows)


def ordinary_terms(weighted: Weighted, estimator: str) -> Array:
    """What an estimator that divides by the number of visits averages."""
    return weighted.returns if estimator == "per_decision" else _product(weighted)


def _product(weighted: Weighted) -> Array:
    vanishes = (weighted.returns == 0) | (weighted.log_weights == -jnp.inf)
    return jnp.where(vanishes, 0, weighted.returns * jnp.exp(weighted.log_weights))


def log_ratios(episodes: Episodes, target: Array) -> Lazy:
    """`[time, lane]`: the log of each action's probability under `target` over its own.

    It is 0 in the rows that are not recorded, where an episode follows the target itself.
    """

    def log_ratio(pairs: Array, behavior_probs: Array, recorded: Array) -> Array:
        return jnp.where(recorded, jnp.log(lookup(target.ravel(), pairs) / behavior_probs), 0)

    pairs = episodes.pairs(target.shape[1])
    return Lazy(log_ratio, pairs, episodes.behavior_probs, episodes.flagged(ACTIVE))

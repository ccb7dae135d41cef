"""The values of one policy with no time limit, loops that never end included."""

from typing import NamedTuple

import numpy as np
from scipy import sparse

from mcjax.exact.graphs import closed_loops, leading_to
from mcjax.exact.linear import solve_chain
from mcjax.exact.model import Chain


class Evaluation(NamedTuple):
    """`linear.Values`, with the loops that make some of them infinite or undefined."""

    v: np.ndarray  # [S]
    noise: float
    too_long: np.ndarray  # [S]
    looping: np.ndarray  # [S], true inside a closed loop that keeps paying


def evaluate_chain(chain: Chain, discount: float) -> Evaluation:
    """The expected return from each state.

    At discount 1, a state that can reach a loop that keeps paying is worth -inf or +inf, by the
    sign of the loop's mean reward; NaN if that is zero, or if it can reach both kinds.
    """
    looping = np.zeros(len(chain.ends), bool)
    if discount < 1:
        return Evaluation(*solve_chain(chain, discount), looping)
    # Once no reward can follow, the episode is as good as over.
    chain = chain.only(leading_to(chain.stakes > 0, chain.moves))
    trapped = ~leading_to(chain.ends > 0, chain.moves)
    if not trapped.any():
        return Evaluation(*solve_chain(chain, 1), looping)
    labels = closed_loops(chain.moves, trapped)
    looping, drift = labels >= 0, _drift(chain, labels)
    rises = leading_to(looping & (drift >= 0), chain.moves)
    falls = leading_to(looping & (drift <= 0), chain.moves)
    v, noise, too_long = solve_chain(chain.only(~rises & ~falls), 1)
    v = np.select([rises & falls, rises, falls], [np.nan, np.inf, -np.inf], v)
    return Evaluation(v, noise, too_long, looping)


def _drift(chain: Chain, labels: np.ndarray) -> np.ndarray:
    """`[S]`: the sign of the long-run mean reward in each state's loop, given by `labels`."""
    looping = labels >= 0
    names, roots, loops = np.unique(labels, return_index=True, return_inverse=True)
    rewards, stakes = (np.bincount(loops, table) for table in (chain.rewards, chain.stakes))
    if np.any((np.abs(rewards) < stakes) & (names >= 0)):
        # With rewards of both signs, one lap from a state back to it has the sign of the mean.
        home = np.zeros(len(labels))
        home[roots] = 1
        onward = chain.moves @ sparse.diags_array(1 - home)
        lap = chain._replace(moves=onward.tocsr(), ends=chain.moves @ home).only(looping)
        rewards = solve_chain(lap, 1).v[roots]
        stakes = solve_chain(lap._replace(rewards=lap.stakes), 1).v[roots]
    return (np.sign(rewards) * (np.abs(rewards) > 1e-11 * stakes))[loops]

"""Keeping the returns of cut episodes up to date.

A cut return is `G = measured rewards + m * V(end)`, where m is the discount at the cut, and V was
still wrong at the time. If m is near 1, a running mean of such returns would take for ever to
forget that error. So the m of each pair is summed too. That makes V at the ends the solution of a
small linear system, and the means are corrected to what they would have been with that V.

Ends are pooled in groups of neighbouring states, and the correction moves each group as a whole.
On a small task each state has a group of its own.
"""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from mcjax.backend.batching import seldom
from mcjax.core import Episodes, replace, rows, struct
from mcjax.core.draws import lookup
from mcjax.core.policies import under_policy
from mcjax.estimation.sums import Addends, sum_by_entry
from mcjax.estimation.table import Table
from mcjax.estimation.visits import Visits

_MOST_GROUPS, _MOST_SUMS = 32, 2**15

# Less than this share of a value changes nothing in float32.
_NEGLIGIBLE = 1e-8

# An entry has no standard error if more than this share of it is a guess.
_LARGEST_GUESS = 0.01


@struct
class CutSums:
    """Over the cut returns, with the weights that they have in the table."""

    discounts: Array  # [group, S, A], m by the group of the end
    assumed: Array  # [S, A], m times the value that the end's group had then
    used: Array  # [S, A], m times the value that the end itself had
    ends: Array  # [S], how often each state was the end


@struct
class Cuts:
    """How the means of a table `[S, A]` depend on the values after cuts."""

    sums: CutSums
    scale: Array  # [], the factor by which the sums have faded
    correction: Array  # [S, A], to add to the table's means
    matters: Array  # [], false while no mean depends on a cut

    @staticmethod
    def none(shape: tuple[int, ...]) -> Cuts:
        groups = max(min(shape[0], _MOST_GROUPS, _MOST_SUMS // (shape[0] * shape[1])), 1)
        zero = jnp.zeros(shape)
        sums = CutSums(jnp.zeros((groups, *shape)), zero, zero, jnp.zeros(shape[0]))
        return Cuts(sums, jnp.ones(()), zero, jnp.bool(False))

    def faded(self, log_factor: Array) -> Cuts:
        return replace(self, scale=self.scale * jnp.exp(log_factor))

    def merge(self, other: Cuts, sign: int = 1) -> Cuts:
        """The sums of both, or with `sign=-1` those that `other` lacks."""
        sums = jax.tree.map(
            lambda ours, theirs: self.scale * ours + sign * other.scale * theirs,
            self.sums,
            other.sums,
        )
        return Cuts(sums, jnp.ones(()), self.correction, self.matters | other.matters)

    def adding(
        self, episodes: Episodes, visits: Visits, log_weights: Any, discount: Array, v: Array
    ) -> Cuts:
        """With the cuts of `episodes`, whose returns were completed by `v` `[S]`."""
        size, groups = self.correction.size, self._groups()

        def step(later: tuple[Array, Array], row: Any) -> Any:
            stops, is_open, next_state = row
            m, end = later
            both = discount * jnp.where(stops, is_open, m), jnp.where(stops, next_state, end)
            return both, both

        def owed(ahead: Any, pairs: Array, counted: Array, log_weight: Array | None) -> Any:
            m, end = ahead
            weight = m if log_weight is None else m * jnp.exp(log_weight)
            return pairs, counted & (m > 0), jnp.clip(end, 0, len(v) - 1), weight

        def by_group(*block: Any) -> Addends:
            pairs, counted, end, weight = owed(*block)
            return Addends(self._group_of(end) * size + pairs, counted, [weight])

        def by_pair(*block: Any) -> Addends:
            pairs, counted, end, weight = owed(*block)
            return Addends(pairs, counted, [weight * lookup(v, end)])

        def by_end(end: Array, is_open: Array) -> Addends:
            return Addends(jnp.clip(end, 0, len(v) - 1), is_open, [jnp.ones(end.shape)])

        def summed(size: int, read: Any, *columns: Any) -> Array:
            return sum_by_entry(rows.Lazy(read, *columns), size, episodes.num_rows)[0]

        lanes, is_open = episodes.flags.shape[1], episodes.left_open()
        after = jnp.zeros(lanes), jnp.zeros(lanes, jnp.int32)
        columns: Any = episodes.stops(), is_open, episodes.next_states
        ahead = rows.scan_back(step, after, columns, episodes.num_rows)
        columns = ahead, visits.entries, visits.counted, log_weights
        ends = summed(len(v), by_end, ahead[1], is_open)
        discounts = summed(len(groups) * size, by_group, *columns).reshape(
            self.sums.discounts.shape
        )
        used = assumed = _over_groups(discounts, _product(_shares(groups * ends), v))
        if len(groups) < len(v):
            used = summed(size, by_pair, *columns).reshape(assumed.shape)
        sums = CutSums(discounts, assumed, used, ends)
        new = Cuts(sums, jnp.ones(()), self.correction, jnp.bool(True))
        return self.merge(new)

    def settled(self, table: Table, policy: Array, doublings: Array) -> Cuts:
        """With the `correction` that makes the values of `policy` agree with themselves.

        It looks ahead through `2 ** doublings` cuts, which keeps an endless loop finite.
        """

        def settle() -> tuple[Array, Array]:
            discounts, assumed, used = self._means(table)
            measured = under_policy(policy, table.mean - assumed)
            levels, _ = self._solve(discounts, policy, measured[None], doublings)
            rest = used - assumed + _over_groups(discounts, levels[0])
            # Where the states of a group differ widely, moving them together can overshoot.
            m = discounts.sum(0)
            least, most = _value_bounds(table.mean - used, m, policy, doublings)
            return jnp.clip(rest, m * least, m * most) - used, m.max() > _NEGLIGIBLE

        correction, matters = seldom(
            self.matters, settle, lambda: (jnp.zeros_like(self.correction), self.matters)
        )
        return replace(self, correction=correction, matters=matters)

    def stderr(self, table: Table, stderr: Array, policy: Array, doublings: Array) -> Array:
        """The error `[S, A]` that the values at the ends pass on, given each entry's own `stderr`.

        It is NaN where an entry rests on a value with no standard error, or on an endless loop.
        """

        def pass_on() -> Array:
            discounts, *_ = self._means(table)
            own = [under_policy(policy, x) for x in (jnp.nan_to_num(stderr), jnp.isnan(stderr))]
            (errors, guesses), beyond = self._solve(discounts, policy, jnp.stack(own), doublings)
            guessed = _over_groups(discounts, guesses + beyond) > _LARGEST_GUESS
            return jnp.where(guessed, jnp.nan, _over_groups(discounts, errors))

        return seldom(self.matters, pass_on, lambda: jnp.zeros_like(stderr))

    def _means(self, table: Table) -> tuple[Array, Array, Array]:
        total = table.total_weight
        factor = jnp.where(total > 1e-20, self.scale / jnp.maximum(total, 1e-20), 0)
        sums = self.sums
        return factor * jnp.maximum(sums.discounts, 0), factor * sums.assumed, factor * sums.used

    def _solve(
        self, discounts: Array, policy: Array, terms: Array, doublings: Array
    ) -> tuple[Array, Array]:
        """For each row of `terms` `[n, S]`, `x = term + P x` in group means, `[n, group]`.

        P is the discounted chance of going from one end to the next. The second result `[group]`
        is what was left of it after `2 ** doublings` moves.
        """
        shares = _shares(self._groups() * jnp.maximum(self.sums.ends, 0))
        moves = _product(shares, (discounts * policy).sum(-1).T)
        moves /= jnp.maximum(moves.sum(-1, keepdims=True), 1)

        def double(loop: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
            done, totals, moves = loop
            return done + 1, totals + _product(moves, totals), _product(moves, moves)

        _, totals, moves = lax.while_loop(
            lambda loop: (loop[0] < doublings) & (loop[2].max() > _NEGLIGIBLE),
            double,
            (jnp.int32(0), _product(shares, terms.T), moves),
        )
        return totals.T, moves.sum(-1)

    def _group_of(self, states: Array) -> Array:
        groups, num_states, _ = self.sums.discounts.shape
        return lax.div(states * groups, jnp.int32(num_states))

    def _groups(self) -> Array:
        """`[group, S]`: 1 where the state belongs to the group."""
        groups, num_states, _ = self.sums.discounts.shape
        members = self._group_of(jnp.arange(num_states, dtype=jnp.int32))
        return jax.nn.one_hot(members, groups, axis=0, dtype=float)


def _value_bounds(rewards: Array, m: Array, policy: Array, doublings: Array) -> tuple[Array, Array]:
    """No value of `policy` is beyond those of earning one state's `rewards` again and again."""
    left = jnp.maximum(1 - under_policy(policy, m), 2.0**-doublings)
    repeated = under_policy(policy, rewards) / left
    return repeated.min(), repeated.max()


def _shares(weights: Array) -> Array:
    return weights / jnp.maximum(weights.sum(-1, keepdims=True), 1e-30)


def _over_groups(discounts: Array, values: Array) -> Array:
    return (discounts * values[:, None, None]).sum(0)


def _product(matrix: Array, other: Array) -> Array:
    # A GPU's default precision has three digits, and these products are repeated.
    return jnp.matmul(matrix, other, precision="highest")

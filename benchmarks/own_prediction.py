"""First-visit prediction as a user would write it, with public names only."""

import jax
import jax.numpy as jnp

import mcjax as mc


@mc.struct
class OwnPrediction(mc.Algorithm):
    policy: jax.Array

    traits = mc.Traits(chunks=True, merges=True, predicts=True)

    def init(self, env):
        shape = env.num_states, env.num_actions
        return mc.Table.empty(shape[:1]), mc.Table.empty(shape)

    def behavior(self, tables):
        return jnp.asarray(self.policy)

    def accumulate(self, tables, episodes):
        returns = episodes.step_returns(episodes.discount, episodes.tail_returns)
        return mc.add_returns(tables, episodes, returns)

    def merge(self, tables, others):
        return tuple(map(mc.Table.merge, tables, others, strict=True))

    def estimates(self, tables):
        return mc.Estimates.from_tables(tables[1], tables[0], self.policy)

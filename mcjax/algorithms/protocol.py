"""All that `train`, `sweep` and `fit` ask of an algorithm, built-in or not."""

from typing import NamedTuple, NoReturn

from jax import Array
from jax.typing import ArrayLike

from mcjax.core import Episodes, Trajectory, replace
from mcjax.envs import Env
from mcjax.estimation import learn_in_order
from mcjax.results import Estimates, Result
from mcjax.sampling import Behavior, ready_behavior


class Traits(NamedTuple):
    """What an algorithm can do beyond the four methods that all have. Set it as `traits`.

    Attributes:
        chunks: it has `accumulate`, so a batch of any size can reach it in cache-sized chunks.
        merges: it has `merge`, and learning does not change how it acts. Every core then works.
        lag: it has `fork` and `join`. Two cores then work, each unaware of up to this share of
            the episodes so far.
        sequential: it has `action_probs` and `learn`, and takes one episode at a time.
        predicts: its policy never changes.
        typical_batch_size: this sets the number of lanes, where batches vary in size.
    """

    chunks: bool = False
    merges: bool = False
    lag: ArrayLike | None = None
    sequential: bool = False
    predicts: bool = False
    typical_batch_size: int = 2**16


class Algorithm[State]:
    """Pure functions of a pytree state. Subclass it with `struct` to write your own.

    It needs `init`, `behavior`, `update` and `estimates`. The other methods are optional.
    A policy is `[S, A]`, and the arrays of `Episodes` are `[time, lane]`.
    """

    @property
    def traits(self) -> Traits:
        """Which optional methods to use. A class attribute will do."""
        return Traits()

    def init(self, env: Env) -> State:
        """The state before any episode."""
        self._lacks("init(self, env)")

    def behavior(self, state: State) -> Behavior | Array:
        """How to generate the next episodes: a `Behavior`, or just a policy `[S, A]`."""
        self._lacks("behavior(self, state)")

    def update(self, state: State, episodes: Episodes) -> tuple[State, object]:
        """Learn from a batch, and return `(state, metrics)`. Numbers in those reach the history.

        An algorithm that has `accumulate` or `learn` need not define it.
        """
        if self.traits.chunks:
            return self.improve(self.accumulate(state, episodes)), episodes.metrics
        if self.traits.sequential:
            state = learn_in_order(self.learn, state, episodes, None, episodes.tail_returns)
            return self.improve(state), episodes.metrics
        self._lacks("update(self, state, episodes)")

    def estimates(self, state: State) -> Estimates:
        """The values and the policy that `state` holds."""
        self._lacks("estimates(self, state)")

    # With `chunks`

    def accumulate(self, state: State, episodes: Episodes) -> State:
        """Learn from one chunk of a batch. The whole batch keeps one behaviour."""
        self._lacks("accumulate(self, state, episodes)")

    def improve(self, state: State) -> State:
        """Change the policy, once the whole batch is in."""
        return state

    # With `merges`

    def merge(self, state: State, other: State) -> State:
        """One state that holds the episodes of both. `other` began from `init`."""
        self._lacks("merge(self, state, other)")

    # With `lag`

    def fork(self, state: State, skipped: Array) -> State:
        """The state for a core that begins `skipped` episodes later, and does not get those."""
        self._lacks("fork(self, state, skipped)")

    def join(self, base: State, earlier: State, later: State) -> State:
        """One state with all that two forks of `base` have learned. `later` skipped `earlier`."""
        self._lacks("join(self, base, earlier, later)")

    # With `sequential`

    def action_probs(self, state: State, where: Array, uniform: Array) -> Array:
        """Row `where` `[A]` of the behaviour's policy. `uniform` `[A]` is that of random play."""
        self._lacks("action_probs(self, state, where, uniform)")

    def learn(self, state: State, episode: Trajectory) -> State:
        """Learn from one episode."""
        self._lacks("learn(self, state, episode)")

    # With any traits

    def check_task(self, env: Env) -> None:
        """Raise an error if the settings do not suit `env`. It is called before any tracing."""

    def next_batch_size(self, state: State, asked: int | None) -> Array | int | None:
        """The episodes of the next batch, given `train`'s `batch_size`. None leaves it to `train`.

        It can be traced only with `chunks`.
        """
        return asked

    def ends_round(self, state: State, usual: Array | bool) -> Array | bool:
        """Whether a stopping rule may look now. `usual` says when it does by default."""
        return usual

    def batch_metrics(self, state: State) -> dict[str, ArrayLike]:
        """Numbers for the history, read after each batch."""
        return {}

    def final_estimates(self, state: State, env: Env, key: Array, num_steps: Array) -> Estimates:
        """`estimates` for the result of a run of `num_steps`. It may consult the task."""
        return self.estimates(state)

    def diagnose(self, env: Env, result: Result) -> list[str]:
        """Reasons to doubt `result`, each with its remedy. It runs on the host."""
        return []

    def _lacks(self, method: str) -> NoReturn:
        raise NotImplementedError(f"{type(self).__name__} needs a method {method}.")


def completed[State](
    found: Estimates, algorithm: Algorithm[State], state: State, env: Env
) -> Estimates:
    """What `algorithm` has `found`, with the policy and V filled in."""
    if not isinstance(found, Estimates):
        raise TypeError(f"estimates must return mcjax.Estimates, got {type(found).__name__}.")
    if found.q is None and found.policy is None:
        found = replace(found, policy=ready_behavior(algorithm.behavior(state), env).policy)
    return found.completed(env)


def check_traits[State](algorithm: Algorithm[State]) -> None:
    """Require the methods that the traits promise now, and not once a run is long."""
    traits, kind = algorithm.traits, type(algorithm)
    if not isinstance(traits, Traits):
        raise TypeError(f"{kind.__name__}.traits must be mcjax.Traits, got {traits!r}.")
    if traits.merges and not traits.chunks:
        raise ValueError(f"{kind.__name__}.traits has merges, which needs chunks=True.")
    for method in ("merge",) * traits.merges + ("fork", "join") * (traits.lag is not None):
        if getattr(kind, method) is getattr(Algorithm, method):
            algorithm._lacks(method)

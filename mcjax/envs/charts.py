"""Text charts of policies, for the terminal."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import ArrayLike

from mcjax.envs.base import Env

_SYMBOLS = {
    **dict.fromkeys(("up", "north"), "^"),
    **dict.fromkeys(("right", "east"), ">"),
    **dict.fromkeys(("down", "south"), "v"),
    **dict.fromkeys(("left", "west"), "<"),
    "stay": "o",
}


def action_symbols(env: Env, policy: ArrayLike) -> np.ndarray:
    """One character a state `[S]`: the likeliest action, or "?" where all actions tie."""
    probs = env._read_policy(policy)
    undecided = np.isclose(probs, probs[:, :1]).all(-1)
    return np.where(undecided, "?", np.array(_symbols(env))[probs.argmax(-1)])


def legend(env: Env) -> str:
    """What the characters of `action_symbols` mean."""
    meanings = [f"{symbol} {env.describe_action(i)}" for i, symbol in enumerate(_symbols(env))]
    return "   ".join([*meanings, "? no preference"])


def grid_lines(cells: np.ndarray) -> list[str]:
    """One line a row of the strings `cells` `[rows, columns]`, aligned on the right."""
    widths = np.char.str_len(cells).max(0)
    return [" ".join(map(str.rjust, row, widths, strict=True)) for row in cells]


def side_by_side(panels: Sequence[Sequence[str]]) -> list[str]:
    """Join panels that have the same number of lines."""
    widths = [max(map(len, panel)) for panel in panels]
    return [
        "    ".join(map(str.ljust, row, widths, strict=True)).rstrip()
        for row in zip(*panels, strict=True)
    ]


def _symbols(env: Env) -> list[str]:
    names = map(env.describe_action, range(env.num_actions))
    return [_SYMBOLS.get(name, name[0].upper()) for name in names]

"""ICU-Sepsis (Choudhary, Gupta and Thomas, 2024), read from its authors' package (MIT licence)."""

import importlib.metadata

import numpy as np

from mcjax.core import assign, struct
from mcjax.envs.arguments import Number, as_whole
from mcjax.envs.mdp import MDP

_FILE = "icu_sepsis/envs/assets/dynamics.npz"
_INSTALL = "pip install --no-deps icu-sepsis==2.0.1"
_PATIENT_STATES = 713
_ENDINGS = ("died", "survived", "after the end")


@struct
class ICUSepsis(MDP):
    """Treating sepsis: 716 states and 25 actions. Survival pays 1, and nothing else pays.

    Choudhary, Gupta and Thomas (2024) built this benchmark from the MIMIC-III records. It is no
    guide to treatment. The tables need `pip install --no-deps icu-sepsis==2.0.1`.

    Args:
        discount: in [0, 1]. At 1, a value is a probability of survival.
        max_steps: how many steps of an episode are recorded.
    """

    def __init__(self, *, discount: Number = 1.0, max_steps: int | None = None) -> None:
        tables = _load_tables("tx_mat", "r_mat", "d_0")
        terminal = np.arange(len(tables[0])) >= _PATIENT_STATES
        dense = MDP.from_dense(*tables, terminal=terminal, discount=discount, max_steps=max_steps)
        assign(self, **vars(dense))

    @property
    def clinician_policy(self) -> np.ndarray:
        """`[716, 25]`: how often the clinicians in the records chose each action."""
        return self._read_policy(*_load_tables("expert_policy"))

    def describe_state(self, index: int) -> str:
        index = as_whole("state", index, 0, self.num_states - 1)
        return f"state {index}" if index < _PATIENT_STATES else _ENDINGS[index - _PATIENT_STATES]


def _load_tables(*names: str) -> list[np.ndarray]:
    # Importing the package would pull in the old `gym`.
    try:
        path = str(importlib.metadata.distribution("icu-sepsis").locate_file(_FILE))
        with np.load(path) as data:
            return [data[name] for name in names]
    except importlib.metadata.PackageNotFoundError, FileNotFoundError:
        raise ModuleNotFoundError(
            f"ICUSepsis reads its tables from the package icu-sepsis: run `{_INSTALL}`.",
            name="icu_sepsis",
        ) from None

"""The calls whose files are in this folder.

Commit 58484f3 wrote them, with `python -m tests.format_1.calls`. Later code must only read them.
"""

from pathlib import Path

import jax
import numpy as np

import mcjax as mc
from tests.small_tasks import KEY, UNIFORM, Corridor, random_policy, random_task

FOLDER, SAVED_EPISODES = Path(__file__).parent, 600

RUNS = {
    "prediction": lambda: (random_task(), mc.Prediction(UNIFORM)),
    "off_policy_prediction": lambda: (
        random_task(),
        mc.OffPolicyPrediction(random_policy(0), UNIFORM, estimator="ordinary"),
    ),
    "mc_basic": lambda: (random_task(), mc.MCBasic()),
    "exploring_starts": lambda: (random_task(), mc.ExploringStarts()),
    "on_policy": lambda: (random_task(), mc.OnPolicyControl()),
    "off_policy": lambda: (random_task(), mc.OffPolicyControl()),
    "textbook": lambda: (random_task(), mc.OnPolicyControl.textbook()),
    "mc_basic_textbook": lambda: (random_task(), mc.MCBasic.textbook()),
    "step_function": lambda: (Corridor(), mc.OnPolicyControl()),
}


def train(name, num_episodes=SAVED_EPISODES, **options):
    return mc.train(KEY, *RUNS[name](), num_episodes=num_episodes, **options)


def stopped(num_episodes=SAVED_EPISODES, **options):
    return train("on_policy", num_episodes, stop=mc.stop.QChange(1e-9), **options)


def sweep(num_episodes=SAVED_EPISODES, **options):
    grid = {"name": ["mc_basic", "off_policy"]}
    options = {"num_seeds": 2, "num_episodes": num_episodes, "points": 3, **options}
    return mc.sweep(KEY, lambda name: RUNS[name](), grid, **options)


def fit():
    steps = mc.rollout(jax.random.key(1), random_task(max_steps=256), UNIFORM, num_episodes=50)
    labels = mc.Labels([f"room {n}" for n in np.arange(6)], ["left", "stay", "right"])
    log = mc.Episodes.from_arrays(*steps.steps(), labels=labels)
    return mc.fit(log, mc.OffPolicyControl(), discount=0.9)


if __name__ == "__main__":
    for name in RUNS:
        result = train(name, checkpoint=FOLDER / f"{name}_checkpoint.npz")
        mc.save(result, FOLDER / f"{name}_result.npz")
    stopped(checkpoint=FOLDER / "stopped_checkpoint.npz")
    mc.save(
        sweep(checkpoint=FOLDER / "algorithms_checkpoint.npz"), FOLDER / "algorithms_result.npz"
    )
    mc.save(fit(), FOLDER / "fit_result.npz")

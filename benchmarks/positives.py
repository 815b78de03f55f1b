"""Validation error under each rule for SupCon positives: `python -m benchmarks.positives`.

Uses the tuning demonstrations and seeds, and synthetic tasks for other action dimensions.
"""

import argparse
import contextlib
from typing import Any, NamedTuple

import numpy as np
import torch as th
from gymnasium import spaces
from imitation.util import logger

from benchmarks import ingredients, tasks
from benchmarks.experiment import get_default_data_config
from scil_imitation import SCILBC, Demonstrations

RULES: dict[str, dict[str, Any]] = {
    "No SupCon": {"supcon_weight": 0},
    "`bins`": {"positives": "bins"},
    "`auto`": {},
}
_SYNTHETIC_TASKS = ["1", "6", "17", "60"]
_RECORDED_TASKS = ["half_cheetah", "defend_the_center", "health_gathering_supreme"]


class Dataset(NamedTuple):
    """Training and validation demonstrations, with their spaces."""

    observation_space: spaces.Space
    action_space: spaces.Space
    training: Demonstrations
    validation: Demonstrations


def make_synthetic_dataset(action_dim: int) -> Dataset:
    """Return noisy actions that depend on 4 of 32 inputs and use little of their range."""
    rng = np.random.default_rng(action_dim)
    obs = rng.normal(size=(3000, 32))
    actions = np.sin(obs[:, :4] @ rng.normal(0, 0.7, (4, action_dim)) + rng.normal(size=action_dim))
    actions += rng.normal(0, 0.1, actions.shape)
    return Dataset(
        spaces.Box(-np.inf, np.inf, (32,)),
        spaces.Box(-3, 3, (action_dim,)),
        Demonstrations.from_arrays(obs[:2000], actions[:2000]),
        Demonstrations.from_arrays(obs[2000:], actions[2000:]),
    )


def load_task_dataset(name: str) -> Dataset:
    """Return the tuning demonstrations of a benchmark task."""
    task = tasks.TASKS[name]
    config = get_default_data_config()
    with contextlib.closing(task.make_env(seed=0, levels=[0], max_steps=1)) as venv:
        return Dataset(
            venv.observation_space,
            venv.action_space,
            ingredients.get_demonstrations(task, True, held_out=False, **config),
            ingredients.get_demonstrations(task, True, held_out=True, **config),
        )


def train_and_validate(dataset: Dataset, rule: str, seed: int, n_batches: int) -> float:
    """Return the validation error after `n_batches` updates with a key of `RULES`."""
    trainer = SCILBC(
        observation_space=dataset.observation_space,
        action_space=dataset.action_space,
        demonstrations=dataset.training,
        rng=np.random.default_rng(seed),
        custom_logger=logger.configure(format_strs=[]),
        **RULES[rule],
    )
    trainer.train(n_batches=n_batches, progress_bar=False)
    return ingredients.compute_validation_error(trainer.policy, dataset.validation, 2000)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--tasks",
        nargs="+",
        default=_SYNTHETIC_TASKS + _RECORDED_TASKS,
        help="task names, or action dimensions of synthetic tasks",
    )
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--batches", type=int, default=1000)
    args = parser.parse_args()
    th.set_num_threads(1)
    seeds = range(tasks.FIRST_TUNING_SEED, tasks.FIRST_TUNING_SEED + args.seeds)
    print(f"| Task | {' | '.join(RULES)} |\n|{' --- |' * (len(RULES) + 1)}")
    for name in args.tasks:
        dataset = make_synthetic_dataset(int(name)) if name.isdigit() else load_task_dataset(name)
        errors = [
            np.mean([train_and_validate(dataset, rule, seed, args.batches) for seed in seeds])
            for rule in RULES
        ]
        print(f"| {name} | {' | '.join(f'{error:.3f}' for error in errors)} |", flush=True)


if __name__ == "__main__":
    main()

"""Timing cases for saving and loading policies and trainers."""

import tempfile
from collections.abc import Iterator
from functools import partial
from pathlib import Path

import torch as th

from benchmarks.timing import synthetic
from benchmarks.timing.runner import TimingCase, WorkloadPair
from benchmarks.timing.synthetic import DISCRETE_ACTIONS, STACK_SHAPE, Shape, make_sb3_policy
from scil_imitation import SCILBC, load_policy, save_policy

_BASELINE_LABELS = {
    "save_policy": "`policy.save`",
    "SCILBC.save": "`torch.save`",
    "load_policy": "A new policy, and `torch.load`",
    "SCILBC.load": "A new policy, and `torch.load`",
}


def _prepare_checkpoint(shape: Shape, directory: str, operation: str) -> WorkloadPair:
    trainer = synthetic.make_trainer(synthetic.make_trajectories(shape, 1), SCILBC, make_sb3_policy)
    trainer.train(n_batches=1, progress_bar=False)
    policy = trainer.policy
    baseline_path = Path(directory, "baseline")
    path = Path(directory, "scil")

    def save_baseline() -> None:
        th.save([policy.state_dict(), trainer.optimizer.state_dict()], baseline_path)

    def load_baseline() -> None:
        new_policy = make_sb3_policy(policy.observation_space, DISCRETE_ACTIONS)
        new_policy.load_state_dict(th.load(baseline_path)[0])

    save_baseline()
    trainer.save(path)
    workloads: dict[str, WorkloadPair] = {
        "save_policy": (
            partial(policy.save, str(baseline_path)),
            partial(save_policy, policy, path),
        ),
        "SCILBC.save": (save_baseline, partial(trainer.save, path)),
        "load_policy": (load_baseline, partial(load_policy, path)),
        "SCILBC.load": (load_baseline, partial(SCILBC.load, path)),
    }
    return workloads[operation]


def generate_checkpoint_cases() -> Iterator[TimingCase]:
    """Saving and loading the same SB3 policy. Ours verifies that the policy can be rebuilt and
    syncs the file to disk; the baselines do neither."""
    for shape in [(8,), STACK_SHAPE]:
        for operation, baseline in _BASELINE_LABELS.items():
            with tempfile.TemporaryDirectory() as directory:
                name = f"`{operation}`, {synthetic.format_shape(shape)}"
                prepare = partial(_prepare_checkpoint, shape, directory, operation)
                yield TimingCase(name, baseline, prepare)

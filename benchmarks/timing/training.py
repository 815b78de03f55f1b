"""Timing cases for `SCILBC` against imitation's `BC`."""

import subprocess
import sys
from collections.abc import Callable, Iterator
from functools import partial

import torch as th
from gymnasium import spaces
from imitation.algorithms.bc import BC
from imitation.data.types import assert_not_dictobs

from benchmarks.timing.runner import TimingCase, WorkloadPair
from benchmarks.timing.synthetic import (
    CONTINUOUS_ACTIONS,
    DISCRETE_ACTIONS,
    RGB_SHAPE,
    STACK_SHAPE,
    PolicyFactory,
    Shape,
    format_shape,
    make_sb3_policy,
    make_trainer,
    make_training_workload,
    make_trajectories,
)
from scil_imitation import SCILBC
from scil_imitation.networks.extractors import ImageExtractor

_DEMONSTRATION_STEPS = 2048

_make_impala_policy = partial(
    make_sb3_policy,
    features_extractor_class=ImageExtractor,
    features_extractor_kwargs={"network": "impala"},
)


def make_bc_case(
    name: str,
    shape: Shape,
    batch_size: int,
    n_updates: int,
    *,
    make_policy: PolicyFactory | None = make_sb3_policy,
    make_baseline_policy: PolicyFactory = make_sb3_policy,
    action_space: spaces.Space = DISCRETE_ACTIONS,
    **trainer_kwargs: object,
) -> TimingCase:
    """Return a case that times `n_updates` updates of `BC` and `SCILBC` on the same data."""

    def prepare() -> WorkloadPair:
        demonstrations = make_trajectories(shape, _DEMONSTRATION_STEPS, action_space)
        kwargs = {"batch_size": batch_size, **trainer_kwargs}
        baseline = make_trainer(demonstrations, BC, make_baseline_policy, action_space, **kwargs)
        scil = make_trainer(demonstrations, SCILBC, make_policy, action_space, **kwargs)
        return make_training_workload(baseline, n_updates), make_training_workload(scil, n_updates)

    label = f"{name}, {format_shape(shape)}, batch {batch_size}"
    return TimingCase(label, "`BC`", prepare, n_updates)


def generate_update_cases() -> Iterator[TimingCase]:
    """One update with the same SB3 policy. `SCILBC` uses its defaults, including SupCon."""
    yield make_bc_case("Nature", STACK_SHAPE, 256, 6)
    yield make_bc_case("Nature", STACK_SHAPE, 32, 32)
    yield make_bc_case("Nature", RGB_SHAPE, 256, 10)
    yield make_bc_case(
        "IMPALA",
        RGB_SHAPE,
        256,
        2,
        make_policy=_make_impala_policy,
        make_baseline_policy=_make_impala_policy,
    )
    yield make_bc_case("Nature", (3, 90, 121), 64, 12)
    yield make_bc_case("Nature", (3, 210, 160), 32, 6)
    yield make_bc_case("Nature, in minibatches of 32", STACK_SHAPE, 256, 4, minibatch_size=32)
    yield make_bc_case("MLP", (8,), 32, 300)
    yield make_bc_case("MLP, 6-D Box actions", (17,), 32, 300, action_space=CONTINUOUS_ACTIONS)
    yield make_bc_case("MLP", (100,), 1024, 20)


def generate_script_cases() -> Iterator[TimingCase]:
    """Import, construction and end-to-end time. "Whole run" builds a trainer with `policy=None`
    and trains it for 10 epochs at batch 32; `SCILBC`'s default policy is the larger one."""

    def prepare_import() -> WorkloadPair:
        run = partial(subprocess.run, check=True)
        return (
            partial(run, [sys.executable, "-c", "from imitation.algorithms.bc import BC"]),
            partial(run, [sys.executable, "-c", "from scil_imitation import SCILBC"]),
        )

    def prepare_construction(shape: Shape, n_steps: int) -> WorkloadPair:
        demonstrations = make_trajectories(shape, n_steps)
        return (
            lambda: make_trainer(demonstrations, BC, make_sb3_policy),
            lambda: make_trainer(demonstrations, SCILBC),
        )

    def prepare_whole_run(shape: Shape, action_space: spaces.Space) -> WorkloadPair:
        demonstrations = make_trajectories(shape, 2 * _DEMONSTRATION_STEPS, action_space)

        def train(trainer_class: Callable[..., BC]) -> None:
            trainer = make_trainer(demonstrations, trainer_class, action_space=action_space)
            trainer.train(n_epochs=10, progress_bar=False)

        return partial(train, BC), partial(train, SCILBC)

    yield TimingCase("Importing, in a new process", "`BC`", prepare_import)
    for shape in [(8,), STACK_SHAPE]:
        for n_steps in (2048, 20480):
            name = f"Building a trainer, {n_steps:,} steps of {format_shape(shape)}"
            yield TimingCase(name, "`BC`", partial(prepare_construction, shape, n_steps))
    prepare = partial(prepare_whole_run, (4,), DISCRETE_ACTIONS)
    yield TimingCase("Whole run, 4,096 steps of 4 values", "`BC`", prepare)
    prepare = partial(prepare_whole_run, (17,), CONTINUOUS_ACTIONS)
    yield TimingCase("Whole run, 4,096 steps, 6-D Box actions", "`BC`", prepare)


def generate_validation_cases() -> Iterator[TimingCase]:
    """One logged update with a validation set, and the same SB3 policy."""

    def prepare(shape: Shape, n_steps: int) -> WorkloadPair:
        demonstrations = make_trajectories(shape, 1)
        validation = make_trajectories(shape, n_steps)
        baseline = make_trainer(demonstrations, BC, make_sb3_policy)
        scil = make_trainer(demonstrations, SCILBC, make_sb3_policy, validation=validation)

        def train_and_validate_baseline() -> None:
            baseline.train(n_batches=1, progress_bar=False)
            device = baseline.policy.device
            for episode in validation:
                obs = th.as_tensor(assert_not_dictobs(episode.obs)[:-1], device=device)
                acts = th.as_tensor(episode.acts, device=device)
                with th.no_grad():
                    baseline.policy.evaluate_actions(obs, acts)

        return train_and_validate_baseline, make_training_workload(scil, 1)

    for shape, n_steps in [((8,), 4096), (STACK_SHAPE, 512), (STACK_SHAPE, 4096)]:
        name = f"{n_steps:,} steps of {format_shape(shape)}"
        yield TimingCase(name, "`BC`, then `evaluate_actions`", partial(prepare, shape, n_steps))

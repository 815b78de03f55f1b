"""Training for the behavioral cloning methods."""

import contextlib
import itertools
from collections.abc import Callable
from functools import partial

import numpy as np
import torch as th
from imitation.algorithms.bc import BC
from imitation.util import logger
from stable_baselines3.common.policies import ActorCriticCnnPolicy
from stable_baselines3.common.vec_env import VecEnv

from benchmarks import ingredients, methods
from benchmarks.training.job import TrainingJob, TrainingResult
from benchmarks.type_aliases import Kwargs
from scil_imitation import Demonstrations
from scil_imitation.space_utils.spaces import is_image_space


def make_trainer_factory(
    method: str,
    venv: VecEnv,
    demonstrations: Demonstrations | None,
    seed: int,
    overrides: Kwargs,
    n_samples: int,
) -> Callable[[], BC]:
    """Return a function that builds the trainer, and pretrains it on `n_samples` if required.

    The demonstrations are converted to trajectories here, so that BC's training time excludes it.
    """
    trainer_class = methods.METHODS[method].trainer_class
    kwargs = methods.METHODS[method].kwargs | overrides
    policy_class = kwargs.get("policy")
    if trainer_class is BC and is_image_space(venv.observation_space):
        kwargs["policy"] = ActorCriticCnnPolicy(
            venv.observation_space, venv.action_space, lambda _: 0.0
        )
    elif callable(policy_class):
        kwargs["policy"] = policy_class(venv.observation_space, venv.action_space)
    pretrain = kwargs.pop("pretrain", False)
    build_trainer = partial(
        trainer_class,
        observation_space=venv.observation_space,
        action_space=venv.action_space,
        demonstrations=(
            list(demonstrations) if trainer_class is BC and demonstrations else demonstrations
        ),
        rng=np.random.default_rng(seed),
        custom_logger=logger.configure(format_strs=[]),
        **kwargs,
    )
    if pretrain:
        return partial(_build_pretrained_trainer, build_trainer, n_samples)
    return build_trainer


def _build_pretrained_trainer(build_trainer: Callable[..., BC], n_samples: int) -> BC:
    """Train on the objective alone for `n_samples`, and return a plain BC trainer of the result."""
    pretrainer = build_trainer(prediction_weight=0)
    pretrainer.train(n_batches=n_samples // pretrainer.batch_size, progress_bar=False)
    return build_trainer(policy=pretrainer.policy, objectives=[], supcon_weight=0)


def train_bc(
    job: TrainingJob, demonstrations: Demonstrations, tuning: bool, evaluation: dict[str, int]
) -> TrainingResult:
    """Train a BC method, and record its learning curve and, on ViZDoom, its validation error.

    Args:
        job: The run.
        demonstrations: The training set.
        tuning: Whether to validate on the tuning demonstrations.
        evaluation: The config of the `evaluation` ingredient.
    """
    validation = None
    if job.task.suite == "vizdoom":
        validation = ingredients.get_demonstrations(job.task, tuning, held_out=True)
    th.manual_seed(job.seed)
    with contextlib.closing(job.task.make_env(seed=job.seed, levels=[0], max_steps=1)) as venv:
        build_trainer = make_trainer_factory(
            job.method, venv, demonstrations, job.seed, job.overrides, job.n_samples
        )
    job.curve.start()
    trainer = build_trainer()
    del build_trainer  # It references gigabytes of trajectories for imitation's BC.
    n_batches = max(1, job.n_samples // trainer.batch_size)
    # The report has no learning curves for the self-supervised suite.
    is_self_supervised = methods.get_suite(job.task, job.method) == methods.SELF_SUPERVISED_SUITE
    n_points = 1 if is_self_supervised else evaluation["curve_points"]
    curve_batches = np.linspace(0, n_batches, n_points + 1).astype(int)[1:-1]
    n_validations = evaluation["validation_points"]
    validation_batches = np.linspace(0, n_batches, n_validations + 1).astype(int)[1:]
    batch_counter = itertools.count(1)

    def on_batch_end() -> None:
        batch_count = next(batch_counter)
        sample_count = batch_count * trainer.batch_size
        if batch_count in curve_batches:
            job.curve.record_policy(sample_count, trainer.policy)
            trainer.policy.train()
        if validation is not None and batch_count in validation_batches:
            with job.curve.pause_clock():
                error = ingredients.compute_validation_error(
                    trainer.policy, validation, evaluation["validation_steps"]
                )
                job.curve.add_validation_error(sample_count, error)

    trainer.train(n_batches=n_batches, on_batch_end=on_batch_end, progress_bar=False)
    return TrainingResult(trainer.policy, n_batches * trainer.batch_size, len(demonstrations))

"""One benchmark run: `python -m benchmarks.experiment with task=coinrun arm=scil seed=0`."""

import contextlib
import platform
import warnings

import numpy as np
import sacred
import torch as th
from sacred.observers import FileStorageObserver
from sacred.run import Run
from stable_baselines3.common.policies import ActorCriticPolicy
from stable_baselines3.common.utils import get_device

from benchmarks import ingredients, methods, tasks
from benchmarks.training import cloning, interaction
from benchmarks.training.job import TrainingJob, TrainingResult
from benchmarks.training.learning_curve import LearningCurve
from benchmarks.training.simulated_bf16 import SimulatedBf16
from benchmarks.type_aliases import Kwargs
from scil_imitation import Demonstrations, atari
from scil_imitation.evaluation.embeddings import compute_tsne, embed
from scil_imitation.utils.precision import has_native_bf16

_TSNE_SAMPLE_COUNT = 500
# Separates the seeds of training episodes from those of evaluation episodes.
_TRAINING_SEED_OFFSET = 30_000
_INTERACTIVE_SUITES = ("gail", "dagger")

# imitation's BC emits this warning whenever it logs.
warnings.filterwarnings("ignore", "Converting a tensor with requires_grad")
# Sacred's default capture mode starts a `tee` process that outlives a killed run.
sacred.SETTINGS.CAPTURE_MODE = "sys"
experiment = sacred.Experiment(
    "scil", [ingredients.data, ingredients.evaluation, interaction.interaction], save_git_info=False
)
experiment.add_config(
    task="ms_pacman",
    arm="scil",
    # Whether to use the tuning seeds and levels, which are disjoint from the reported ones.
    tuning=False,
    samples={
        "atari": 200_000,
        "procgen": 300_000,
        "vizdoom": 64_000,
        "pusht": 512_000,
        "mujoco": 128_000,
        "gail": 50_000,
        # A task's budget overrides its suite's.
        "catch": 30_000,
        "dagger": 4400,
        "dmc": 100_000,
        "magical": 32_000,
        # The self-supervised suite's budget on Atari. On Procgen it uses the `procgen` budget.
        "atari_rivals": 100_000,
    },
    # Extra keyword arguments for the trainer.
    trainer={},
    threads=1,
)

experiment.add_named_config("cpu", {"threads": 1})
experiment.add_named_config(
    "paper",
    {
        "samples": {
            "atari": 10_000_000,
            "atari_rivals": 10_000_000,
            "procgen": 32_000_000,
            "vizdoom": 3_200_000,
        },
        "data": {"steps": {"atari": 250_000, "vizdoom": 95_000}},
        "evaluation": {
            "episodes": 500,
            "max_steps": atari.MAX_STEPS,
            "curve_points": 10,
            "curve_episodes": 50,
        },
    },
)
experiment.add_named_config(
    "smoke",
    {
        "samples": dict.fromkeys([*methods.SUITE_METHODS, "catch", "atari_rivals"], 256),
        "data": {
            "steps": dict.fromkeys(ingredients.RECORDED_STEPS, 1),
            "ppo_steps": 1,
            "search_steps": 6400,
        },
        "interaction": {"cloning_batches": 2},
        "evaluation": {
            "episodes": 2,
            "max_steps": 150,
            "curve_points": 2,
            "curve_episodes": 1,
            "validation_points": 2,
            "validation_steps": 32,
        },
    },
)
experiment.add_named_config("tune", {"tuning": True})
experiment.add_named_config(
    "no_download", {"data": {"demonstrators": {"space_invaders": "scripted", "coinrun": "trained"}}}
)


@experiment.main
def run_experiment(
    task: str,
    arm: str,
    seed: int,
    tuning: bool,
    samples: dict[str, int],
    trainer: Kwargs,
    threads: int,
    evaluation: dict[str, int],
    _run: Run,
) -> dict[str, object]:
    """Train and evaluate one method, and return its row of runs.csv.

    Training time includes building the trainer and excludes evaluation.
    """
    if task not in tasks.TASKS:
        raise ValueError(f"task={task!r} is not one of {list(tasks.TASKS)}.")
    if arm not in methods.METHODS:
        raise ValueError(f"arm={arm!r} is not one of {list(methods.METHODS)}.")
    th.set_num_threads(threads)
    task_spec = tasks.TASKS[task]
    methods.check_method(arm, task_spec.suite)
    suite = methods.get_suite(task_spec, arm)
    random_score = ingredients.get_random_score(task_spec, tuning)
    demonstrations = None
    if task_spec.suite != "dagger":
        demonstrations = ingredients.get_demonstrations(task_spec, tuning)
    curve = LearningCurve(
        _run,
        threads,
        lambda policy: ingredients.compute_curve_score(policy, task_spec, seed, tuning),
    )
    budget_key = task if task_spec.suite in _INTERACTIVE_SUITES else f"{task_spec.suite}_{suite}"
    budget = samples.get(budget_key, samples[task_spec.suite])
    job = TrainingJob(task_spec, arm, seed, dict(trainer), budget, curve)
    policy, n_samples, n_demonstrated_steps = _train_policy(job, demonstrations, tuning, evaluation)
    with curve.pause_clock() as seconds:
        final_score = ingredients.score_policy(policy, task_spec, seed, tuning)
    curve.add_point(n_samples, seconds, final_score.mean)
    training_level_score = None
    if task_spec.suite in ("procgen", "magical"):
        score = ingredients.score_policy(policy, task_spec, seed, tuning, on_training_levels=True)
        training_level_score = round(score.mean, 3)
    _run.info["map"] = []
    if suite in tasks.DISCRETE_SUITES:
        assert isinstance(policy, ActorCriticPolicy)
        assert demonstrations is not None
        _run.info["map"] = _compute_embedding_map(policy, demonstrations)
    bf16 = " with bf16" if has_native_bf16(policy.device) else ""
    return {
        "suite": suite,
        "task": task,
        "arm": arm,
        "seed": seed,
        "score": round(final_score.mean, 3),
        "random_score": round(random_score, 3),
        "train_seconds": round(seconds, 2),
        "training_level_score": training_level_score,
        "episodes": evaluation["episodes"],
        "cut_short": final_score.truncated_count,
        "samples": n_samples,
        "demonstrated_steps": n_demonstrated_steps,
        "device": f"{platform.machine()} {policy.device.type}{bf16}",
        "curve": curve.points,
        "validation": curve.validation_errors,
    }


def _train_policy(
    job: TrainingJob,
    demonstrations: Demonstrations | None,
    tuning: bool,
    evaluation: dict[str, int],
) -> TrainingResult:
    """Run the training procedure of the task's suite. Only DAgger has no `demonstrations`."""
    if job.task.suite in _INTERACTIVE_SUITES:
        th.manual_seed(job.seed)
        venv = job.task.make_env(
            seed=_TRAINING_SEED_OFFSET + job.seed,
            levels=range(tasks.N_ENVS),
            max_steps=atari.MAX_STEPS,
        )
        if demonstrations is None:
            return interaction.train_dagger(job, venv)
        return interaction.train_adversarial(job, venv, demonstrations)
    assert demonstrations is not None
    simulate_bf16 = job.overrides.get("precision") == "bf16" and not has_native_bf16(get_device())
    with SimulatedBf16() if simulate_bf16 else contextlib.nullcontext():
        return cloning.train_bc(job, demonstrations, tuning, evaluation)


def _compute_embedding_map(
    policy: ActorCriticPolicy, demonstrations: Demonstrations
) -> list[list[float]]:
    """Return rows of (t-SNE x, t-SNE y, demonstrated action)."""
    vectors, actions, _ = embed(policy, demonstrations, _TSNE_SAMPLE_COUNT)
    return np.column_stack([compute_tsne(vectors), actions.numpy()]).tolist()


def get_default_data_config() -> Kwargs:
    """Return the `data` config, for calling `get_demonstrations` outside a Sacred run."""
    return experiment._create_run().config["data"]


if __name__ == "__main__":
    experiment.observers.append(FileStorageObserver("output/sacred"))
    experiment.run_commandline()

"""Sacred ingredients that all methods share: demonstrations and evaluation."""

import contextlib
import hashlib
import json
import os
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import filelock
import numpy as np
from sacred import Ingredient
from stable_baselines3.common.policies import ActorCriticPolicy, BasePolicy

from benchmarks import tasks
from benchmarks.demonstrators import collect_demonstrations
from benchmarks.rollouts import RandomPolicy, run_episodes
from scil_imitation import Demonstrations, load_demonstrations
from scil_imitation.evaluation.offline import compute_validation_metrics, sample_batches

RECORDED_STEPS = {
    "atari": 50_000,
    "procgen": 110_000,
    "vizdoom": 6000,
    "pusht": 0,
    "mujoco": 10_000,
    "gail": 1,
    "dmc": 12_500,
    "magical": 1000,
}

data = Ingredient("data", save_git_info=False)
data.add_config(
    # An empty string selects the task's default demonstrator.
    demonstrators=dict.fromkeys(tasks.TASKS, ""),
    steps=RECORDED_STEPS,
    ppo_steps=200_000,
    search_steps=1_000_000,
)

evaluation = Ingredient("evaluation", save_git_info=False)
evaluation.add_config(
    episodes=100,
    max_steps=4500,
    curve_points=4,
    curve_episodes=10,
    validation_points=20,
    validation_steps=512,
)

# Environment variable to default path.
DEFAULT_DIRECTORIES = {"SCIL_DATA": "data", "SCIL_CACHE": "output/cache"}

# Separates the seeds of learning-curve episodes from those of the final evaluation.
_CURVE_SEED_OFFSET = 20_000


class Score(NamedTuple):
    """The mean return, and the number of episodes that reached the step limit."""

    mean: float
    truncated_count: int


def get_directory(variable: str) -> Path:
    """Return the absolute path in an environment variable of `DEFAULT_DIRECTORIES`."""
    return Path(os.environ.get(variable, DEFAULT_DIRECTORIES[variable])).resolve()


def _get_cached_file(name: str, key: object, write: Callable[[Path], object]) -> Path:
    """Return the cache file for the JSON-serializable `key`. One process calls `write` for it."""
    digest = hashlib.sha256(json.dumps(key, sort_keys=True).encode()).hexdigest()[:12]
    path = get_directory("SCIL_CACHE") / f"{name}-{digest}"
    path.parent.mkdir(parents=True, exist_ok=True)
    with filelock.FileLock(path.with_suffix(".lock")):
        if not path.exists():
            write(path.with_suffix(".part"))
            path.with_suffix(".part").replace(path)
    return path


@data.capture
def get_demonstrations(
    task: tasks.Task,
    tuning: bool,
    demonstrators: dict[str, str],
    steps: dict[str, int],
    ppo_steps: int,
    search_steps: int,
    held_out: bool = False,
) -> Demonstrations:
    """Return the task's training or `held_out` demonstrations, collecting them on a cache miss."""
    source = demonstrators[task.name] or task.demonstrator
    data_directory = get_directory("SCIL_DATA")
    options = {"steps": steps[task.suite], "ppo_steps": ppo_steps, "tuning": tuning}
    if not task.is_arcade:
        options |= {"search_steps": search_steps, "held_out": held_out}
    # Modification times are part of the cache key, so that changed input files invalidate it.
    source_path = source.partition(":")[2]
    if source_path:
        inputs = [Path(source_path).expanduser()]
    else:
        inputs = list(data_directory.glob(f"*/{task.name}*"))
    files = [file for entry in inputs for file in (entry, *entry.rglob("*"))]
    mtimes = sorted((str(file), file.stat().st_mtime) for file in files if file.is_file())

    def write(path: Path) -> None:
        collect_demonstrations(
            task,
            source,
            data_directory=data_directory,
            steps=steps[task.suite],
            ppo_steps=ppo_steps,
            tuning=tuning,
            search_steps=search_steps,
            held_out=held_out and not task.is_arcade,
        ).save(path)

    path = _get_cached_file(f"{task.name}-play", [source, options, mtimes], write)
    return load_demonstrations(path)


@evaluation.capture
def score_policy(
    policy: BasePolicy | None,
    task: tasks.Task,
    seed: int,
    tuning: bool,
    *,
    episodes: int,
    max_steps: int,
    on_training_levels: bool = False,
) -> Score:
    """Evaluate `policy`, or a random policy if it is None, on complete episodes.

    Actions are sampled on Atari and Procgen, and deterministic elsewhere.
    """
    levels = list(tasks.get_unseen_levels(episodes, tuning=tuning))
    if on_training_levels:
        levels = np.resize(tasks.get_training_levels(tuning=tuning), episodes).tolist()
    venv = task.make_env(seed=seed, levels=levels, max_steps=max_steps)
    with contextlib.closing(venv):
        venv.action_space.seed(seed)
        predictor = policy or RandomPolicy(venv.action_space)
        results = run_episodes(predictor, venv, episodes, deterministic=not task.is_arcade)
    mean = float(np.mean([result.score for result in results]))
    return Score(mean, sum(result.truncated for result in results))


@evaluation.capture
def compute_curve_score(
    policy: BasePolicy, task: tasks.Task, seed: int, tuning: bool, curve_episodes: int
) -> float:
    """Return the mean return over `curve_episodes`, for a point of the learning curve."""
    curve_seed = _CURVE_SEED_OFFSET + seed
    return score_policy(policy, task, curve_seed, tuning, episodes=curve_episodes).mean


@evaluation.capture
def get_random_score(task: tasks.Task, tuning: bool, episodes: int, max_steps: int) -> float:
    """Return the cached mean return of a random policy."""
    path = _get_cached_file(
        f"{task.name}-random",
        [tuning, episodes, max_steps],
        lambda path: path.write_text(str(score_policy(None, task, 0, tuning).mean)),
    )
    return float(path.read_text())


def compute_validation_error(
    policy: ActorCriticPolicy, held_out: Demonstrations, n_steps: int
) -> float:
    """Return the continuous dimensions' MSE over their variance. Predicting the mean gives 1."""
    batches = sample_batches(policy, held_out, n_steps)
    return compute_validation_metrics(policy, batches)["validation_error"]

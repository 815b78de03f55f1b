"""Sources of demonstrations for each task. benchmarks/README.md lists them."""

import contextlib
from pathlib import Path

import numpy as np
import torch as th
from imitation.data import rollout
from stable_baselines3.common.vec_env import VecEnv

from benchmarks import tasks
from benchmarks.demonstrators import (
    action_log,
    pretrained,
    random_search,
    sb3,
    scripted,
    state_agents,
)
from benchmarks.environments import dmc, mujoco, pusht, toy
from benchmarks.type_aliases import Observations, Prediction, RecurrentState
from scil_imitation import Demonstrations, atari, generate_trajectories, load_demonstrations

# Distinct from the seed of any run.
_SEED = 10_000
# Reacher's controller arrives in about 5 steps of 125, so full episodes are mostly zero actions.
_MAX_EPISODE_STEPS = {"reacher_easy": 10}


def collect_demonstrations(
    task: tasks.Task,
    source: str,
    *,
    data_directory: Path,
    steps: int,
    ppo_steps: int,
    tuning: bool,
    search_steps: int = 0,
    held_out: bool = False,
) -> Demonstrations:
    """Load a recorded dataset in full, or roll out a demonstrator in complete episodes.

    Args:
        task: The task to demonstrate.
        source: A demonstrator name, or `kind:argument`.
        data_directory: The location of downloaded datasets and weights.
        steps: The minimum number of steps to roll out.
        ppo_steps: Training steps of the `trained` demonstrator on Procgen.
        tuning: Whether to use the tuning levels and seed.
        search_steps: Training steps of the `trained` demonstrator on MuJoCo and DeepMind Control.
        held_out: Whether to use the seed of the validation set.

    Raises:
        FileNotFoundError: A required file is missing from `data_directory`.
        ValueError: `source` does not apply to `task`.
    """
    kind, _, argument = source.partition(":")
    if kind == "recordings":
        return load_demonstrations(argument)
    if kind == "atari_head":
        return load_demonstrations(_require_path(data_directory / "atari_head" / task.name))
    if kind == "action_log":
        path = _require_path(data_directory / "atari_demos" / f"{task.name}.npz")
        return action_log.replay_actions(path, task.name)
    if kind == "pusht_human":
        path = _require_path(data_directory / "pusht" / "pusht_human.npz")
        return pusht.load_human_demonstrations(path)
    th.manual_seed(_SEED)
    levels = tasks.get_training_levels(tuning=tuning)
    seed = _SEED
    if tuning:
        seed += 1
    if held_out:
        seed += 2
    max_steps = _MAX_EPISODE_STEPS.get(task.name, atari.MAX_STEPS)
    venv = task.make_env(seed=seed, levels=levels, max_steps=max_steps)
    with contextlib.closing(venv):
        policy = _make_policy(task, source, venv, data_directory, ppo_steps, search_steps)
        sample_until = rollout.make_min_timesteps(steps)
        episodes = generate_trajectories(policy, venv, sample_until, np.random.default_rng(_SEED))
    score = np.mean([episode.rews.sum() for episode in episodes])
    print(f"{source} scores {score:.1f} over {len(episodes)} episodes of {task.name}")
    return Demonstrations(episodes)


def _make_policy(
    task: tasks.Task,
    source: str,
    venv: VecEnv,
    data_directory: Path,
    ppo_steps: int,
    search_steps: int,
) -> rollout.PolicyCallable:
    match [*source.split(":", 1), task.suite]:
        case ["a3c", "atari"]:
            weights = data_directory / "atari_agents" / f"{task.name}_a3c.safetensors"
            return pretrained.load_atari_a3c(_require_path(weights), venv, _SEED)
        case ["ppo_greedy" | "ppo_sampled", "procgen"]:
            weights = _require_path(data_directory / "procgen" / f"{task.name}_ppo.safetensors")
            greedy = source == "ppo_greedy"
            return pretrained.load_procgen_ppo(weights, task.name, greedy=greedy, seed=_SEED)
        case ["scripted", "atari"] if task.name == "space_invaders":
            return scripted.make_space_invaders_policy(venv)
        case ["scripted", "vizdoom" | "magical"]:
            return scripted.make_env_script_policy(venv)
        case ["scripted", "gail"]:
            expert = toy.ScriptedExpert(task.name, venv.observation_space, venv.action_space)
            return rollout.policy_to_callable(expert, venv)
        case ["trained", "mujoco"]:
            return random_search.train_linear_policy(mujoco.make_pool, search_steps, _SEED)
        case ["scripted", "dmc"] if task.name == "reacher_easy":
            return _wrap_state_policy(_predict_reacher_actions, venv)
        case ["trained", "dmc"]:
            pool = dmc.StatePool(task.name, state_agents.N_ENVS, _SEED)
            if task.name == "finger_spin":
                # PPO barely learns this task. SAC gets fewer steps because each costs far more.
                policy = state_agents.train_sac(pool, search_steps // 3, _SEED)
            else:
                policy = state_agents.train_ppo(pool, search_steps, _SEED)
            return _wrap_state_policy(policy, venv)
        case ["trained", "procgen"]:
            return sb3.train_ppo(venv, ppo_steps, _SEED)
        case ["sb3", path, _]:
            return sb3.load_checkpoint(Path(path), venv)
        case ["huggingface", repository, _]:
            return sb3.load_checkpoint(sb3.download_checkpoint(repository), venv)
    raise ValueError(
        f"There is no demonstrator {source!r} for {task.name}. See benchmarks/README.md."
    )


def _predict_reacher_actions(states: Observations, *_: object) -> Prediction:
    return np.array([dmc.compute_reacher_action(state) for state in np.asarray(states)]), None


def _wrap_state_policy(policy: rollout.PolicyCallable, venv: VecEnv) -> rollout.PolicyCallable:
    """Return a policy that passes `policy` the simulator state in place of the observation."""

    def predict(
        obs: Observations, state: RecurrentState, episode_starts: np.ndarray | None
    ) -> Prediction:
        return policy(np.array(venv.env_method("get_wrapper_attr", "state")), state, episode_starts)

    return predict


def _require_path(path: Path) -> Path:
    if not path.exists():
        raise FileNotFoundError(
            f"{path} is missing. Set SCIL_DATA to the data directory that benchmarks/README.md "
            "describes, or add `with no_download`."
        )
    return path

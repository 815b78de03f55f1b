"""Episode returns of a policy, with a confidence interval and an optional video."""

import contextlib
import dataclasses
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import TypeAlias

import gymnasium as gym
import numpy as np
from stable_baselines3.common.evaluation import evaluate_policy
from stable_baselines3.common.type_aliases import PolicyPredictor
from stable_baselines3.common.vec_env import DummyVecEnv, VecEnv

from scil_imitation.evaluation.video import open_video_writer
from scil_imitation.serialization import container
from scil_imitation.type_aliases import PathLike
from scil_imitation.utils.argument_checks import require_count

# SB3's `evaluate_policy` passes its locals and globals.
_EvaluationCallback: TypeAlias = Callable[[Mapping[str, object], Mapping[str, object]], None]

_DEFAULT_FPS = 30


def compute_confidence_interval(values: Sequence[float] | np.ndarray) -> tuple[float, float]:
    """Return the 95% Student's t interval for the mean of `values`, or NaNs for a single value."""
    from scipy import stats  # Deferred, because the import is slow.

    mean = float(np.mean(values))
    count = len(values)
    half_width = float(stats.t.ppf(0.975, count - 1) * stats.sem(values)) if count > 1 else np.nan
    return mean - half_width, mean + half_width


@dataclasses.dataclass(frozen=True)
class Evaluation:
    """The result of `evaluate`.

    Attributes:
        returns: The undiscounted return of each episode.
        lengths: The number of steps of each episode.
    """

    returns: list[float]
    lengths: list[int]

    @property
    def mean(self) -> float:
        """The mean return."""
        return float(np.mean(self.returns))

    @property
    def interval(self) -> tuple[float, float]:
        """The 95% confidence interval for the mean return; NaN for one episode."""
        return compute_confidence_interval(self.returns)

    def __str__(self) -> str:
        low, high = self.interval
        return f"{self.mean:.4g} (95%: {low:.4g} to {high:.4g}) over {len(self.returns)} episodes"


def evaluate(
    policy: PolicyPredictor,
    env: gym.Env | VecEnv,
    n_episodes: int = 100,
    *,
    deterministic: bool = False,
    seed: int | None = None,
    video: PathLike | None = None,
) -> Evaluation:
    """Roll out complete episodes with SB3's `evaluate_policy`, and return their statistics.

    Args:
        policy: Any object with SB3's `predict` method.
        env: The environment. If it wraps a `Monitor`, the monitor's returns are reported, which
            are unaffected by reward clipping and episodic-life wrappers.
        n_episodes: The number of episodes.
        deterministic: Whether to take the mode of the action distribution instead of a sample.
        seed: The seed of the environment.
        video: An `.mp4` path to record the first episode to. It needs `render_mode="rgb_array"`.

    Raises:
        ValueError: If `n_episodes` is not positive, or `video` is set with another render mode.
    """
    require_count("n_episodes", n_episodes)
    venv = env if isinstance(env, VecEnv) else DummyVecEnv([lambda: env])
    if seed is not None:
        venv.seed(seed)
    with _record_first_episode(venv, video) if video else contextlib.nullcontext() as callback:
        returns, lengths = evaluate_policy(
            policy,
            venv,
            n_episodes,
            deterministic,
            callback=callback,
            return_episode_rewards=True,
            warn=False,
        )
    return Evaluation(np.asarray(returns, float).tolist(), np.asarray(lengths, int).tolist())


@contextlib.contextmanager
def _record_first_episode(venv: VecEnv, path: PathLike) -> Iterator[_EvaluationCallback]:
    """Provide a callback for `evaluate_policy` that records one episode as a video.

    It records the last environment, the only one that runs an episode for every `n_eval_episodes`.

    Args:
        venv: The environment that is evaluated.
        path: The video file, which is written atomically on exit.

    Raises:
        ValueError: If the environment's `render_mode` is not "rgb_array".
    """
    env_index = venv.num_envs - 1
    render_mode = venv.get_attr("render_mode", env_index)[0]
    if render_mode != "rgb_array":
        raise ValueError(
            f"video={path} cannot be recorded with render_mode={render_mode!r}: create the "
            "environment with render_mode='rgb_array'."
        )
    fps = venv.get_attr("metadata", env_index)[0].get("render_fps", _DEFAULT_FPS)
    is_done = False
    with (
        container.write_atomically(path) as temporary_path,
        open_video_writer(temporary_path, fps) as write_frame,
    ):

        def record_step(locals_: Mapping[str, object], _globals: Mapping[str, object]) -> None:
            nonlocal is_done
            if locals_["i"] == env_index and not is_done:
                # A VecEnv resets automatically, so the render after `done` is of the next episode.
                is_done = bool(locals_["done"])
                if not is_done:
                    write_frame(venv.env_method("render", indices=env_index)[0])

        yield record_step

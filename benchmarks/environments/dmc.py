"""DeepMind Control from pixels, rendered in software by OSMesa, with EIRLI's action repeats."""

import os
from typing import NamedTuple

import gymnasium as gym
import numpy as np

from benchmarks.type_aliases import Info, ResetResult, StepResult

IMAGE_SIZE = 84
FRAME_STACK = 3
_REWARDED_SPIN_VELOCITY = -15
_REACHER_LINK_LENGTH = 0.12


class TaskSpec(NamedTuple):
    """A dm_control task, and the observation keys that form its state vector."""

    domain: str
    task: str
    action_repeat: int
    state_keys: tuple[str, ...]

    def extract_state(self, obs: dict[str, np.ndarray]) -> np.ndarray:
        """Concatenate the `state_keys` of `obs` along the last axis."""
        state = np.concatenate([obs[key] for key in self.state_keys], axis=-1)
        if self.domain == "finger":
            # The spinner is symmetric under a half turn, so encode twice its angle.
            rotation = np.exp(2j * np.arctan2(state[..., 3], state[..., 2]))
            state[..., 2] = rotation.real
            state[..., 3] = rotation.imag
        return state


TASK_SPECS = {
    "reacher_easy": TaskSpec("reacher", "easy", 8, ("position", "to_target", "velocity")),
    "finger_spin": TaskSpec("finger", "spin", 2, ("position", "velocity", "touch")),
    "cheetah_run": TaskSpec("cheetah", "run", 4, ("position", "velocity")),
}


class PixelEnv(gym.Env):
    """A task with image observations. `state` exposes the simulator state to demonstrators."""

    observation_space = gym.spaces.Box(0, 255, (3, IMAGE_SIZE, IMAGE_SIZE), np.uint8)

    def __init__(self, name: str) -> None:
        os.environ.setdefault("MUJOCO_GL", "osmesa")
        os.environ.setdefault("LP_NUM_THREADS", "0")
        os.environ.setdefault("DISABLE_RENDER_THREAD_OFFLOADING", "1")
        from dm_control import mujoco, suite

        self._spec = TASK_SPECS[name]
        self._env = suite.load(self._spec.domain, self._spec.task)
        # Rendering is 7x faster without antialiasing, shadows and reflections.
        quality = self._env.physics.model.vis.quality
        quality.offsamples = 0
        quality.shadowsize = 0
        # `physics.render` would rebuild the scene for each frame.
        self._camera = mujoco.Camera(self._env.physics, IMAGE_SIZE, IMAGE_SIZE, camera_id=0)
        self.action_space = gym.spaces.Box(-1, 1, self._env.action_spec().shape)

    def reset(self, *, seed: int | None = None, options: Info | None = None) -> ResetResult:
        super().reset(seed=seed)
        self._env.task.random.seed(int(self.np_random.integers(2**32)))
        self.state = self._spec.extract_state(self._env.reset().observation)
        return self._render_frame(), {}

    def step(self, action: np.ndarray) -> StepResult:
        steps = [self._env.step(action) for _ in range(self._spec.action_repeat)]
        reward = float(sum(step.reward for step in steps))
        self.state = self._spec.extract_state(steps[-1].observation)
        return self._render_frame(), reward, False, steps[-1].last(), {}

    def close(self) -> None:
        self._env.physics.free()

    def _render_frame(self) -> np.ndarray:
        flags = {"shadow": False, "reflection": False}
        return self._camera.render(render_flag_overrides=flags).transpose(2, 0, 1).copy()


class StatePool:
    """An `EnvPool` of a task with state observations, in which demonstrators train quickly."""

    def __init__(self, name: str, n_envs: int, seed: int) -> None:
        import envpool

        self._spec = TASK_SPECS[name]
        task_id = f"{name.title().replace('_', '')}-v1"
        self._pool = envpool.make_gymnasium(task_id, num_envs=n_envs, num_threads=1, seed=seed)
        self.action_space = gym.spaces.Box(-1, 1, self._pool.action_space.shape)
        self.observation_space = gym.spaces.Box(-np.inf, np.inf, self.reset()[0].shape[1:])

    def reset(self) -> tuple[np.ndarray]:
        return (self._spec.extract_state(self._pool.reset()[0]),)

    def step(self, actions: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        steps = [self._pool.step(actions) for _ in range(self._spec.action_repeat)]
        obs = steps[-1][0]
        rewards = np.sum([step[1] for step in steps], axis=0)
        if self._spec.domain == "finger":
            # Reward shaping: exploration rarely reaches the velocity that the task rewards.
            rewards += np.minimum(obs["velocity"][:, -1] / _REWARDED_SPIN_VELOCITY, 1)
        return self._spec.extract_state(obs), rewards


def compute_reacher_action(state: np.ndarray) -> np.ndarray:
    """Return PD-control torques toward the nearer inverse-kinematics solution for the target."""
    angles, to_target, velocities = state.reshape(3, 2)
    target = _REACHER_LINK_LENGTH * np.exp(1j * angles.cumsum()).sum() + complex(*to_target)
    extension = min(1, abs(target) / (2 * _REACHER_LINK_LENGTH))
    elbow_angle = 2 * np.arccos(extension) * np.copysign(1, angles[1])
    shoulder_error = np.angle(target * np.exp(-1j * (elbow_angle / 2 + angles[0])))
    errors = np.array([shoulder_error, elbow_angle - angles[1]])
    return (errors * [0.8, 0.5] - 0.02 * velocities).clip(-1, 1)

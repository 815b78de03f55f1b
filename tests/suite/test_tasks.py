import contextlib
import ctypes.util

import numpy as np
import pytest
from stable_baselines3.common.evaluation import evaluate_policy

from benchmarks import rollouts, tasks
from benchmarks.environments import procgen, pusht
from scil_imitation import atari


class NoopPolicy:
    def predict(self, observations, **_):
        return np.zeros(len(observations), int), None


def render_frames(game, level, actions):
    env = procgen.ProcgenEnv(game, [level])
    return np.stack([env.reset()[0], *(env.step(action)[0] for action in actions)])


@pytest.mark.skipif(not ctypes.util.find_library("Qt5Gui"), reason="Procgen needs Qt 5")
@pytest.mark.parametrize("game", procgen.CANONICAL_ACTIONS)
def test_canonical_actions_have_same_effect(game):
    canonical = np.array(procgen.CANONICAL_ACTIONS[game])
    for level in range(3):
        actions = np.random.default_rng(level).integers(15, size=60)
        actual = render_frames(game, level, actions)
        assert np.array_equal(actual, render_frames(game, level, canonical[actions]))
        assert not np.array_equal(actual, render_frames(game, level, actions[::-1]))


@pytest.mark.parametrize("count", [3, 10, 23])
def test_each_level_is_evaluated_once(count, monkeypatch):
    def reset(self, **_):
        self.level = next(self._levels)
        return self.observation_space.sample(), {}

    def step(self, action):
        return self.observation_space.sample(), self.level, True, False, {}

    monkeypatch.setattr(procgen.ProcgenEnv, "reset", reset)
    monkeypatch.setattr(procgen.ProcgenEnv, "step", step)
    venv = procgen.make_env("coinrun", range(count), 10)
    assert sorted(
        episode.score for episode in rollouts.run_episodes(NoopPolicy(), venv, count)
    ) == list(range(count))


def test_run_episodes_matches_evaluate_policy():
    class ChecksumPolicy:
        def predict(self, observations, **_):
            return observations.sum(axis=(1, 2, 3), dtype=int) % 18, None

    def make_env():
        return atari.make_env("Breakout", n_envs=2, max_steps=180)

    actual = rollouts.run_episodes(ChecksumPolicy(), make_env(), 5)
    scores, lengths = evaluate_policy(ChecksumPolicy(), make_env(), 5, return_episode_rewards=True)
    # Up to 30 frames of no-ops count towards the limit.
    assert actual == list(zip(scores, np.greater(lengths, 172), strict=True))
    assert {episode.truncated for episode in actual} == {False, True}


def test_tuning_and_reported_levels_are_disjoint():
    groups = [tasks.get_training_levels(tuning=tuning) for tuning in (False, True)]
    groups += [tasks.get_unseen_levels(500, tuning=tuning) for tuning in (False, True)]
    assert len(set().union(*groups)) == 100 + 100 + 500 + 500


def test_atari_episode_is_truncated_at_step_limit():
    with contextlib.closing(atari.make_env("MontezumaRevenge", noop_max=0, max_steps=30)) as venv:
        assert evaluate_policy(NoopPolicy(), venv, 1, return_episode_rewards=True)[1] == [30]


def test_pusht_return_is_maximum_coverage():
    pytest.importorskip("gym_pusht")
    env = pusht.PushT()
    reference_env = pusht.PushT().unwrapped
    env.reset(seed=0)
    state, _ = reference_env.reset(seed=0)
    score = 0
    coverages = []
    for _ in range(60):
        action = np.float32(state[2:4])
        score += env.step(action)[1]
        state, coverage, *_ = reference_env.step(action)
        coverages.append(coverage)
    assert score == pytest.approx(max(coverages))
    assert max(coverages) > coverages[-1]

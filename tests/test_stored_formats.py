"""Files of every released format version. Add files here; never rewrite them."""

from pathlib import Path

import numpy as np
import pytest
import torch as th

from scil_imitation import SCILBC, load_demonstrations, load_policy
from tests.helpers import make_random_trajectories

STORED_DIRECTORY = Path(__file__).parent / "stored"


def test_load_version_1_demonstrations_and_policy():
    demonstrations = load_demonstrations(STORED_DIRECTORY / "demonstrations-1.safetensors")
    observations = demonstrations.observations(range(5))
    assert demonstrations.actions.tolist() == [2, 2, 0, 0, 2]
    assert demonstrations.episode_ends.tolist() == [3, 5]
    assert observations["image"].sum() == 826531
    assert observations["vector"].sum() == pytest.approx(1.863677)

    policy = load_policy(STORED_DIRECTORY / "policy-1.safetensors", "cpu")
    probabilities = policy.get_distribution(
        policy.obs_to_tensor(observations)[0]
    ).distribution.probs
    expected = [0.15705, 0.13156, 0.54049, 0.53411, 0.15603]
    assert probabilities[:, 0].tolist() == pytest.approx(expected, abs=1e-4)


def test_load_version_2_gaussian_policy():
    policy = load_policy(STORED_DIRECTORY / "policy-2.safetensors", "cpu")
    normal = policy.get_distribution(th.eye(4)[:1]).distribution
    assert normal.loc[0].tolist() == pytest.approx([0.1302, -0.0513], abs=1e-4)
    assert normal.scale[0].tolist() == pytest.approx([1.0286, 1.0326], abs=1e-4)


def test_load_version_2_mixed_actions_and_version_3_trainer():
    demonstrations = load_demonstrations(STORED_DIRECTORY / "demonstrations-2.safetensors")
    assert demonstrations.actions["weapon"].tolist() == [1, 3, 3, 3, 1, 4, 2, 3, 2]
    assert demonstrations.actions["stick"].sum() == pytest.approx(-23.40962)

    trainer = SCILBC.load(
        STORED_DIRECTORY / "policy-3.safetensors", demonstrations=demonstrations, device="cpu"
    )
    trainer.resume()
    action, _ = trainer.policy.predict(np.ones(4), deterministic=True)
    assert action["stick"].tolist() == pytest.approx([-0.0708, -2.43216], abs=1e-3)


def test_load_version_4_objectives():
    trainer = SCILBC.load(
        STORED_DIRECTORY / "policy-4.safetensors",
        demonstrations=make_random_trajectories(),
        device="cpu",
    )
    trainer.train(n_batches=3, progress_bar=False)
    inverse_dynamics, temporal_cpc = trainer.objectives
    assert (inverse_dynamics.weight, temporal_cpc.steps_ahead, temporal_cpc.queue.shape) == (
        0.5,
        2,
        (4, 4),
    )
    assert inverse_dynamics.head.choices.logits.bias.tolist() == pytest.approx(
        [-0.00454, 0.00094, 0.00095], abs=2e-5
    )

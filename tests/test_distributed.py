"""Two ranks match one process with twice the batch size. This file is also their script."""

import os
import socket
import subprocess
import sys
from pathlib import Path

import pytest
import torch as th

from scil_imitation import load_policy, objectives
from tests.helpers import DISCRETE_SPACE, VECTOR_SPACE, flatten_weights, get_log_rows, make_trainer
from tests.test_mixed_actions import GAMEPAD_SPACE

AUXILIARY_OBJECTIVES = [objectives.TemporalCPC(), objectives.InverseDynamics()]
CASES = {
    "plain": (DISCRETE_SPACE, 1, []),
    "cached": (DISCRETE_SPACE, 2, []),
    "mixed": (GAMEPAD_SPACE, 1, []),
    "objectives": (DISCRETE_SPACE, 2, AUXILIARY_OBJECTIVES),
}


def train(name, batch_size, seed, directory):
    actions, n_minibatches, auxiliary_objectives = CASES[name]
    trainer = make_trainer(
        VECTOR_SPACE,
        actions,
        seed=seed,
        batch_size=batch_size,
        minibatch_size=batch_size // n_minibatches,
        supcon_weight=1,
        objectives=auxiliary_objectives,
        validation=0.3,
        optimizer_cls=th.optim.SGD,
        optimizer_kwargs={"lr": 0.1},
    )
    options = {"keep_best": lambda _: len(get_log_rows(trainer)), "log_interval": 2}
    trainer.train(n_batches=7, checkpoint_path=directory / name, progress_bar=False, **options)
    return trainer


def test_two_ranks_match_one_process_with_twice_the_batch(tmp_path, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    with socket.create_server(("127.0.0.1", 0)) as server:
        address_options = ["--master-addr=127.0.0.1", f"--master-port={server.getsockname()[1]}"]
    launch = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", *address_options]
    subprocess.run([*launch, "-m", "tests.test_distributed", tmp_path], check=True, timeout=300)
    for name in CASES:
        single_process = train(name, 8, 0, tmp_path / "alone")
        first, second = (th.load(tmp_path / f"{name}-{rank}") for rank in range(2))
        th.testing.assert_close(
            first["weights"], flatten_weights(single_process.policy), rtol=0, atol=1e-4
        )
        assert th.equal(first["weights"], second["weights"])
        assert th.equal(first["weights"], flatten_weights(load_policy(tmp_path / name, "cpu")))
        assert first["supcon"] == pytest.approx(get_supcon_losses(single_process), rel=1e-3)
        assert not second["supcon"]


def get_supcon_losses(trainer):
    return [row["bc/supcon_loss"] for row in get_log_rows(trainer)]


if __name__ == "__main__":
    rank, directory = int(os.environ["RANK"]), Path(sys.argv[1])
    for name in CASES:
        trainer = train(name, 4, rank, directory)
        result = {"weights": flatten_weights(trainer.policy), "supcon": get_supcon_losses(trainer)}
        th.save(result, directory / f"{name}-{rank}")

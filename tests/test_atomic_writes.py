"""Concurrent writers, killed writers, symbolic links and paths that are not files."""

import multiprocessing
import os
import signal
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import safetensors
import safetensors.torch
import torch as th

from scil_imitation import (
    SCILBC,
    Demonstrations,
    SCILPolicy,
    load_demonstrations,
    load_policy,
    save_policy,
)
from tests.helpers import DISCRETE_SPACE, VECTOR_SPACE

FORK_CONTEXT = multiprocessing.get_context("fork")


def make_demonstrations(value, step_count=8):
    return Demonstrations.from_arrays(np.zeros((step_count, 4)), np.full(step_count, value))


def save_repeatedly(path, value):
    demonstrations = make_demonstrations(value)
    for _ in range(50):
        demonstrations.save(path)


def test_save_succeeds_in_concurrent_processes(tmp_path):
    path = tmp_path / "file"
    processes = [
        FORK_CONTEXT.Process(target=save_repeatedly, args=(path, value)) for value in range(3)
    ]
    for process in processes:
        process.start()
    for process in processes:
        process.join()
    assert [process.exitcode for process in processes] == [0, 0, 0]
    assert len(set(load_demonstrations(path).actions)) == 1
    assert list(tmp_path.iterdir()) == [path]


def test_save_succeeds_in_concurrent_threads(tmp_path):
    with ThreadPoolExecutor(3) as pool:
        list(pool.map(save_repeatedly, [tmp_path / "file"] * 3, range(3)))
    assert list(tmp_path.iterdir()) == [tmp_path / "file"]


def test_save_removes_the_temporary_file_of_a_killed_process(tmp_path):
    def kill_during_save():
        safetensors.torch.save_file = lambda *_: os.kill(os.getpid(), signal.SIGKILL)
        make_demonstrations(0).save(tmp_path / "file")

    process = FORK_CONTEXT.Process(target=kill_during_save)
    process.start()
    process.join()
    assert len(list(tmp_path.iterdir())) == 1
    make_demonstrations(1).save(tmp_path / "file")
    assert list(tmp_path.iterdir()) == [tmp_path / "file"]


def test_load_restarts_if_a_writer_replaces_the_file(tmp_path, monkeypatch):
    path = tmp_path / "file"
    save_policy(SCILPolicy(VECTOR_SPACE, DISCRETE_SPACE), path)
    replacement = SCILPolicy(VECTOR_SPACE, DISCRETE_SPACE, net_arch=[4])
    safe_open = safetensors.safe_open

    def open_then_replace(*args, **kwargs):
        monkeypatch.undo()
        file = safe_open(*args, **kwargs)
        save_policy(replacement, path)
        return file

    monkeypatch.setattr(safetensors, "safe_open", open_then_replace)
    th.testing.assert_close(load_policy(path, "cpu").state_dict(), replacement.state_dict())


@pytest.mark.parametrize("target_exists", [True, False])
def test_save_writes_the_target_of_a_symbolic_link(target_exists, tmp_path):
    target = tmp_path / "runs" / "target"
    if target_exists:
        make_demonstrations(0).save(target)
    (tmp_path / "inner").symlink_to("runs/target")
    (tmp_path / "outer").symlink_to("inner")
    make_demonstrations(1).save(tmp_path / "outer")
    assert (tmp_path / "outer").is_symlink()
    assert (tmp_path / "inner").is_symlink()
    assert set(load_demonstrations(target).actions) == {1}


def test_save_accepts_the_longest_file_name(tmp_path):
    make_demonstrations(1).save(tmp_path / ("x" * 255))
    assert list(tmp_path.iterdir()) == [tmp_path / ("x" * 255)]


@pytest.mark.parametrize("load", [load_policy, SCILPolicy.load, SCILBC.load, Demonstrations.load])
def test_load_rejects_a_directory(load, tmp_path):
    with pytest.raises(ValueError, match="is a directory: pass the path of a file"):
        load(tmp_path)


@pytest.mark.parametrize("create_path", [os.mkdir, os.mkfifo])
def test_save_rejects_a_path_that_is_not_a_regular_file(create_path, tmp_path):
    create_path(tmp_path / "path")
    with pytest.raises(ValueError, match="pass the path of a file"):
        save_policy(SCILPolicy(VECTOR_SPACE, DISCRETE_SPACE), tmp_path / "path")
    assert not (tmp_path / "path").is_file()

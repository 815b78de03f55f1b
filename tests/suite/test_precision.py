import torch as th
from torch import nn

from benchmarks.precision import compare_precisions
from benchmarks.results import ResultStore
from benchmarks.training.simulated_bf16 import SimulatedBf16
from tests.suite.test_report import make_result


def compute_gradient(*, use_bf16):
    th.manual_seed(0)
    network = nn.Sequential(nn.Conv2d(3, 8, 3), nn.ReLU(), nn.Flatten(), nn.Linear(288, 16))
    with th.autocast("cpu", th.bfloat16, enabled=use_bf16):
        outputs = network(th.randn(4, 3, 8, 8))
    outputs.float().square().sum().backward()
    return th.cat([parameter.grad.flatten() for parameter in network.parameters()])


def test_simulated_bf16_matches_native_gradient_and_preserves_fp32():
    exact = compute_gradient(use_bf16=False)
    rounded = compute_gradient(use_bf16=True)
    with SimulatedBf16():
        assert th.equal(compute_gradient(use_bf16=False), exact)
        simulated = compute_gradient(use_bf16=True)
    assert (simulated - rounded).norm() < (exact - rounded).norm() / 2


def test_compare_precisions_matches_expected_values(tmp_path):
    fp32 = ResultStore(tmp_path / "fp32")
    bf16 = ResultStore(tmp_path / "bf16")
    for seed in range(5):
        fp32.add_result(make_result("ms_pacman", "scil", seed, 298 + seed))
        fp32.add_result(make_result("ms_pacman", "bc", seed, 0))
        fp32.add_result(make_result("space_invaders", "scil", seed, 0))
        bf16.add_result(make_result("ms_pacman", "scil", seed, 198 + seed))
    fp32.add_result(make_result("ms_pacman", "scil", 5, 0) | {"device": "cpu with bf16"})
    page = compare_precisions(fp32, bf16)
    assert "| ms_pacman | 5/5 | 300 (298 to 302) | 200 (198 to 202), worse |" in page
    assert "space_invaders" not in page
    assert "fp32: 0.50 (0.49 to 0.51)" in page

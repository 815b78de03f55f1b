"""Time each feature against its closest equivalent: `python -m benchmarks.speed`.

The tables go to standard output. docs/performance.md quotes selected rows and is not generated.
"""

import argparse
import os
import platform
import re
import warnings
from collections.abc import Callable, Iterator
from pathlib import Path

import datasets
import torch as th
from stable_baselines3.common.utils import get_device

from benchmarks.timing import (
    checkpoints,
    components,
    inference,
    interactive,
    loss,
    plotting,
    readers,
    training,
)
from benchmarks.timing.runner import TimingCase, format_header, run_case
from scil_imitation.serialization import container
from scil_imitation.utils.precision import has_native_bf16

GROUPS: dict[str, Callable[[], Iterator[TimingCase]]] = {
    "training": training.generate_update_cases,
    "scripts": training.generate_script_cases,
    "policies": components.generate_policy_cases,
    "objectives": components.generate_objective_cases,
    "augmentation": components.generate_augmentation_cases,
    "loss": loss.generate_loss_cases,
    "discriminators": interactive.generate_discriminator_cases,
    "dagger": interactive.generate_dagger_cases,
    "readers": readers.generate_reader_cases,
    "validation": training.generate_validation_cases,
    "playing": inference.generate_inference_cases,
    "checkpoints": checkpoints.generate_checkpoint_cases,
    "plots": plotting.generate_plot_cases,
}
_INTRODUCTION = """# Timings

Measured on {hardware}, with torch {torch_version}.

Each case and its baseline alternate in one process, on random frames. Times are medians of
{round_count} rounds after a warm-up. The speed-up is the median of the per-round ratios, with
their range; below 1, ours is slower."""


def describe_hardware() -> str:
    """Return the GPU's name, or the CPU's core count and instruction set."""
    device = get_device()
    if device.type == "cuda":
        return th.cuda.get_device_name(device)
    capability = th.backends.cpu.get_cpu_capability()
    bf16 = "with" if has_native_bf16(device) else "without"
    return f"{os.cpu_count()} {platform.machine()} cores with {capability} and {bf16} bf16"


def generate_report(
    groups: list[str], pattern: str, thread_counts: list[int], round_count: int
) -> Iterator[str]:
    """Time the cases of `groups` whose names match `pattern`, and yield Markdown as they finish."""
    yield _INTRODUCTION.format(
        hardware=describe_hardware(),
        torch_version=th.__version__.split("+")[0],
        round_count=round_count,
    )
    for group in groups:
        caption = " ".join((GROUPS[group].__doc__ or "").split())
        yield f"\n## {group.capitalize()}\n\n{caption}\n\n{format_header(thread_counts)}"
        for case in GROUPS[group]():
            if re.search(pattern, case.name):
                yield run_case(case, thread_counts, round_count)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--groups", nargs="+", choices=GROUPS, default=list(GROUPS))
    parser.add_argument("--match", default="", help="a regular expression for case names")
    parser.add_argument("--threads", type=int, nargs="+", default=sorted({1, th.get_num_threads()}))
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--output", type=Path, help="also write the tables to this Markdown file")
    args = parser.parse_args()
    datasets.disable_progress_bars()
    # imitation's BC emits this warning whenever it logs.
    warnings.filterwarnings("ignore", "Converting a tensor with requires_grad")
    report = ""
    for line in generate_report(args.groups, args.match, args.threads, args.rounds):
        print(line, flush=True)
        report += f"{line}\n"
    if args.output:
        with container.write_atomically(args.output) as temporary_path:
            temporary_path.write_text(report)


if __name__ == "__main__":
    main()

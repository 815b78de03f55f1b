"""Timing cases for each policy, objective and augmentation."""

from collections.abc import Iterator
from functools import partial
from typing import NamedTuple

from benchmarks.timing import synthetic
from benchmarks.timing.runner import TimingCase, Workload, WorkloadPair
from benchmarks.timing.synthetic import CONTINUOUS_ACTIONS, RGB_SHAPE, STACK_SHAPE, Shape
from benchmarks.timing.training import make_bc_case
from benchmarks.type_aliases import Kwargs
from scil_imitation import SCILBC, EnergyPolicy, SCILPolicy, objectives
from scil_imitation.augmentation import pipeline


class _Size(NamedTuple):
    shape: Shape
    batch_size: int
    n_updates: int


class _Baseline(NamedTuple):
    label: str
    trainer_kwargs: Kwargs


_SMALL = _Size(RGB_SHAPE, 32, 12)
_LARGE = _Size(STACK_SHAPE, 256, 2)
_SELF_SUPERVISED_OBJECTIVES = ["SimCLR", "TemporalCPC", "VAE", "Dynamics", "InverseDynamics"]


def generate_policy_cases() -> Iterator[TimingCase]:
    """One update with each policy and its default settings. `BC` uses SB3's `NatureCNN` or MLP."""
    for size in [
        _Size(STACK_SHAPE, 256, 4),
        _Size(STACK_SHAPE, 32, 24),
        _Size(RGB_SHAPE, 32, 32),
        _Size((8,), 32, 300),
    ]:
        yield make_bc_case("Default", *size, make_policy=None)
    for size in (_SMALL, _LARGE):
        for network in ("pooled", "nature"):
            make_policy = partial(SCILPolicy, network=network)
            yield make_bc_case(f'`"{network}"`', *size, make_policy=make_policy)
        name = "`EnergyPolicy`, 6-D Box actions"
        yield make_bc_case(name, *size, make_policy=EnergyPolicy, action_space=CONTINUOUS_ACTIONS)


def _make_overhead_case(
    name: str, size: _Size, baseline: _Baseline, **overrides: object
) -> TimingCase:
    """Return a case that times `SCILBC` without and with `overrides`."""

    def prepare() -> WorkloadPair:
        demonstrations = synthetic.make_trajectories(size.shape, 1024)

        def make_workload(kwargs: Kwargs) -> Workload:
            trainer = synthetic.make_trainer(
                demonstrations,
                SCILBC,
                None,
                synthetic.DISCRETE_ACTIONS,
                batch_size=size.batch_size,
                **kwargs,
            )
            return synthetic.make_training_workload(trainer, size.n_updates)

        kwargs = baseline.trainer_kwargs
        return make_workload(kwargs), make_workload(kwargs | overrides)

    label = f"{name}, {synthetic.format_shape(size.shape)}, batch {size.batch_size}"
    return TimingCase(label, baseline.label, prepare, size.n_updates)


def generate_objective_cases() -> Iterator[TimingCase]:
    """One update of the default policy with one objective."""
    baseline = _Baseline("No objective", {"supcon_weight": 0})
    for size in (_SMALL, _LARGE):
        yield _make_overhead_case("SupCon", size, baseline, supcon_weight=0.1)
        for name in _SELF_SUPERVISED_OBJECTIVES:
            objective = getattr(objectives, name)()
            yield _make_overhead_case(name, size, baseline, objectives=[objective])


def generate_augmentation_cases() -> Iterator[TimingCase]:
    """One update of the default policy with one augmentation."""
    baseline = _Baseline("No augmentation", {"history_dropout": 0})
    yield _make_overhead_case("History dropout (default)", _LARGE, baseline, history_dropout=None)
    for size in (_SMALL, _LARGE):
        for name in pipeline.AUGMENTATION_NAMES:
            kwargs: dict[str, object] = {"augmentation": name}
            if name == "flip":
                kwargs["mirror_actions"] = {}
            yield _make_overhead_case(f"`{name}`", size, baseline, **kwargs)

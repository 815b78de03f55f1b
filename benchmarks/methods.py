"""The compared methods. The command line, Sacred's config and runs.csv call a method an `arm`."""

import dataclasses

from imitation.algorithms.adversarial.airl import AIRL
from imitation.algorithms.adversarial.gail import GAIL
from imitation.algorithms.bc import BC
from imitation.algorithms.dagger import SimpleDAggerTrainer

from benchmarks.tasks import TASKS, Task
from benchmarks.type_aliases import Kwargs
from scil_imitation import (
    SCILAIRL,
    SCILBC,
    SCILGAIL,
    EnergyPolicy,
    FlowPolicy,
    SCILDAgger,
    objectives,
)
from scil_imitation.objectives.contrastive import DEFAULT_AUGMENTATIONS


@dataclasses.dataclass(frozen=True)
class Method:
    """A trainer class and its non-default arguments."""

    trainer_class: type
    kwargs: Kwargs = dataclasses.field(default_factory=dict)


OBJECTIVE_KWARGS: dict[str, Kwargs] = {
    "none": {"supcon_weight": 0},
    "supcon": {},
    "simclr": {"supcon_weight": 0, "objectives": [objectives.SimCLR()]},
    "cpc": {"supcon_weight": 0, "objectives": [objectives.TemporalCPC()]},
    "vae": {"supcon_weight": 0, "objectives": [objectives.VAE()]},
    "dynamics": {"supcon_weight": 0, "objectives": [objectives.Dynamics()]},
    "inverse": {"supcon_weight": 0, "objectives": [objectives.InverseDynamics()]},
}
_VARIANT_KWARGS: dict[str, Kwargs] = {
    "plain": {},
    "aug": {"augmentation": DEFAULT_AUGMENTATIONS},
    "pre": {"pretrain": True},
}
# The suite that compares SupCon with the self-supervised baselines.
SELF_SUPERVISED_SUITE = "rivals"
_SELF_SUPERVISED_METHODS = {
    f"{objective}_{variant}": Method(SCILBC, objective_kwargs | variant_kwargs)
    for variant, variant_kwargs in _VARIANT_KWARGS.items()
    for objective, objective_kwargs in OBJECTIVE_KWARGS.items()
    if (objective, variant) != ("none", "pre")
}

METHODS = {
    "bc": Method(BC),
    "bc_tuned": Method(SCILBC, {"supcon_weight": 0}),
    "scil_paper": Method(SCILBC, {"supcon_weight": 1, "temperature": 0.07, "history_dropout": 0}),
    "scil": Method(SCILBC),
    "energy": Method(SCILBC, {"policy": EnergyPolicy, "supcon_weight": 0}),
    "energy_scil": Method(SCILBC, {"policy": EnergyPolicy}),
    "flow": Method(SCILBC, {"policy": FlowPolicy}),
    **{f"bins_{n}": Method(SCILBC, {"positives": "bins", "n_bins": n}) for n in (5, 9, 11)},
    "gail": Method(GAIL),
    "gail_actions": Method(SCILGAIL, {"labels": "actions"}),
    "gail_source": Method(SCILGAIL, {"labels": "source"}),
    "gail_warm": Method(SCILGAIL, {"warm_start": True, "supcon_weight": 0}),
    "scil_gail": Method(SCILGAIL, {"warm_start": True}),
    "airl": Method(AIRL),
    "airl_supcon": Method(SCILAIRL),
    "airl_warm": Method(SCILAIRL, {"warm_start": True, "supcon_weight": 0}),
    "scil_airl": Method(SCILAIRL, {"warm_start": True}),
    "dagger": Method(SimpleDAggerTrainer, {"bc_trainer": "bc"}),
    "scil_dagger": Method(SCILDAgger, {"bc_trainer": "scil"}),
    **_SELF_SUPERVISED_METHODS,
}

_DISCRETE_METHODS = ["bc", "bc_tuned", "scil_paper", "scil"]
SUITE_METHODS = {
    "atari": _DISCRETE_METHODS,
    "procgen": _DISCRETE_METHODS,
    # imitation's BC does not support ViZDoom's Dict actions.
    "vizdoom": ["bc_tuned", "scil", "energy", "energy_scil", "bins_5", "bins_9", "bins_11"],
    "pusht": ["bc", "bc_tuned", "scil", "energy", "energy_scil", "flow"],
    "mujoco": ["bc", "bc_tuned", "scil"],
    "gail": [name for name in METHODS if issubclass(METHODS[name].trainer_class, GAIL | AIRL)],
    "dagger": ["dagger", "scil_dagger"],
    "dmc": ["bc", "bc_tuned", "scil"],
    "magical": ["bc", "bc_tuned", "scil"],
    SELF_SUPERVISED_SUITE: list(_SELF_SUPERVISED_METHODS),
}


def get_suite(task: Task, method: str) -> str:
    """Return a run's suite. The self-supervised suite reuses tasks of other suites."""
    return SELF_SUPERVISED_SUITE if method in _SELF_SUPERVISED_METHODS else task.suite


def get_methods_by_task(suite: str) -> dict[str, list[str]]:
    """Return the default methods for each task of `suite`."""
    if suite == SELF_SUPERVISED_SUITE:
        joint_methods = [name for name in _SELF_SUPERVISED_METHODS if not name.endswith("_pre")]
        return {"ms_pacman": list(_SELF_SUPERVISED_METHODS), "fruitbot": joint_methods}
    return {name: SUITE_METHODS[suite] for name, task in TASKS.items() if task.suite == suite}


def check_method(method: str, suite: str) -> None:
    """Raise ValueError unless `method` belongs to `suite`, or both use behavioral cloning."""
    supported = SUITE_METHODS[suite]
    both_use_bc = all(
        issubclass(METHODS[name].trainer_class, BC) for name in (method, supported[0])
    )
    if not both_use_bc and method not in supported:
        raise ValueError(f"arm={method!r} cannot run in the {suite} suite. Use one of {supported}.")

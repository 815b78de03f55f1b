"""The public names of `scil_imitation`. Importing this module also fills the class registry."""

from typing import TYPE_CHECKING

from scil_imitation import objectives, plots
from scil_imitation.algorithms.adversarial.reward_nets import SCILRewardNet, SCILShapedRewardNet
from scil_imitation.algorithms.adversarial.trainers import SCILAIRL, SCILGAIL
from scil_imitation.algorithms.bc import SCILBC
from scil_imitation.algorithms.ppo import to_ppo
from scil_imitation.data.demonstrations import Demonstrations
from scil_imitation.data.readers import load_demonstrations
from scil_imitation.data.recording import RecordDemonstrations
from scil_imitation.data.rollouts import generate_trajectories
from scil_imitation.evaluation.control_metrics import evaluate_offline
from scil_imitation.evaluation.embeddings import embedding_quality
from scil_imitation.evaluation.returns import evaluate
from scil_imitation.evaluation.temperature import tune_action_temperature
from scil_imitation.inference.agent import Agent, load_agent
from scil_imitation.inference.onnx_export import export_onnx
from scil_imitation.objectives.losses import SupConLoss, attach_loss
from scil_imitation.policies.actor_critic import EnergyPolicy, SCILPolicy
from scil_imitation.policies.checkpoints import load_policy, save_policy
from scil_imitation.policies.flow import FlowPolicy
from scil_imitation.space_utils.discretizer import ActionDiscretizer

if TYPE_CHECKING:
    from scil_imitation.algorithms.dagger.trainer import SCILDAgger

__all__ = [
    "SCILAIRL",
    "SCILBC",
    "SCILGAIL",
    "ActionDiscretizer",
    "Agent",
    "Demonstrations",
    "EnergyPolicy",
    "FlowPolicy",
    "RecordDemonstrations",
    "SCILDAgger",
    "SCILPolicy",
    "SCILRewardNet",
    "SCILShapedRewardNet",
    "SupConLoss",
    "attach_loss",
    "embedding_quality",
    "evaluate",
    "evaluate_offline",
    "export_onnx",
    "generate_trajectories",
    "load_agent",
    "load_demonstrations",
    "load_policy",
    "objectives",
    "plots",
    "save_policy",
    "to_ppo",
    "tune_action_temperature",
]


def __getattr__(name: str) -> type:
    if name != "SCILDAgger":
        raise AttributeError(f"module {__package__!r} has no attribute {name!r}")
    # imitation's DAgger would add a quarter to the time of every import.
    from scil_imitation.algorithms.dagger.trainer import SCILDAgger

    return SCILDAgger

"""Auxiliary losses on the embedding, which are added to the prediction loss."""

from scil_imitation.objectives.base import Objective, Sample, Setting
from scil_imitation.objectives.contrastive import SimCLR, TemporalCPC
from scil_imitation.objectives.dynamics import Dynamics, InverseDynamics
from scil_imitation.objectives.supcon import SupCon
from scil_imitation.objectives.vae import VAE

__all__ = [
    "VAE",
    "Dynamics",
    "InverseDynamics",
    "Objective",
    "Sample",
    "Setting",
    "SimCLR",
    "SupCon",
    "TemporalCPC",
]

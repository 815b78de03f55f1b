"""Policies, their forward pass for training, and their checkpoints.

SB3's `PPO.save` archives refer to the classes below by this package's import path.
"""

from scil_imitation.policies.actor_critic import EnergyPolicy, SCILPolicy
from scil_imitation.policies.flow import FlowPolicy

__all__ = ["EnergyPolicy", "FlowPolicy", "SCILPolicy"]

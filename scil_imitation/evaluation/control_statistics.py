"""How often, and over what range, the demonstrations use each control."""

import numpy as np
import pandas as pd

from scil_imitation.data.demonstrations import Demonstrations
from scil_imitation.space_utils.action_layout import ActionLayout


def flatten_controls(demonstrations: Demonstrations) -> np.ndarray:
    """Return the (N, controls) float64 values, in the order of `demonstrations.controls`."""
    space = demonstrations.action_space
    actions = demonstrations.match_action_space(space).actions
    return ActionLayout(space).flatten(actions).astype(float)


def find_changes(values: np.ndarray, episode_ends: np.ndarray) -> np.ndarray:
    """Return whether each of the (N, ...) `values` differs from its episode's previous one."""
    is_changed = values != np.roll(values, 1, axis=0)
    is_changed[[0, *episode_ends[:-1]]] = False
    return is_changed


def summarize_controls(demonstrations: Demonstrations) -> pd.DataFrame:
    """Return a row for each control: its kind, range, mean and rates.

    `nonzero_fraction` is the fraction of the steps at which it is pressed or moved. The last
    column is `changes_per_second`, or `changes_per_step` if the step rate is unknown.
    """
    values = flatten_controls(demonstrations)
    changes_per_step = find_changes(values, demonstrations.episode_ends).mean(axis=0)
    columns = {
        "kind": [control.kind for control in demonstrations.controls],
        "min": values.min(axis=0),
        "max": values.max(axis=0),
        "mean": values.mean(axis=0),
        "nonzero_fraction": (values != 0).mean(axis=0),
    }
    if (preprocessing := demonstrations.preprocessing) and preprocessing.step_rate:
        columns["changes_per_second"] = changes_per_step * preprocessing.step_rate
    else:
        columns["changes_per_step"] = changes_per_step
    return pd.DataFrame(columns, index=demonstrations.control_names)

"""Offline metrics for each control, beside baselines that ignore the observations."""

import numpy as np
import pandas as pd
from stable_baselines3.common.policies import ActorCriticPolicy

from scil_imitation.data.batches import BatchFormat
from scil_imitation.data.demonstrations import Demonstrations
from scil_imitation.data.frame_store import VALUES_CHUNK_SIZE
from scil_imitation.data.preprocessing import MAX_STEP_RATE_RATIO, Preprocessing
from scil_imitation.data.sampler import validate_demonstrations
from scil_imitation.evaluation.control_statistics import find_changes
from scil_imitation.policies.checkpoints import get_preprocessing
from scil_imitation.space_utils.action_arrays import as_actions
from scil_imitation.space_utils.action_layout import ActionLayout
from scil_imitation.space_utils.controls import Control
from scil_imitation.space_utils.spaces import merge_by_key, reshape_to_space, split_by_key
from scil_imitation.type_aliases import ArrayObs, DemonstrationSource
from scil_imitation.utils import torch_state

_MAX_BATCH_SIZE = 256
# A stateful policy's batch runs until its longest sequence ends, so a wide batch wastes time.
_MAX_STATEFUL_BATCH_SIZE = 16


def evaluate_offline(
    policy: ActorCriticPolicy, demonstrations: DemonstrationSource, *, deterministic: bool = True
) -> pd.DataFrame:
    """Compare the policy's action at every step with the demonstrated one, for each control.

    Args:
        policy: Any SB3 actor-critic policy. It is left in evaluation mode. One with a state, such
            as `FlowPolicy`, runs through each episode in order.
        demonstrations: Any source that `Demonstrations` accepts, preferably held-out data.
        deterministic: Whether to score the policy's mode instead of seeded samples.

    Returns:
        A table indexed by (control, steps, metric). `steps` is "all", or "changes" for the steps at
        which that control differs from the episode's previous step. A button has the metrics
        "precision" and "recall" of its pressed state; a categorical control has their unweighted
        means over its values, and "accuracy"; any other has "mean_absolute_error", in the log's
        units. A metric with a zero denominator is NaN. The columns are:

        policy: The metric of the policy.
        repeat_last: That of the previous step's demonstrated value.
        most_frequent: That of the control's most frequent value, or a continuous one's median.
        step_count: The number of steps that were scored.

    Raises:
        ValueError: If the demonstrations do not match the policy's spaces or its preprocessing.
    """
    if not isinstance(policy, ActorCriticPolicy):
        raise ValueError(
            f"policy={policy!r} is not an ActorCriticPolicy: pass one, such as agent.policy."
        )
    layout = ActionLayout(policy.action_space)
    batch_format = BatchFormat(policy.observation_space, layout)
    dataset = validate_demonstrations(Demonstrations(demonstrations), batch_format)
    controls = _select_controls(policy, dataset)
    targets = layout.flatten(dataset.actions).astype(float)
    is_start = np.isin(np.arange(len(dataset)), [0, *dataset.episode_ends])
    with torch_state.use_seeded_rng(np.random.default_rng(0), policy.device):
        predictions = _predict_steps(policy, dataset, batch_format, is_start, deterministic)
    rows = []
    for control, target, prediction in zip(controls, targets.T, predictions.T, strict=True):
        constant = _compute_best_constant(control, target)
        previous = np.where(is_start, constant, np.roll(target, 1))
        predictors = {
            "policy": prediction.round() if control.is_integer else prediction,
            "repeat_last": previous,
            "most_frequent": np.full_like(target, constant),
        }
        masks = {
            "all": np.ones_like(is_start),
            "changes": find_changes(target, dataset.episode_ends),
        }
        for subset, mask in masks.items():
            metrics = {
                name: _compute_metrics(control, values[mask], target[mask])
                for name, values in predictors.items()
            }
            rows += [
                {"control": control.name, "steps": subset, "metric": metric}
                | {name: metrics[name][metric] for name in predictors}
                | {"step_count": int(mask.sum())}
                for metric in metrics["policy"]
            ]
    return pd.DataFrame(rows).set_index(["control", "steps", "metric"])


def _select_controls(policy: ActorCriticPolicy, dataset: Demonstrations) -> tuple[Control, ...]:
    """Return the controls, or raise ValueError if the two preprocessing records conflict."""
    expected = get_preprocessing(policy) or Preprocessing()
    actual = dataset.preprocessing or Preprocessing()
    expected_names = [control.name.lower() for control in expected.controls]
    actual_names = [control.name.lower() for control in actual.controls]
    if expected_names and actual_names and expected_names != actual_names:
        raise ValueError(
            f"demonstrations have the controls {actual_names}, but the policy has "
            f"{expected_names}: load them with columns={expected_names}."
        )
    rates = [rate for rate in (expected.step_rate, actual.step_rate) if rate]
    if rates and max(rates) > MAX_STEP_RATE_RATIO * min(rates):
        raise ValueError(
            f"demonstrations have {actual.step_rate:g} steps per second, but the policy was "
            f"trained on {expected.step_rate:g}: load them with fps={expected.step_rate:g}."
        )
    has_same_source = (
        expected.source_size is not None and expected.source_size == actual.source_size
    )
    if has_same_source and expected.crop != actual.crop:
        raise ValueError(
            f"demonstrations have crop={actual.crop}, but the policy was trained with "
            f"crop={expected.crop}: load them with that."
        )
    return expected.controls or actual.get_controls(policy.action_space)


def _predict_steps(
    policy: ActorCriticPolicy,
    dataset: Demonstrations,
    batch_format: BatchFormat,
    is_start: np.ndarray,
    deterministic: bool,
) -> np.ndarray:
    """Return the (N, columns) actions of `policy`, which runs on contiguous ranges in parallel."""

    def get_observations(steps: np.ndarray) -> ArrayObs:
        parts = split_by_key(dataset.observations(steps))
        subspaces = split_by_key(policy.observation_space)
        return merge_by_key(
            {key: reshape_to_space(parts[key], space, key) for key, space in subspaces.items()}
        )

    step_count = len(dataset)
    _, state = policy.predict(get_observations(np.array([0])))
    max_batch_size = _MAX_BATCH_SIZE if state is None else _MAX_STATEFUL_BATCH_SIZE
    batch_size = np.clip(VALUES_CHUNK_SIZE // batch_format.values_per_step, 1, max_batch_size)
    starts = np.arange(batch_size) * step_count // batch_size
    if state is not None:
        episode_starts = np.flatnonzero(is_start)
        starts = episode_starts[episode_starts.searchsorted(starts, side="right") - 1]
    starts = np.unique(starts)
    stops = np.append(starts[1:], step_count)
    predictions = np.empty((step_count, batch_format.layout.size))
    state = None
    for offset in range((stops - starts).max()):
        is_active = starts + offset < stops
        steps = np.minimum(starts + offset, stops - 1)
        actions, state = policy.predict(
            get_observations(steps), state, is_start[steps], deterministic
        )
        rows = batch_format.layout.flatten(as_actions(actions))
        predictions[steps[is_active]] = rows[is_active]
    return predictions


def _compute_best_constant(control: Control, target: np.ndarray) -> float:
    """Return the mode of a discrete control, or else the median, which minimises the error."""
    if control.kind not in ("binary", "categorical"):
        return float(np.median(target))
    values, counts = np.unique(target, return_counts=True)
    return float(values[counts.argmax()])


def _compute_metrics(
    control: Control, prediction: np.ndarray, target: np.ndarray
) -> dict[str, float]:
    """Return the metrics of one control, for (N,) predicted and demonstrated values."""
    is_correct = prediction == target
    if control.kind == "binary":
        return {
            "precision": _compute_mean(is_correct[prediction == control.high]),
            "recall": _compute_mean(is_correct[target == control.high]),
        }
    if control.kind != "categorical":
        return {"mean_absolute_error": _compute_mean(np.abs(prediction - target))}
    return {
        "precision": _compute_mean(pd.Series(is_correct).groupby(prediction).mean().to_numpy()),
        "recall": _compute_mean(pd.Series(is_correct).groupby(target).mean().to_numpy()),
        "accuracy": _compute_mean(is_correct),
    }


def _compute_mean(values: np.ndarray) -> float:
    return float(values.mean()) if len(values) else np.nan

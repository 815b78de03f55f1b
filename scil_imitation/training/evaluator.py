"""Evaluation during training: validation metrics, rollouts, and the score for `keep_best`."""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np
from imitation.data import rollout
from stable_baselines3.common.policies import ActorCriticPolicy

from scil_imitation.data.rollouts import generate_trajectories
from scil_imitation.data.sampler import DemonstrationSampler
from scil_imitation.evaluation.offline import compute_validation_metrics, get_metric_names
from scil_imitation.training.config import CRITERION_SIGNS, TrainConfig

_MAX_VALIDATION_STEPS = 4096


class EvaluationResult(NamedTuple):
    """Validation metrics, imitation's rollout statistics, and a score where higher is better."""

    metrics: Mapping[str, float] = {}
    rollout_stats: Mapping[str, float] = {}
    score: float | None = None


class Evaluator:
    """Evaluates `policy` as `config` requests.

    Raises:
        ValueError: If `config.keep_best` names a metric that will not be computed.
    """

    def __init__(
        self,
        policy: ActorCriticPolicy,
        config: TrainConfig,
        validation: DemonstrationSampler | None,
        rng: np.random.Generator,
    ) -> None:
        self._policy = policy
        self._config = config
        self._validation = validation
        self._rng = rng
        criterion = config.keep_best
        if isinstance(criterion, str) and criterion.startswith("validation"):
            if validation is None:
                raise ValueError(f"keep_best={criterion!r} needs SCILBC(validation=...).")
            if criterion not in (names := get_metric_names(policy.action_space)):
                raise ValueError(f"keep_best={criterion!r} does not suit the actions: use {names}.")

    @property
    def needs_final_evaluation(self) -> bool:
        return bool(self._config.keep_best or self._validation)

    @property
    def is_enabled(self) -> bool:
        return self.needs_final_evaluation or self._config.has_rollouts

    def evaluate(self) -> EvaluationResult:
        """Evaluate the policy's current weights. This may leave it in evaluation mode."""
        rollout_stats = self._compute_rollout_stats()
        metrics = {}
        if self._validation:
            metrics = compute_validation_metrics(
                self._policy, self._validation.sample(_MAX_VALIDATION_STEPS)
            )
        criterion = self._config.keep_best
        score = None
        if callable(criterion):
            score = metrics["score"] = float(criterion(self._policy))
        elif criterion is not None:
            value = rollout_stats["return_mean"] if criterion == "return" else metrics[criterion]
            score = CRITERION_SIGNS[criterion] * float(value)
        return EvaluationResult(metrics, rollout_stats, score)

    def _compute_rollout_stats(self) -> Mapping[str, float]:
        venv = self._config.log_rollouts_venv
        if venv is None or not self._config.has_rollouts:
            return {}
        sample_until = rollout.make_min_episodes(self._config.log_rollouts_n_episodes)
        trajectories = generate_trajectories(self._policy, venv, sample_until, self._rng)
        return rollout.rollout_stats(trajectories)

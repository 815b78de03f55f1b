"""The files and statistics that the scripts produce."""

import logging
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

from imitation.data import rollout, types

Statistics = dict[str, Mapping[str, float]]


def save_without_pickle(save: Callable[[Path], None], path: Path, logger: logging.Logger) -> None:
    """Call `save(path)`, or log a warning if the settings need imitation's pickle beside it."""
    try:
        save(path)
    except ValueError as error:
        logger.warning("%s was not written, so only imitation's pickle is saved. %s", path, error)
    else:
        logger.info("Saved %s", path)


def collect_statistics(
    policy_statistics: Mapping[str, float], trajectories: Sequence[types.Trajectory]
) -> Statistics:
    """Return imitation's result: "imit_stats", and "expert_stats" if the episodes have rewards."""
    statistics = {"imit_stats": policy_statistics}
    rewarded = [item for item in trajectories if isinstance(item, types.TrajectoryWithRew)]
    if rewarded and len(rewarded) == len(trajectories):
        statistics["expert_stats"] = rollout.rollout_stats(rewarded)
    return statistics

"""Assigning episodes, or blocks of one long episode, to the training set or the validation set."""

import itertools
from typing import NamedTuple

import numpy as np

from scil_imitation.data.hashing import hash_array
from scil_imitation.data.preprocessing import Preprocessing

_MIN_FRAGMENT_COUNT = 8
_MIN_FRAGMENT_FRACTION = 0.25
# An episode is divided into blocks if it is the only one, and has this many steps...
_MIN_ONLY_EPISODE_LENGTH = 50
# ...or if it has this many, which are this fraction of all steps.
_MIN_DOMINANT_LENGTH = 1000
_MIN_DOMINANT_FRACTION = 0.8
# There are 10 blocks, or 20 from this length on. Changing this would break stored assignments.
_MIN_LONG_EPISODE_LENGTH = 2000
_GAP_SECONDS = 2
_DEFAULT_STEP_RATE = 10


class Span(NamedTuple):
    """The steps from `start` to `stop`, exclusive, counted within the episode `episode_index`."""

    episode_index: int
    start: int
    stop: int


def split_spans(
    hashes: np.ndarray,
    lengths: np.ndarray,
    fraction: float,
    rng: np.random.Generator,
    assignments: dict[int, bool],
    preprocessing: Preprocessing,
) -> tuple[list[Span], list[Span]]:
    """Return the training spans and the held-out spans, and add the decisions to `assignments`.

    Episodes stay whole, except one that holds nearly all steps. That is divided into equal blocks,
    and the training steps next to a held-out block are dropped, as they are correlated with it.
    `preprocessing` sets the length of that gap. The other arguments are `assign_episodes`'s.
    """
    blocks_by_episode = [
        _divide_episode(key, length) if is_divided else {key: (0, length)}
        for key, length, is_divided in zip(
            hashes.tolist(),
            lengths.tolist(),
            _find_divided_episodes(hashes, lengths, assignments),
            strict=True,
        )
    ]
    keys = np.array([key for blocks in blocks_by_episode for key in blocks], np.uint64)
    sizes = [stop - start for blocks in blocks_by_episode for start, stop in blocks.values()]
    is_held_out = assign_episodes(keys, np.array(sizes), fraction, rng, assignments)
    correlated_count = round(_GAP_SECONDS * (preprocessing.step_rate or _DEFAULT_STEP_RATE))
    training_spans = []
    held_out_spans = []
    for index, blocks in enumerate(blocks_by_episode):
        length = int(lengths[index])
        gap = max(min(correlated_count, length // len(blocks)), preprocessing.frame_stack)
        for is_run_held_out, run in itertools.groupby(blocks, is_held_out.__getitem__):
            bounds = [blocks[key] for key in run]
            start = bounds[0][0]
            stop = bounds[-1][1]
            if is_run_held_out:
                held_out_spans.append(Span(index, start, stop))
                continue
            span = Span(index, start + gap * (start > 0), stop - gap * (stop < length))
            if span.start < span.stop:
                training_spans.append(span)
    if not training_spans:
        raise ValueError(
            f"The validation fraction {fraction} and the gaps around it leave no steps for "
            "training: reduce it, or record more."
        )
    assignments.update(is_held_out)
    return training_spans, held_out_spans


def _compute_block_key(episode_hash: int, block_index: int) -> int:
    return int(hash_array(np.array([episode_hash, block_index], np.uint64)))


def _divide_episode(episode_hash: int, length: int) -> dict[int, tuple[int, int]]:
    """Return the (start, stop) of each block, by a key that identifies the block."""
    count = 20 if length >= _MIN_LONG_EPISODE_LENGTH else 10
    bounds = itertools.pairwise(length * index // count for index in range(count + 1))
    return {_compute_block_key(episode_hash, index): span for index, span in enumerate(bounds)}


def _find_divided_episodes(
    hashes: np.ndarray, lengths: np.ndarray, assignments: dict[int, bool]
) -> list[bool]:
    """Return whether each episode is divided into blocks. An earlier decision is kept."""
    _, groups = np.unique(hashes, return_inverse=True)
    fractions = np.bincount(groups, weights=lengths)[groups] / lengths.sum()
    min_length = _MIN_DOMINANT_LENGTH if groups.any() else _MIN_ONLY_EPISODE_LENGTH
    is_dominant = (fractions >= _MIN_DOMINANT_FRACTION) & (lengths >= min_length)
    return [
        key not in assignments and (is_long or _compute_block_key(key, 0) in assignments)
        for key, is_long in zip(hashes.tolist(), is_dominant.tolist(), strict=True)
    ]


def has_fragments(lengths: np.ndarray, terminals: np.ndarray) -> bool:
    """Return whether many episodes are one non-terminal step, as shuffled transitions are."""
    count = int(((lengths == 1) & ~terminals).sum())
    return count >= max(_MIN_FRAGMENT_COUNT, _MIN_FRAGMENT_FRACTION * len(lengths))


def assign_episodes(
    hashes: np.ndarray,
    lengths: np.ndarray,
    fraction: float,
    rng: np.random.Generator,
    assignments: dict[int, bool],
) -> dict[int, bool]:
    """Return, for each distinct episode hash, whether that episode is held out.

    Args:
        hashes: (episodes,) content hashes. Episodes with equal hashes get the same assignment.
        lengths: (episodes,) step counts.
        fraction: The fraction of the steps to hold out.
        rng: Generates one random number for each episode.
        assignments: Earlier results, which are kept. The dict is not modified.
    """
    if not 0 < fraction < 1:
        raise ValueError(f"The validation fraction is {fraction!r}: pass a value between 0 and 1.")
    distinct, first_indices, groups = np.unique(hashes, return_index=True, return_inverse=True)
    if len(distinct) < 2:
        repeats = f" repeated {len(hashes)} times" if len(hashes) > 1 else ""
        raise ValueError(
            f"The demonstrations are one episode of {lengths[0]} steps{repeats}, whose frames are "
            "too correlated to validate on: record another episode, or a longer one."
        )
    keys = distinct.tolist()
    step_counts = np.bincount(groups, weights=lengths)
    is_assigned = np.array([key in assignments for key in keys])
    is_held_out = np.array([assignments.get(key, False) for key in keys])
    order = rng.random(len(hashes))[first_indices].argsort()
    unassigned = order[~is_assigned[order]]
    # Each set needs an episode: these bound how many of the unassigned ones are held out.
    min_count = 0 if is_held_out.any() else 1
    max_count = len(unassigned) - (0 if (is_assigned & ~is_held_out).any() else 1)
    if min_count > max_count:
        used_for = "training" if min_count else "validation"
        needed_for = "validation" if min_count else "training"
        raise ValueError(
            f"validation={fraction} leaves no episode for {needed_for}: all {len(hashes)} episodes "
            f"were used for {used_for} before, and keep that role. Add a new episode."
        )
    held_out_steps = step_counts[is_held_out].sum() + np.r_[0, step_counts[unassigned].cumsum()]
    errors = np.abs(held_out_steps - fraction * lengths.sum())
    count = min_count + errors[min_count : max_count + 1].argmin()
    is_held_out[unassigned[:count]] = True
    return dict(zip(keys, is_held_out.tolist(), strict=True))

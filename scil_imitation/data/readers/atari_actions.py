"""Mapping of ALE's 18 actions onto a game's minimal action set."""

import re
from collections.abc import Sequence

import numpy as np

from scil_imitation.atari import ACTION_MEANINGS

# Marks an action whose effect differs between the games that share a minimal action set.
AMBIGUOUS = -1

# Most games ignore the keys that they do not use. For the other games, each entry maps a pattern
# of actions to the action that produces the same screens in ALE 0.10.2, or does so most often.
_UP_OVERRIDES_SIDES = {"UP(?:LEFT|RIGHT)(FIRE)?": r"UP\1"}
_SIDES_OVERRIDE_DOWN = {"DOWN(LEFT|RIGHT)(FIRE)?": r"\1\2"}
_SIDES_OVERRIDE_DOWN_WITHOUT_FIRE = {"DOWN(LEFT|RIGHT)(?:FIRE)?": r"\1"}
_FIRE_OVERRIDES_DIRECTIONS = {".+FIRE": "FIRE"}
_DIAGONALS_ARE_NOOP = {"(UP|DOWN)(LEFT|RIGHT)(FIRE)?": "NOOP"}
_FIRE_IS_ILLEGAL = {".*FIRE": "NOOP"}
_SUBSTITUTIONS: dict[str, dict[str, str]] = {
    "amidar": _UP_OVERRIDES_SIDES,
    "asteroids": _SIDES_OVERRIDE_DOWN,
    "basicmath": _FIRE_OVERRIDES_DIRECTIONS | {"DOWN(LEFT|RIGHT)": r"\1"},
    "beamrider": {"UPFIRE": "FIRE"},
    "blackjack": _FIRE_OVERRIDES_DIRECTIONS,
    "casino": _FIRE_OVERRIDES_DIRECTIONS,
    "enduro": {"DOWNFIRE": "FIRE"},
    "frogger": _DIAGONALS_ARE_NOOP,
    "kingkong": {"UP(LEFT|RIGHT)(FIRE)?": "UP", "(UP|DOWN)FIRE": "FIRE"},
    "lostluggage": _FIRE_IS_ILLEGAL,
    "mrdo": _UP_OVERRIDES_SIDES,
    "othello": _FIRE_OVERRIDES_DIRECTIONS,
    "pacman": _SIDES_OVERRIDE_DOWN_WITHOUT_FIRE,
    "phoenix": _SIDES_OVERRIDE_DOWN,
    "qbert": _DIAGONALS_ARE_NOOP,
    "skiing": _FIRE_IS_ILLEGAL,
    "surround": _SIDES_OVERRIDE_DOWN_WITHOUT_FIRE,
    "tictactoe3d": _FIRE_OVERRIDES_DIRECTIONS,
    "timepilot": _UP_OVERRIDES_SIDES,
    "tutankham": {"UP(LEFT|RIGHT)": "UP", "DOWNFIRE": "NOOP"},
    "videochess": {},
    "videopinball": {"(UP|DOWN)(LEFT|RIGHT)": "NOOP", ".+FIRE": "FIRE"},
    "wizardofwor": _UP_OVERRIDES_SIDES,
}
# The minimal action sets of those games, as ALE's ids. Lost Luggage is omitted: it shares its set
# with Ms. Pac-Man and Asterix, which are in Atari-HEAD and need no substitution.
_GAMES_BY_ACTION_SET: dict[tuple[int, ...], tuple[str, ...]] = {
    (0, 1, 2, 3, 4, 5): ("basicmath", "kingkong", "qbert"),
    (0, 1, 2, 3, 4, 5, 6, 7, 8, 9): ("othello", "tictactoe3d", "videochess"),
    (0, 1, 2, 3, 4, 5, 6, 7, 10, 11, 12, 13, 14, 15): ("asteroids",),
    (0, 1, 2, 3, 4, 5, 10, 11, 12): ("videopinball",),
    (0, 1, 2, 3, 4, 5, 10, 11, 12, 13): ("amidar", "mrdo", "timepilot", "wizardofwor"),
    (0, 1, 2, 3, 4, 6, 7, 11, 12): ("beamrider",),
    (0, 1, 2, 5): ("blackjack", "casino"),
    (0, 1, 3, 4, 5, 8, 9, 11, 12): ("enduro",),
    (0, 1, 3, 4, 5, 11, 12, 13): ("phoenix",),
    (0, 2, 3, 4, 5): ("frogger", "pacman", "surround"),
    (0, 2, 3, 4, 5, 10, 11, 12): ("tutankham",),
    (0, 3, 4): ("skiing",),
}
_KEYS_BY_ACTION = {
    name: set(re.findall("UP|DOWN|LEFT|RIGHT|FIRE", name)) for name in ACTION_MEANINGS
}


def build_action_table(meanings: Sequence[str], directory_name: str) -> np.ndarray:
    """Return, for each of ALE's 18 actions, the index in `meanings` of the equivalent action.

    Args:
        meanings: The environment's action names.
        directory_name: The name of the trials' directory. If it is a game's, such as "king_kong",
            it disambiguates between the games that share `meanings`.

    Returns:
        Indices of shape (18,), with AMBIGUOUS where the result depends on an unknown game.

    Raises:
        ValueError: If `meanings` lacks NOOP, or has a name that is not one of ALE's.
    """
    if "NOOP" not in meanings or not set(meanings) <= set(ACTION_MEANINGS):
        raise ValueError(
            f"action_meanings={meanings!r} is not valid: pass env.unwrapped.get_action_meanings(), "
            "of an environment with full_action_space=True if the minimal set has no NOOP."
        )
    action_set = tuple(sorted(map(ACTION_MEANINGS.index, meanings)))
    name = re.sub(r"[\W_]", "", directory_name.lower())
    games = [name] if name in _SUBSTITUTIONS else _GAMES_BY_ACTION_SET.get(action_set, [name])
    tables = np.array(
        [
            [_find_equivalent_action(action, meanings, game) for action in ACTION_MEANINGS]
            for game in games
        ]
    )
    return np.where((tables == tables[0]).all(axis=0), tables[0], AMBIGUOUS)


def _find_equivalent_action(action: str, meanings: Sequence[str], game: str) -> int:
    """Return the index in `meanings` of the largest subset of the substituted action's keys."""
    if action not in meanings:
        for pattern, template in _SUBSTITUTIONS.get(game, {}).items():
            match = re.fullmatch(pattern, action)
            if match:
                action = match.expand(template)
                break
    subset_indices = [
        index
        for index, name in enumerate(meanings)
        if _KEYS_BY_ACTION[name] <= _KEYS_BY_ACTION[action]
    ]
    return max(subset_indices, key=lambda index: _get_priority(meanings[index]))


def _get_priority(action: str) -> tuple[int, int]:
    return len(_KEYS_BY_ACTION[action]), ACTION_MEANINGS.index(action)

"""Argument validation with uniform error messages. `name` is the parameter's name."""

import math
import numbers
from collections.abc import Sequence


def require_count(name: str, value: object, minimum: int = 1) -> None:
    """Raise ValueError unless `value` is an integer of at least `minimum`."""
    if not isinstance(value, numbers.Integral) or int(value) < minimum:
        raise ValueError(f"{name}={value!r} is not valid: pass an integer of {minimum} or more.")


def require_positive(name: str, value: object, *, allow_zero: bool = False) -> None:
    """Raise ValueError unless `value` is a finite number above 0 (or 0, if `allow_zero`)."""
    number = float(value) if isinstance(value, numbers.Real) else math.nan
    if not (0 < number < math.inf or (allow_zero and number == 0)):
        expected_range = "of 0 or more" if allow_zero else "above 0"
        raise ValueError(f"{name}={value!r} is not valid: pass a finite number {expected_range}.")


def require_between(name: str, value: object, low: float, high: float) -> None:
    """Raise ValueError unless `value` is a number from `low` to `high`."""
    if not (isinstance(value, numbers.Real) and low <= float(value) <= high):
        raise ValueError(f"{name}={value!r} is not valid: pass a number from {low} to {high}.")


def require_choice(name: str, value: object, choices: Sequence[str]) -> None:
    """Raise ValueError unless `value` is one of `choices`."""
    if value not in choices:
        raise ValueError(f"{name}={value!r} is not valid: pass one of {choices}.")

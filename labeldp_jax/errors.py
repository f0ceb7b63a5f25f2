"""Exceptions and warnings.

It also holds the checks of scalar arguments and the escaping of messages, which are internal.
"""

import math
import numbers
import re

__all__ = [
    "BudgetExceededError",
    "DataError",
    "DataWarning",
    "LabelDPError",
    "PrivacyWarning",
    "SettingsError",
    "StorageError",
    "WaitingError",
]

# Control characters, line separators, and the marks that reverse the direction of text.
_CONTROLS = re.compile("[\x00-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069]")


class LabelDPError(ValueError):
    """The base class of every error that a user can put right. It is a `ValueError`."""


class SettingsError(LabelDPError):
    """Signals that an argument is out of range, or contradicts another."""


class DataError(LabelDPError):
    """Signals that the features or labels cannot be read or used."""


class StorageError(LabelDPError):
    """Signals that a stored file is missing, damaged or in use, or would be overwritten."""


class BudgetExceededError(LabelDPError):
    """Signals that a release would cost more epsilon or delta than the privacy budget has left."""


class WaitingError(LabelDPError):
    """Signals that a run has written a request, and goes on once that has been answered."""


class PrivacyWarning(UserWarning):
    """Warns that the privacy guarantee holds as stated, but protects less than it seems to."""


class DataWarning(UserWarning):
    """Warns that some of the input was left out, or may not have been read as it was meant."""


def printable(text: str) -> str:
    """Returns one line of text, with escapes in place of what a terminal would act on."""
    return _CONTROLS.sub(lambda match: ascii(match[0])[1:-1], text)


def _is_number(value: object) -> bool:
    return isinstance(value, numbers.Real) and not isinstance(value, bool)


def positive(name: str, value: float) -> float:
    """Returns `value` as a float if it is finite and above zero."""
    if not (_is_number(value) and 0 < value < math.inf):
        raise SettingsError(f"{name} must be a finite number above 0, got {value!r}.")
    return float(value)


def non_negative(name: str, value: float) -> float:
    """Returns `value` as a float if it is finite and not below zero."""
    if not (_is_number(value) and 0 <= value < math.inf):
        raise SettingsError(f"{name} must be finite and at least 0, got {value!r}.")
    return float(value)


def fraction(name: str, value: float) -> float:
    """Returns `value` as a float if it lies in [0, 1)."""
    if not (_is_number(value) and 0 <= value < 1):
        raise SettingsError(f"{name} must be at least 0 and below 1, got {value!r}.")
    return float(value)


def integer(name: str, value: int, low: int, high: float = math.inf) -> int:
    """Returns `value` as an int if it is a whole number in [low, high]."""
    whole = isinstance(value, numbers.Integral) and not isinstance(value, bool)
    if not (whole and low <= value <= high):
        span = f"of at least {low}" if high == math.inf else f"from {low} to {high}"
        raise SettingsError(f"{name} must be a whole number {span}, got {value!r}.")
    return int(value)

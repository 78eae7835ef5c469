"""Checks the arguments that selection, schedules and one-shot pruning share."""

import math
from numbers import Integral, Real
from typing import cast

import torch

from maskgrad.errors import MaskError


def checked_fraction(given: object, name: str) -> float:
    """Return `given` as a float from 0 to 1."""
    if isinstance(given, bool) or not (isinstance(given, Real) and 0 <= float(given) <= 1):
        raise MaskError(f"{name}: got {given!r}, expected a fraction from 0 to 1, such as 0.9.")
    return float(given)


def checked_int(given: object, name: str, least: int) -> int:
    """Return `given` as an int of at least `least`."""
    number = cast(float, given)
    # A whole float too, as from `end=0.75 * steps`.
    is_whole = isinstance(given, Integral) or (isinstance(given, float) and given.is_integer())
    if isinstance(given, bool) or not (is_whole and int(number) >= least):
        raise MaskError(f"{name}: got {given!r}, expected a whole number of at least {least}.")
    return int(number)


def checked_scale(given: object, name: str) -> float:
    """Return `given` as a finite float that is not negative."""
    if not (isinstance(given, Real) and 0 <= float(given) < math.inf):
        raise MaskError(f"{name}: got {given!r}, expected a finite number that is not negative.")
    return float(given)


def density_of(sparsity: object, name: str = "sparsity") -> float:
    """Check a fraction removed, and return the fraction kept."""
    # Rounded, so that sparsity=0.9 and density=0.1 keep the same count.
    return round(1 - checked_fraction(sparsity, name), 15)


def checked_pattern(pattern: object) -> tuple[int, int]:
    """Return `pattern` as whole numbers `(n, m)`."""
    if not (isinstance(pattern, tuple | list) and len(pattern) == 2):
        raise MaskError(f"pattern: got {pattern!r}, expected (n, m), such as (2, 4).")
    count = checked_int(pattern[0], "n of pattern=(n, m)", 0)
    return count, checked_int(pattern[1], "m of pattern=(n, m)", max(count, 1))


def checked_device(device: torch.device | str | int | None) -> torch.device | None:
    """Return `device` with its index, after trying to compute on it."""
    if device is None:
        return None
    try:
        probe = torch.zeros(1, device=device)
        probe.item()
    except (AssertionError, ImportError, RuntimeError, TypeError) as error:
        raise MaskError(
            f"device: got {device!r}, expected one that this machine can compute on ({error})."
        ) from error
    return probe.device

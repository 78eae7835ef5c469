"""Checks of the numbers that selection and schedules take."""

import math
from numbers import Integral, Real
from typing import cast

from maskgrad.errors import MaskError


def checked_fraction(given: object, name: str) -> float:
    """`given` as a float from 0 to 1."""
    if isinstance(given, bool) or not (isinstance(given, Real) and 0 <= float(given) <= 1):
        raise MaskError(f"{name}: got {given!r}, expected a fraction from 0 to 1, such as 0.9.")
    return float(given)


def checked_int(given: object, name: str, least: int) -> int:
    """`given` as an int of at least `least`."""
    number = cast(float, given)
    # A whole float too, as from `end=0.75 * steps`.
    is_whole = isinstance(given, Integral) or (isinstance(given, float) and given.is_integer())
    if isinstance(given, bool) or not (is_whole and int(number) >= least):
        raise MaskError(f"{name}: got {given!r}, expected a whole number of at least {least}.")
    return int(number)


def checked_scale(given: object, name: str) -> float:
    """`given` as a finite float that is not negative."""
    if not (isinstance(given, Real) and 0 <= float(given) < math.inf):
        raise MaskError(f"{name}: got {given!r}, expected a finite number that is not negative.")
    return float(given)


def density_of(sparsity: object) -> float:
    """The fraction kept, from a checked fraction removed."""
    # Rounded, so that sparsity=0.9 and density=0.1 keep the same count.
    return round(1 - checked_fraction(sparsity, "sparsity"), 15)

"""The kinds of level that a weight is rounded to, in units of its group's step."""

from typing import NamedTuple

import torch
from torch import Tensor

EXPONENT_BITS = 0x7F800000


class Spacing(NamedTuple):
    """Levels lie `finest` apart, or `relative` times the power of two below them if that is more.

    That describes small floats and, with `relative` = 0, integers.
    """

    span: float
    finest: float
    relative: float


def nearest(u: Tensor, low: Tensor, spacing: Spacing) -> Tensor:
    """The level nearest to each of float32 `u`, ties to even."""
    u = u.clamp(low, low + spacing.span)
    if not spacing.relative:
        return u.round()
    octave = (u.view(torch.int32) & EXPONENT_BITS).view(torch.float32)
    gap = (octave * spacing.relative).clamp(min=spacing.finest)
    return (u / gap).round() * gap

"""GPTQ: round columns in turn, each making up for the error of those before it.

It minimizes tr((V − Q) H (V − Q)ᵀ). Here V is the weight; `drift` aims elsewhere.
"""

from dataclasses import dataclass
from typing import ClassVar

import torch
from torch import Tensor

from quantplan.methods.base import Method, Solution, require_finite
from quantplan.methods.grids import Grid, Scales, as_columns, make_grid
from quantplan.methods.hessian import Hessian, factor
from quantplan.methods.kernels import reference
from quantplan.methods.statistics import Statistics
from quantplan.targets import Scheme

BLOCK = 64


@dataclass(frozen=True)
class Gptq(Method):
    name: ClassVar[str] = "gptq"

    damping: float = 0.01

    def __post_init__(self) -> None:
        self.require_between("damping", 0, 1)

    def aim(self, w: Tensor, statistics: Statistics, hessian: Hessian) -> Tensor:
        """V, the matrix to approximate, as columns [E, K, N]."""
        return w

    def solve(
        self,
        weight: Tensor,
        statistics: Statistics | None,
        scheme: Scheme,
        amax: Tensor | None = None,
    ) -> Solution:
        assert statistics is not None
        require_finite(weight, "weights")
        hessian = factor(statistics, self.damping)
        w = as_columns(weight)
        v = self.aim(w, statistics, hessian)
        grid = make_grid(scheme, v, amax)
        scales = search_scales(v, hessian.unsort(hessian.d), grid)
        levels, errors = round_columns(v, hessian, scales, grid)
        error, energy = (((hessian.moment @ m) * m).sum(1).clamp(min=0) for m in (errors, w))
        codes = grid.encode(levels, scales)
        return Solution(codes, hessian.damping, error, energy, hessian.fallback)


def search_scales(v: Tensor, d: Tensor, grid: Grid) -> Scales:
    """For each group of v [E, K, N], the candidate whose rounding errors cost least at d [E, K]."""
    steps, lows = grid.candidates()
    best = reference.search(v, d, steps, lows, grid.spacing).min(0, keepdim=True).indices
    return Scales(steps.gather(0, best)[0], lows.gather(0, best)[0])


def round_columns(v: Tensor, hessian: Hessian, scales: Scales, grid: Grid) -> tuple[Tensor, Tensor]:
    """The levels for v [E, K, N], and the errors V − Q. Each column keeps its own group."""
    v, b = hessian.sort(v), hessian.b
    group = hessian.order // grid.scheme.group_width(v.shape[1])
    levels, errors = torch.empty_like(v), torch.empty_like(v)
    for start in range(0, v.shape[1], BLOCK):
        block = slice(start, start + BLOCK)
        t = torch.baddbmm(v[:, block], b[:, :start, block].mT, errors[:, :start])
        levels[:, block], errors[:, block] = reference.sweep(
            t, v[:, block], b[:, block, block], *scales, group[:, block], grid.spacing
        )
    return hessian.unsort(levels), hessian.unsort(errors)

"""GPTQ: round columns in turn, each making up for the error of those before it.

It minimizes tr((V − Q) H (V − Q)ᵀ). Here V is the weight; `drift` aims elsewhere.
"""

from dataclasses import dataclass
from typing import ClassVar

import torch
from torch import Tensor

from quantplan.grids.grid import Grid, Rounded, Scales, as_columns, make_grid
from quantplan.methods.base import Method, Solution, require_finite
from quantplan.solvers.hessian import Hessian, factor
from quantplan.solvers.kernels.choose import kernels_for
from quantplan.solvers.products import output_energy
from quantplan.solvers.statistics import Statistics
from quantplan.targets import Scheme

BLOCK = {"cpu": 64, "cuda": 128}  # columns to one call of the sweep kernel


@dataclass(frozen=True)
class Gptq(Method):
    name: ClassVar[str] = "gptq"

    damping: float = 0.05  # as a share of a typical input's second moment

    def __post_init__(self) -> None:
        super().__post_init__()
        self.require_between("damping", 0, 1)

    def aim(self, w: Tensor, statistics: Statistics, hessian: Hessian) -> Tensor:
        """V, the matrix to approximate, as columns [E, K, N]."""
        return w

    def together(self, scheme: Scheme) -> int:
        """How many neighbouring columns `round` needs to find together in the solving order."""
        return 1

    def round(self, v: Tensor, hessian: Hessian, statistics: Statistics, grid: Grid) -> Rounded:
        """Put V [E, K, N] on its grid."""
        return round_columns(v, hessian, grid)

    def solve(
        self,
        weight: Tensor,
        statistics: Statistics | None,
        scheme: Scheme,
        amax: Tensor | None = None,
    ) -> Solution:
        assert statistics is not None
        require_finite(weight, "weights")
        hessian = factor(statistics, self.damping, self.together(scheme))
        w = as_columns(weight)
        v = self.aim(w, statistics, hessian)
        grid = make_grid(scheme, v, amax)
        levels, errors, *scales = self.round(v, hessian, statistics, grid)
        error, energy = (output_energy(m, hessian.estimate.moment) for m in (errors, w))
        codes = grid.encode(levels, Scales(*scales))
        return Solution(codes, hessian.damping, error, energy, hessian.fallback)


def search_scales(v: Tensor, d: Tensor, grid: Grid) -> Scales:
    """For each group of v [E, K, N], the candidate whose rounding errors cost least at d [E, K]."""
    steps, lows = grid.candidates()
    losses = kernels_for(v.device).search(v, d, steps, lows, grid.spacing)
    best = losses.min(0, keepdim=True).indices
    return Scales(steps.gather(0, best)[0], lows.gather(0, best)[0])


def round_columns(v: Tensor, hessian: Hessian, grid: Grid) -> Rounded:
    """Search the scales of v [E, K, N], then sweep. Each column keeps its own group."""
    scales = search_scales(v, hessian.unsort(hessian.d), grid)
    v, b = hessian.sort(v), hessian.b
    sweep, size = kernels_for(v.device).sweep, BLOCK[v.device.type]
    group = hessian.order // grid.scheme.group_width(v.shape[1])
    errors = torch.empty_like(v)
    for start in range(0, v.shape[1], size):
        block = slice(start, start + size)
        t = torch.baddbmm(v[:, block], b[:, :start, block].mT, errors[:, :start])
        # The block's weights are not needed again, so its levels take their place.
        v[:, block], errors[:, block] = sweep(
            t, v[:, block], b[:, block, block], *scales, group[:, block], grid.spacing
        )
    return Rounded(hessian.unsort(v), hessian.unsort(errors.bfloat16()), *scales)

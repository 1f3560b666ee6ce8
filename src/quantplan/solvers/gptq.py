"""GPTQ's rounding: columns in turn, each making up for the error of those before it.

It minimizes tr((V − Q) H (V − Q)ᵀ), in act-order and with static groups.
"""

from functools import partial

import torch
from torch import Tensor

from quantplan.grids.base import Cost, Grid, Rounded, Scales
from quantplan.solvers.hessian import Hessian
from quantplan.solvers.kernels.choose import kernels_for

BLOCK = {"cpu": 64, "cuda": 128}  # columns to one call of the sweep kernel


def rounding_cost(v: Tensor, d: Tensor, grid: Grid) -> Cost:
    """Σ d (v − round(v))² over each group of v [E, K, N], where d [E, K] weighs the columns."""
    search = partial(kernels_for(v.device).search, v.contiguous(), d.contiguous())
    return lambda scales: search(scales.steps, scales.lows, grid.spacing)


def search_scales(v: Tensor, d: Tensor, grid: Grid) -> Scales:
    """For each group of v [E, K, N], the scales whose rounding errors cost least at d [E, K]."""
    return grid.search(rounding_cost(v, d, grid))


def round_columns(v: Tensor, hessian: Hessian, grid: Grid) -> Rounded:
    """Search the scales of v [E, K, N], then sweep. Each column keeps its own group."""
    steps, lows, outer = search_scales(v, hessian.unsort(hessian.d), grid)
    v, b = hessian.sort(v), hessian.b
    sweep, size = kernels_for(v.device).sweep, BLOCK[v.device.type]
    group = hessian.order // grid.scheme.group_width(v.shape[1])
    errors = torch.empty_like(v)
    for start in range(0, v.shape[1], size):
        block = slice(start, start + size)
        t = torch.baddbmm(v[:, block], b[:, :start, block].mT, errors[:, :start])
        # The block's weights are not needed again, so its levels take their place.
        v[:, block], errors[:, block] = sweep(
            t, v[:, block], b[:, block, block], steps, lows, group[:, block], grid.spacing
        )
    return Rounded(hessian.unsort(v), hessian.unsort(errors.bfloat16()), steps, lows, outer)

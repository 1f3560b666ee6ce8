"""Choose each group's scale by really rounding the group with every candidate.

A search beforehand sees the weights, but what gets rounded is the weights plus the errors fed
forward, so it cannot know which scale they will happen to fit.
"""

import torch
from torch import Tensor

from quantplan.grids.base import Grid, Rounded
from quantplan.solvers.gptq import rounding_cost
from quantplan.solvers.hessian import Hessian
from quantplan.solvers.kernels.choose import kernels_for

WIDEST_GROUP = 128  # what one call of the sweep kernel takes


def round_by_trial(v: Tensor, hessian: Hessian, grid: Grid) -> Rounded:
    """Round v [E, K, N], given an order that keeps each group's columns together."""
    width = grid.scheme.group_size
    outer = grid.around(v).outer(rounding_cost(v, hessian.unsort(hessian.d), grid))
    places = hessian.order[:, ::width] // width
    outer_in_turn = None if outer is None else outer.take_along_dim(places[None, :, :, None], 2)
    v, b, sweep = hessian.sort(v), hessian.b, kernels_for(v.device).sweep
    levels, errors = torch.empty_like(v), torch.empty_like(v)
    steps, lows = v.new_empty(2, len(v), v.shape[1] // width, v.shape[2])
    only = hessian.order.new_zeros(len(v), width)
    for index, start in enumerate(range(0, v.shape[1], width)):
        group = slice(start, start + width)
        own, lead = b[:, group, group].contiguous(), b[:, :start, group].mT @ errors[:, :start]
        # The values that would cancel all earlier errors are those that the scale must cover.
        wanted = v[:, group] + torch.linalg.solve_triangular(own.mT, lead, upper=False)
        above = None if outer_in_turn is None else outer_in_turn[:, :, index, None]
        candidates = grid.around(wanted).candidates(above)
        # Each candidate becomes a copy of the rows: [E, ., C · N].
        scales = [t.movedim(0, 2).flatten(2) for t in (candidates.steps, candidates.lows)]
        count = scales[0].shape[2] // v.shape[2]
        leads, copies = (t.repeat(1, 1, count) for t in (lead, v[:, group]))
        tried = sweep(copies + leads, copies, own, *scales, only, grid.spacing)
        losses = hessian.d[:, None, group] @ leads.baddbmm_(own.mT, tried[1]).square_()
        best = losses.unflatten(2, (count, -1)).min(2, keepdim=True).indices
        levels[:, group], errors[:, group], steps[:, index, None], lows[:, index, None] = (
            t.unflatten(2, (count, -1)).take_along_dim(best, 2)[:, :, 0] for t in (*tried, *scales)
        )
    back = places.argsort()[:, :, None]
    steps, lows = (t.take_along_dim(back, 1) for t in (steps, lows))
    return Rounded(hessian.unsort(levels), hessian.unsort(errors), steps, lows, outer)

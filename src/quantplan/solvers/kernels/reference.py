"""The inner loops in plain torch: the definition that the fused kernels are checked against."""

import torch
from torch import Tensor

from quantplan.grids.levels import Spacing, nearest


def search(v: Tensor, d: Tensor, steps: Tensor, lows: Tensor, spacing: Spacing) -> Tensor:
    """Σ d (v − round(v))² over each group, for each candidate.

    v [E, K, N]; d [E, K]; steps, lows and the result [C, E, G, N].
    """
    groups = steps.shape[2]
    v, d = v.unflatten(1, (groups, -1)), d.unflatten(1, (groups, -1, 1))
    losses = []
    for step, low in zip(steps[:, :, :, None], lows[:, :, :, None], strict=True):
        losses.append((d * (v - nearest(v / step, low, spacing) * step).square()).sum(2))
    return torch.stack(losses)


def sweep(
    t: Tensor, v: Tensor, b: Tensor, steps: Tensor, lows: Tensor, group: Tensor, spacing: Spacing
) -> tuple[Tensor, Tensor]:
    """Round a block of J columns in turn, each making up for the errors of those before it.

    Column j aims at t[j] + Σ_{k<j} b[k, j] error[k], where error = v − rounded.
    t, v [E, J, N]; b [E, J, J]; steps, lows [E, G, N]; group [E, J], each column's place in G.
    Returns the levels and the errors, both [E, J, N].
    """
    stack = torch.arange(len(t), device=t.device)[:, None]
    steps, lows = steps[stack, group], lows[stack, group]
    levels, errors = torch.empty_like(t), torch.empty_like(t)
    for j in range(t.shape[1]):
        aim = t[:, j] + (b[:, None, :j, j] @ errors[:, :j])[:, 0]
        levels[:, j] = nearest(aim / steps[:, j], lows[:, j], spacing)
        errors[:, j] = v[:, j] - levels[:, j] * steps[:, j]
    return levels, errors

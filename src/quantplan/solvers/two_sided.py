"""Round rows in turn too, each making up for the rows before it where the loss cannot tell.

It minimizes tr(G (V − Q) H (V − Q)ᵀ), with G the curvature of the model's loss in the outputs.
"""

from collections.abc import Callable

import torch
from torch import Tensor

from quantplan.grids.base import Rounded

TURNS = 64  # rows of one turn cannot make up for each other, but they are rounded at once
LEAST_ROWS = 8  # fewer to a turn would leave the kernels idle
DAMPING = 0.3  # of G's own diagonal. With less, the shifts grow and coarsen the scales.


def round_rows(v: Tensor, curvature: Tensor, round_: Callable[[Tensor], Rounded]) -> Rounded:
    """Round v [1, K, N] under `curvature` [P, n, n], with `round_` for each turn's rows."""
    panels, size, _ = curvature.shape
    order, m = _factor(curvature)
    rows = order + size * torch.arange(panels, device=v.device)[:, None]
    errors = v.new_empty(panels, size, v.shape[1])
    width, turns, taken = max(LEAST_ROWS, -(-size // TURNS)), [], []
    for start in range(0, size, width):
        turn = slice(start, start + width)
        coupling = torch.linalg.solve_triangular(
            m[:, turn, turn], m[:, :start, turn], upper=True, left=False
        )
        shift = (coupling.mT @ errors[:, :start]).flatten(0, 1).T
        taken.append(rows[:, turn].flatten())
        rounded = round_(v[:, :, taken[-1]] + shift)
        turns.append(rounded._replace(errors=rounded.errors - shift))
        errors[:, turn] = turns[-1].errors[0].T.unflatten(0, (panels, -1))
    back = torch.cat(taken).argsort()
    fields = (parts for parts in zip(*turns, strict=True) if parts[0] is not None)
    return Rounded(*(torch.cat(parts, -1)[..., back] for parts in fields))


def _factor(curvature: Tensor) -> tuple[Tensor, Tensor]:
    """Rows by falling diagonal [P, n], and in that order the upper M with M Mᵀ = damped G."""
    size = curvature.diagonal(dim1=1, dim2=2).sqrt()
    rising = size.argsort(stable=True)
    # At a unit diagonal the damping outweighs rounding, so the factorization cannot fail.
    size = size.maximum(1e-4 * size.amax(1, keepdim=True)).clamp(min=1e-15)
    g = curvature / size[:, None] / size[:, :, None]
    g.diagonal(dim1=1, dim2=2).fill_(1 + DAMPING)
    g = g.take_along_dim(rising[:, :, None], 1).take_along_dim(rising[:, None], 2)
    m = torch.linalg.cholesky(g) * size.gather(1, rising)[:, :, None]
    return rising.flip(1), m.flip(1, 2)

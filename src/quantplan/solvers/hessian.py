"""From measured second moments to the ordered, damped factors that the solver works with."""

from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from quantplan.solvers.base import require_finite
from quantplan.solvers.statistics import Statistics

RETRY_DAMPINGS = (0.01, 0.1, 1.0)
OUTLIER = 10  # times the median channel's second moment
LEAST_PIVOT = 1e-5  # of its diagonal entry; a smaller one is float32 rounding, not information


class Estimate(NamedTuple):
    moment: Tensor  # [E, K, K] as measured
    h: Tensor  # [E, K, K], shrunk toward the prior
    unit: Tensor  # [E, 1, 1], which takes a measured mean to the scale of h
    fallback: list[str | None]


@dataclass(frozen=True)
class Hessian:
    """H + λI = B diag(d) Bᵀ, with columns in solving order."""

    estimate: Estimate  # in the weight's own order
    order: Tensor  # [E, K]
    b: Tensor  # [E, K, K], unit upper triangular
    d: Tensor  # [E, K]
    damping: list[float]
    fallback: list[str | None]

    def sort(self, columns: Tensor) -> Tensor:
        """[E, K, ...] in solving order."""
        return take(columns, self.order)

    def unsort(self, columns: Tensor) -> Tensor:
        return take(columns, self.order.argsort())

    def solve(self, mean: Tensor, ridge: Tensor) -> tuple[Tensor, list[bool]]:
        """(H + λI + ridge · I)⁻¹ times a measured mean [E, K, N], and where that succeeded.

        A matrix with no sound factor gets zeros.
        """
        damping = ridge + ridge.new_tensor(self.damping)
        m, sound = _cholesky(self.estimate.h, damping[:, None])
        solved = torch.cholesky_solve(mean * self.estimate.unit, m)
        return solved.where(sound[:, None, None], 0), sound.tolist()


def take(columns: Tensor, order: Tensor) -> Tensor:
    """columns[e, order[e]] for each e."""
    first = torch.arange(len(order), device=order.device)[:, None] * order.shape[1]
    return columns.flatten(0, 1).index_select(0, (order + first).flatten()).view_as(columns)


def factor(statistics: Statistics, damping: float, run: int = 1) -> Hessian:
    """Factor each matrix's moment, raising its damping in bounded steps until that succeeds.

    Columns go in act-order, the busiest first; each `run` neighbouring ones stay in one piece.
    """
    estimated = estimate(statistics)
    h, fallback = estimated.h, list(estimated.fallback)
    runs = h.diagonal(dim1=1, dim2=2).unflatten(1, (-1, run))
    first = runs.mean(2, keepdim=True).argsort(dim=1, descending=True, stable=True)
    within = runs.argsort(descending=True, stable=True).take_along_dim(first, 1)
    order = (first * run + within).flatten(1)
    # Cholesky in the opposite order is, reversed, the factorization that the sweep needs.
    rising = order.flip(1)
    h = take(h, rising).gather(2, rising[:, None].expand_as(h))
    m, sound = _cholesky(h, damping)
    dampings = [float(damping)] * len(h)
    for index in (~sound).nonzero().flatten().tolist():
        m[index], dampings[index], fallback[index] = _retry(h[index], damping)
    m = m.flip(1, 2)
    root = m.diagonal(dim1=1, dim2=2).clone()
    return Hessian(estimated, order, m.div_(root[:, None]), root**2, dampings, fallback)


def estimate(statistics: Statistics) -> Estimate:
    """Blend the moment with the prior (by default, white inputs), each at a typical size of 1."""
    moment, prior, shrinkage = statistics.moment(), statistics.prior, statistics.shrinkage()
    require_finite(moment, "inputs")
    share = moment.new_tensor(shrinkage)[:, None, None]
    unit = (1 - share) / _typical(moment)
    h = moment * unit
    diagonal = h.diagonal(dim1=1, dim2=2)
    if prior is None:
        diagonal += share[:, 0]
    else:
        require_finite(prior, "inputs")
        h.addcmul_(share, prior / _typical(prior[None]))
    # A dead channel is coupled to no other, so any small weight on it gives the same solution.
    diagonal.clamp_(min=LEAST_PIVOT)
    return Estimate(moment, h, unit, ["starved" if s > 0.5 else None for s in shrinkage])


def _typical(moment: Tensor) -> Tensor:
    """The mean diagonal entry [E, 1, 1], with outliers capped.

    A few massive channels can make the plain mean, and so the damping, hundreds of times too large.
    """
    diagonal = moment.diagonal(dim1=1, dim2=2)
    median = diagonal.where(diagonal > 0, torch.nan).nanquantile(0.5, 1, keepdim=True).nan_to_num()
    mean = diagonal.minimum(OUTLIER * median).mean(1)
    return mean.clamp(min=torch.finfo(mean.dtype).tiny)[:, None, None]


def _cholesky(h: Tensor, damping: Tensor | float) -> tuple[Tensor, Tensor]:
    """The lower factors of h + damping · I, and which of them can be trusted."""
    m = h.clone().mT  # the same matrix in LAPACK's own layout, so that it is factored in place
    diagonal = m.diagonal(dim1=-2, dim2=-1).add_(damping)
    least, info = LEAST_PIVOT * diagonal, m.new_empty(m.shape[:-2], dtype=torch.int32)
    torch.linalg.cholesky_ex(m, out=(m, info))
    return m, (info == 0) & (diagonal.square() > least).all(-1)


def _retry(h: Tensor, failed: float) -> tuple[Tensor, float, str]:
    for damping in RETRY_DAMPINGS:
        if damping > failed:
            m, sound = _cholesky(h, damping)
            if sound:
                return m, damping, "damping"
    return h.diagonal().sqrt().diag(), RETRY_DAMPINGS[-1], "rounding"

"""Second moments of a module's inputs, summed batch by batch."""

import copy
from typing import NamedTuple, Self

import torch
from torch import Tensor

from quantplan.solvers.products import add_gram, mirror
from quantplan.stream.sensitivity import Sensitivity

PRIOR_TOKENS_PER_COLUMN = 1 / 8
"""What the prior of an expert counts for. With fewer tokens than that, the expert is starved."""


class ResidualError(NamedTuple):
    """The residual stream that a module adds to, in units of the module's output."""

    gap: Tensor  # [T, N], the original model's minus ours
    norms: Tensor  # [T], of ours
    median: Tensor  # of those norms over all tokens, whichever module they go to


class Statistics:
    """Σ x xᵀ for each matrix of a stack [E, N, K], in float32."""

    def __init__(self, weight: Tensor) -> None:
        count, _, columns = weight.shape
        self.tokens = [0] * count
        self.prior: Tensor | None = None  # [K, K], of any scale: the pooled inputs of all experts
        self.sensitivity: Sensitivity | None = None  # of a single matrix, to weigh its tokens by
        self.routed = False  # whether its tokens came with gates
        self._gram = torch.zeros(count, columns, columns, device=weight.device)

    def add(
        self,
        index: int,
        x: Tensor,
        original: Tensor | None = None,
        residual: ResidualError | None = None,
        weights: Tensor | None = None,
    ) -> None:
        """Count inputs x [T, K] of matrix `index`, each by the square of its gate `weights` [T].

        `original` [T, K] is the original model's input. It and `residual` are given where the
        method needs the original model.
        """
        self.routed |= weights is not None
        if self.sensitivity is not None:
            weights = self.sensitivity.weights(self.tokens[index], len(x)).sqrt()
        self.tokens[index] += len(x)
        self._sum(index, x, original, residual, weights)

    def _sum(
        self,
        index: int,
        x: Tensor,
        original: Tensor | None,
        residual: ResidualError | None,
        weights: Tensor | None,
    ) -> None:
        add_gram(self._gram[index], gated(x, weights))

    def sums(self) -> list[Tensor]:
        """What to add up, in place, with the statistics of other batches, besides `tokens`."""
        return [self._gram]

    def part(self, stack: slice, rows: slice) -> Self:
        """The statistics of `weight[stack, rows]`, for solving."""
        part = copy.copy(self)
        part.tokens, part._gram = self.tokens[stack], self._gram[stack]
        part.sensitivity = self.sensitivity and self.sensitivity.part(rows)
        return part

    def moment(self) -> Tensor:
        """mean(x xᵀ) [E, K, K], as measured."""
        return self.mean(mirror(self._gram))

    def mean(self, total: Tensor) -> Tensor:
        """A sum over tokens [E, ., .] as a mean."""
        return total / total.new_tensor(self.tokens).clamp(min=1)[:, None, None]

    def shrinkage(self) -> list[float]:
        """The share of the prior in each estimate: 0 for a dense module that saw any token."""
        routed = self.routed or self.prior is not None
        worth = PRIOR_TOKENS_PER_COLUMN * self._gram.shape[-1] * routed
        seen = self._gram.diagonal(dim1=1, dim2=2).any(-1).tolist()
        return [worth / (worth + n) if s else 1.0 for n, s in zip(self.tokens, seen, strict=True)]


def gated(x: Tensor, weights: Tensor | None) -> Tensor:
    return x if weights is None else (x * weights[:, None]).to(x.dtype)

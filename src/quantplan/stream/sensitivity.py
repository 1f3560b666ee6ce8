"""How much the model's predictions depend on one module's outputs.

With g a token's gradient there, the Fisher matrix Σ g gᵀ ⊗ x xᵀ of the module's weights is taken as
(Σ g gᵀ / |g|) ⊗ (Σ |g| x xᵀ). Weights of |g|² would let a few dozen tokens decide everything.
"""

from typing import NamedTuple

import torch
from torch import Tensor


class Sensitivity(NamedTuple):
    curvature: Tensor  # [P, n, n]: N = P · n outputs, in panels that count as unrelated
    tokens: Tensor  # [windows, length]: |g|, with a mean of 1

    @property
    def panel(self) -> int:
        return self.curvature.shape[1]

    def part(self, rows: slice) -> "Sensitivity":
        """Of a run of outputs that begins and ends with a panel."""
        start, stop, _ = rows.indices(len(self.curvature) * self.panel)
        return self._replace(curvature=self.curvature[start // self.panel : stop // self.panel])

    def weights(self, start: int, count: int) -> Tensor:
        """[count] for a run of tokens. Past the measured windows, each position gets its mean."""
        known = self.tokens.flatten()[start : start + count]
        rest = torch.arange(start + len(known), start + count, device=known.device)
        return torch.cat([known, self.tokens.mean(0)[rest % self.tokens.shape[1]]])

    def cost(self, change: Tensor) -> Tensor:
        """cᵀ G c [T] for changes [T, N] to the outputs."""
        panels = change.unflatten(1, self.curvature.shape[:2]).transpose(0, 1)
        return (panels @ self.curvature * panels).sum((0, 2))

    def rescale(self, factors: Tensor) -> None:
        """Follow a division of the last outputs by `factors` [C]."""
        each = self.curvature.new_ones(self.curvature.shape[:2])
        each.view(-1)[-len(factors) :] = factors
        self.curvature.mul_(each[:, None] * each[:, :, None])

"""Aim at the original model's outputs, so that a module corrects the errors of earlier ones.

With x, r the original model's input and residual stream, and x', r' those of the model quantized
so far: V = W + mean((α W (x − x') + β (r − r')) x'ᵀ) H⁻¹.
"""

from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor

from quantplan.solvers.base import require_finite
from quantplan.solvers.hessian import Hessian
from quantplan.solvers.massive import discount
from quantplan.solvers.products import add_gram, add_product
from quantplan.solvers.statistics import ResidualError, Statistics, gated

AMPLE_TOKENS_PER_COLUMN = 16


@dataclass(frozen=True)
class Correction:
    alpha: float
    beta: float
    ridge: float

    def statistics(self, weight: Tensor) -> Statistics:
        return DriftStatistics(weight, self.alpha, self.beta)

    def aim(
        self, w: Tensor, statistics: Statistics, hessian: Hessian
    ) -> tuple[Tensor, list[str | None]]:
        """V for the columns w [E, K, N], and each matrix's fallback."""
        assert isinstance(statistics, DriftStatistics)
        cross = statistics.cross(w)
        require_finite(cross, "inputs")
        change, sound = hessian.solve(cross, self.ridge * statistics.overfit())
        return w + change, [
            fallback if corrected or fallback == "rounding" else "uncorrected"
            for fallback, corrected in zip(hessian.fallback, sound, strict=True)
        ]


class DriftStatistics(Statistics):
    """Adds Σ x' (α W (x − x') + β (r − r'))ᵀ, gathered in whichever form takes less work."""

    def __init__(self, weight: Tensor, alpha: float, beta: float) -> None:
        super().__init__(weight)
        count, rows, columns = weight.shape
        self._weight, self._alpha, self._beta = weight, alpha, beta
        self._with_outputs = self._gram.new_zeros(count, columns, rows)
        # Σ x' (x − x')ᵀ costs K² a token, and W is applied once at the end. For a wide matrix it
        # is cheaper to apply W to each token, and gather that along with the residual.
        self._with_inputs = torch.zeros_like(self._gram) if columns <= rows else None

    def _sum(
        self,
        index: int,
        x: Tensor,
        original: Tensor | None,
        residual: ResidualError | None,
        weights: Tensor | None,
    ) -> None:
        # Where the loss's own sensitivity to each token is known, it has weighted them already.
        if residual is not None and self.sensitivity is None:
            factor = discount(
                gated(x, weights), self._weight[index], residual.norms, residual.median
            )
            weights = factor if weights is None else weights * factor
        ours = gated(x, weights)
        add_gram(self._gram[index], ours)
        missing = None if residual is None else self._beta * residual.gap
        if original is not None and self._with_inputs is not None:
            add_product(self._with_inputs[index], ours, gated(original - x, weights))
        elif original is not None:
            lost = self._alpha * ((original - x) @ self._weight[index].T.to(x.dtype))
            missing = lost if missing is None else missing + lost
        if missing is not None:
            add_product(self._with_outputs[index], ours, gated(missing, weights).to(x.dtype))

    def sums(self) -> list[Tensor]:
        return [t for t in (self._gram, self._with_outputs, self._with_inputs) if t is not None]

    def part(self, stack: slice, rows: slice) -> Self:
        part = super().part(stack, rows)
        part._with_outputs = self._with_outputs[stack, :, rows]
        part._with_inputs = None if self._with_inputs is None else self._with_inputs[stack]
        return part

    def overfit(self) -> Tensor:
        """Columns / tokens [E]: the share of pure noise that a fit would take for signal.

        Errors in a residual, or in the wide output of a nonlinearity, are mostly beyond prediction.
        The correction of any other matrix is nearly all signal, until tokens are few.
        """
        share = self._gram.shape[1] / self._gram.new_tensor(self.tokens).clamp(min=1)
        noisy = self._with_outputs.flatten(1).any(1)
        return share.where(noisy, (share - 1 / AMPLE_TOKENS_PER_COLUMN).clamp(min=0))

    def cross(self, w: Tensor) -> Tensor:
        """The mean [E, K, N], given the weight as columns."""
        total = self._with_outputs
        if self._with_inputs is not None:
            total = torch.baddbmm(total, self._with_inputs, w, alpha=self._alpha)
        return self.mean(total)

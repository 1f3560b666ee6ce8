"""Two ways to choose the factors by which a layer's channels are rescaled."""

from dataclasses import dataclass
from typing import ClassVar

from torch import Tensor

from quantplan.grids.registry import make_grid
from quantplan.solvers.base import Needs
from quantplan.solvers.gptq import search_scales
from quantplan.solvers.hessian import estimate, factor
from quantplan.solvers.products import output_energy
from quantplan.stream.layer import Layer
from quantplan.transforms.scaling import WIDEST, Channels, rescale

POWER = 8  # the norm that stands in, smoothly, for a group's largest weight
ROUNDS = 8


@dataclass(frozen=True)
class ScaleByActivations:
    """AWQ's factors."""

    needs: ClassVar[Needs] = Needs.INPUTS
    missed: ClassVar[str] = "unscaled"

    exponents: int

    def __call__(self, layer: Layer) -> set[str]:
        return rescale(layer, self._factors)

    def _factors(self, channels: Channels) -> Tensor:
        """The power of each channel's size under which rounding hurts the outputs least."""
        fold, w, statistics, scheme = channels
        h = estimate(statistics).h
        d = h.diagonal(dim1=1, dim2=2)
        size = fold.pool(d).sqrt()
        size /= size.log().mean().exp()

        def loss(factors: Tensor) -> float:
            spread = fold.spread(factors)[:, None]
            scaled = w * spread
            grid = make_grid(scheme, scaled)
            _, errors = grid.round(scaled, search_scales(scaled, d / spread.T**2, grid))
            return output_energy(errors / spread, h).sum().item()

        powers = (size ** (i / self.exponents) for i in range(self.exponents))
        return min((power.clamp(1 / WIDEST, WIDEST) for power in powers), key=loss)


@dataclass(frozen=True)
class BalanceChannels:
    """The factors that suit GPTQ."""

    needs: ClassVar[Needs] = Needs.INPUTS
    missed: ClassVar[str] = "unscaled"

    damping: float

    def __call__(self, layer: Layer) -> set[str]:
        return rescale(layer, self._factors)

    def _factors(self, channels: Channels) -> Tensor:
        """The factors s that leave GPTQ the least loss, Σ_groups (Σ_rows max |w s|²) (Σ d / s²).

        A larger factor makes a channel's errors cheaper, and its whole group coarser. Each round
        moves every factor toward where the two effects cancel.
        """
        fold, w, statistics, scheme = channels
        hessian = factor(statistics, self.damping)
        width = scheme.group_width(w.shape[1])
        d, w = hessian.unsort(hessian.d).view(-1, width), w[0].abs().unflatten(0, (-1, width))
        factors = fold.pool(d.new_ones(d.numel()))
        for _ in range(ROUNDS):
            s = fold.spread(factors).view_as(d)
            scaled = w * s[..., None]
            top = scaled.amax(1, keepdim=True).clamp(min=1e-20)
            powers = scaled.div_(top).clamp_(min=1e-3).pow_(POWER)
            coarseness = (powers * (top**2 * powers.sum(1, keepdim=True) ** (2 / POWER - 1))).sum(2)
            cost = d / s**2
            saved = fold.pool(cost * coarseness.sum(1, keepdim=True))
            spent = fold.pool(coarseness * cost.sum(1, keepdim=True))
            factors = factors * (saved / spent).nan_to_num(1.0) ** (1 / (POWER + 2))
        return factors

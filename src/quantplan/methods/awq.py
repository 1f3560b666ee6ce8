"""AWQ: enlarge the weights of busy channels, then round to the nearest level of a clipped range."""

from dataclasses import dataclass
from typing import ClassVar

from torch import Tensor

from quantplan.grids.grid import as_columns, make_grid
from quantplan.methods.base import Method, Solution, require_finite
from quantplan.methods.gptq import search_scales
from quantplan.solvers.hessian import estimate
from quantplan.solvers.products import output_energy
from quantplan.solvers.statistics import Statistics
from quantplan.stream.layer import Layer
from quantplan.targets import Scheme
from quantplan.transforms.scaling import WIDEST, Channels, rescale


@dataclass(frozen=True)
class Awq(Method):
    name: ClassVar[str] = "awq"
    prepares: ClassVar[bool] = True

    exponents: int = 10  # how many to try, evenly from 0 (no scaling) toward 1

    def __post_init__(self) -> None:
        super().__post_init__()
        self.require_between("exponents", 1, 100, int)

    def prepare(self, layer: Layer) -> set[str]:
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

    def solve(
        self,
        weight: Tensor,
        statistics: Statistics | None,
        scheme: Scheme,
        amax: Tensor | None = None,
    ) -> Solution:
        assert statistics is not None
        require_finite(weight, "weights")
        moment, h, _, fallback = estimate(statistics)
        w = as_columns(weight)
        grid = make_grid(scheme, w, amax)
        scales = search_scales(w, h.diagonal(dim1=1, dim2=2), grid)
        levels, errors = grid.round(w, scales)
        error, energy = output_energy(errors, moment), output_energy(w, moment)
        return Solution(grid.encode(levels, scales), [0.0] * len(w), error, energy, fallback)

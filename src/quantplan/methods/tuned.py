"""`drift` with balanced channels, rounded against the model's own loss, and with trained scales."""

from dataclasses import dataclass
from typing import ClassVar

from torch import Tensor

from quantplan.grids.codes import Codes
from quantplan.grids.grid import Grid, Rounded
from quantplan.methods.distill import distill_scales
from quantplan.methods.drift import Drift
from quantplan.methods.gptq import round_columns
from quantplan.solvers.hessian import Hessian, factor
from quantplan.solvers.statistics import Statistics
from quantplan.solvers.trials import WIDEST_GROUP, round_by_trial
from quantplan.solvers.two_sided import round_rows
from quantplan.stream.layer import Layer
from quantplan.targets import Scheme
from quantplan.transforms.scaling import Channels, rescale

POWER = 8  # the norm that stands in, smoothly, for a group's largest weight
ROUNDS = 8


@dataclass(frozen=True)
class Tuned(Drift):
    name: ClassVar[str] = "tuned"
    prepares: ClassVar[bool] = True
    refines: ClassVar[bool] = True
    weighs: ClassVar[bool] = True

    steps: int = 16  # gradient steps for each layer, one batch each
    learning_rate: float = 0.003  # about how far one step moves the logarithm of a scale

    def __post_init__(self) -> None:
        super().__post_init__()
        self.require_between("steps", 0, 100_000, int)
        self.require_between("learning_rate", 0, 1)

    def prepare(self, layer: Layer) -> set[str]:
        return rescale(layer, self._balance)

    def together(self, scheme: Scheme) -> int:
        return scheme.group_size if 0 < scheme.group_size <= WIDEST_GROUP else 1

    def round(self, v: Tensor, hessian: Hessian, statistics: Statistics, grid: Grid) -> Rounded:
        def columns(rows: Tensor) -> Rounded:
            if self.together(grid.scheme) > 1:
                return round_by_trial(rows, hessian, grid)
            return round_columns(rows, hessian, grid.around(rows))

        if statistics.sensitivity is None:
            return columns(v)
        return round_rows(v, statistics.sensitivity.curvature, columns)

    def refine(self, layer: Layer, codes: dict[str, Codes]) -> dict[str, Codes]:
        return distill_scales(layer, codes, self.steps, self.learning_rate)

    def _balance(self, channels: Channels) -> Tensor:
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

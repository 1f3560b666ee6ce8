"""The solver of the GPTQ family: factor the Hessian, choose what to aim at, and round.

It minimizes tr((V − Q) H (V − Q)ᵀ), where V is the weight, or the weight with a correction.
"""

from dataclasses import dataclass, field
from typing import Protocol

from torch import Tensor

from quantplan.grids.base import Grid, Rounded, as_columns
from quantplan.grids.codes import Codes
from quantplan.grids.registry import make_grid
from quantplan.grids.scheme import Scheme
from quantplan.solvers.base import Needs, Solution, Solver, require_finite
from quantplan.solvers.drift import Correction
from quantplan.solvers.gptq import round_columns
from quantplan.solvers.hessian import Hessian, factor
from quantplan.solvers.products import output_energy
from quantplan.solvers.statistics import Statistics
from quantplan.solvers.trials import WIDEST_GROUP, round_by_trial
from quantplan.solvers.two_sided import round_rows


class Rounding(Protocol):
    needs: Needs

    def act_order_run(self, scheme: Scheme) -> int:
        """How many neighbouring columns act-order must move as one."""

    def __call__(self, v: Tensor, hessian: Hessian, statistics: Statistics, grid: Grid) -> Rounded:
        """Put V [E, K, N] on its grid."""


class ColumnRounding:
    """GPTQ's own: search the scales, then round the columns in act-order, with static groups."""

    needs = Needs.INPUTS

    def act_order_run(self, scheme: Scheme) -> int:
        return 1

    def __call__(self, v: Tensor, hessian: Hessian, statistics: Statistics, grid: Grid) -> Rounded:
        return round_columns(v, hessian, grid)


class FisherRounding:
    """Rows make up for each other too, under the Fisher matrix; scales are chosen by trial."""

    needs = Needs.INPUTS | Needs.FISHER

    def act_order_run(self, scheme: Scheme) -> int:
        return scheme.group_size if 0 < scheme.group_size <= WIDEST_GROUP else 1

    def __call__(self, v: Tensor, hessian: Hessian, statistics: Statistics, grid: Grid) -> Rounded:
        def columns(rows: Tensor) -> Rounded:
            if self.act_order_run(grid.scheme) > 1:
                return round_by_trial(rows, hessian, grid)
            return round_columns(rows, hessian, grid.around(rows))

        if statistics.sensitivity is None:
            return columns(v)
        return round_rows(v, statistics.sensitivity.curvature, columns)


@dataclass(frozen=True)
class SecondOrder(Solver):
    damping: float
    correction: Correction | None = None
    rounding: Rounding = field(default_factory=ColumnRounding)

    @property
    def needs(self) -> Needs:
        return self.rounding.needs | (Needs.ORIGINAL if self.correction else Needs.NOTHING)

    def statistics(self, weight: Tensor) -> Statistics:
        return self.correction.statistics(weight) if self.correction else Statistics(weight)

    def solve(
        self,
        weight: Tensor,
        statistics: Statistics | None,
        scheme: Scheme,
        amax: Tensor | None = None,
    ) -> Solution:
        assert statistics is not None
        require_finite(weight, "weights")
        hessian = factor(statistics, self.damping, self.rounding.act_order_run(scheme))
        w = as_columns(weight)
        v, fallback = w, hessian.fallback
        if self.correction:
            v, fallback = self.correction.aim(w, statistics, hessian)
        grid = make_grid(scheme, v, amax)
        rounded = self.rounding(v, hessian, statistics, grid)
        error, energy = (output_energy(m, hessian.estimate.moment) for m in (rounded.errors, w))
        codes = Codes.encode(grid, rounded.levels, rounded.scales)
        return Solution(codes, hessian.damping, error, energy, fallback)

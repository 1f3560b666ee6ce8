"""Round to nearest: no data, no search."""

from dataclasses import dataclass
from typing import ClassVar

from torch import Tensor

from quantplan.grids.grid import as_columns, make_grid
from quantplan.methods.base import Method, Solution, require_finite
from quantplan.solvers.statistics import Statistics
from quantplan.targets import Scheme


@dataclass(frozen=True)
class Rtn(Method):
    name: ClassVar[str] = "rtn"
    calibrated: ClassVar[bool] = False

    def solve(
        self,
        weight: Tensor,
        statistics: Statistics | None,
        scheme: Scheme,
        amax: Tensor | None = None,
    ) -> Solution:
        """With no inputs to go by, errors are reported for white inputs."""
        require_finite(weight, "weights")
        w = as_columns(weight)
        grid = make_grid(scheme, w, amax)
        scales = grid.plain()
        levels, errors = grid.round(w, scales)
        error, energy = errors.square().sum(1), w.square().sum(1)
        return Solution(grid.encode(levels, scales), [0.0] * len(w), error, energy, [None] * len(w))

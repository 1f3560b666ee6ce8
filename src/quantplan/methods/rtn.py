"""Round to nearest: no data, no search."""

from dataclasses import dataclass
from typing import ClassVar

from torch import Tensor

from quantplan.methods.base import Method, Solution, require_finite
from quantplan.methods.grids import as_columns, make_grid
from quantplan.methods.kernels.reference import nearest
from quantplan.methods.statistics import Statistics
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
        steps, lows = scales.steps[:, :, None], scales.lows[:, :, None]
        groups = w.unflatten(1, (steps.shape[1], -1))
        levels = nearest(groups / steps, lows, grid.spacing)
        error = (groups - levels * steps).square().sum((1, 2))
        codes = grid.encode(levels.flatten(1, 2), scales)
        return Solution(codes, [0.0] * len(w), error, w.square().sum(1), [None] * len(w))

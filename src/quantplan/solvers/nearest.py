"""Solvers that round each weight on its own, to the nearest level."""

from dataclasses import dataclass

from torch import Tensor

from quantplan.grids.base import as_columns
from quantplan.grids.codes import Codes
from quantplan.grids.registry import make_grid
from quantplan.grids.scheme import Scheme
from quantplan.solvers.base import Needs, Solution, Solver, require_finite
from quantplan.solvers.gptq import search_scales
from quantplan.solvers.hessian import estimate
from quantplan.solvers.products import output_energy
from quantplan.solvers.statistics import Statistics


@dataclass(frozen=True)
class RoundToNearest(Solver):
    """With no inputs to go by, errors are those for white inputs."""

    needs = Needs.NOTHING

    search: bool = False  # for the scales of least error; otherwise those that clip nothing

    def solve(
        self,
        weight: Tensor,
        statistics: Statistics | None,
        scheme: Scheme,
        amax: Tensor | None = None,
    ) -> Solution:
        require_finite(weight, "weights")
        w = as_columns(weight)
        grid = make_grid(scheme, w, amax)
        scales = search_scales(w, w.new_ones(w.shape[:2]), grid) if self.search else grid.plain()
        levels, errors = grid.round(w, scales)
        error, energy = errors.square().sum(1), w.square().sum(1)
        codes = Codes.encode(grid, levels, scales)
        return Solution(codes, [0.0] * len(w), error, energy, [None] * len(w))


class SearchAndRound(Solver):
    """Under the scales that cost least, with each channel weighted by the Hessian's diagonal."""

    needs = Needs.INPUTS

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
        return Solution(Codes.encode(grid, levels, scales), [0.0] * len(w), error, energy, fallback)
